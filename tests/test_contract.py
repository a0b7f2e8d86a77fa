"""What every public solver promises (docs/contract.md). Cases live in tests/contract/."""

import dataclasses
import functools
import inspect
import re
import subprocess
import sys
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxfit as jf
from tests.batching.decays import collectives
from tests.contract.suite import CASES, each, problem

pytestmark = pytest.mark.unoptimized

MEMBERS = 4
BROKEN = 2  # the member of each batch that holds NaN


def spoiled(data):
    data = {key: value.copy() for key, value in data.items()}
    for value in data.values():
        value[(0,) * value.ndim] = np.nan
    return data


def mixed_batch(case, dtype=np.float32):
    members = [problem(case, seed, dtype) for seed in range(MEMBERS)]
    members[BROKEN] = spoiled(members[BROKEN])
    return jax.tree.map(lambda *parts: np.stack(parts), *members)


def assert_close(case, actual, expected):
    scale = np.nanmax(np.abs(expected), initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=case.tolerance * scale)


def assert_members_solved_alone(case, batch):
    batch = jax.device_get(batch)
    for member in range(MEMBERS):
        result = jax.tree.map(lambda leaf, member=member: leaf[member], batch)
        assert result.status == (jf.Status.NONFINITE if member == BROKEN else jf.Status.CONVERGED)
        if member != BROKEN:
            assert_close(case, case.vector(result), case.vector(case.solve(problem(case, member))))


def project_vector(vector):
    return (vector * np.cos(np.arange(vector.size))).sum()


def projection(case, **options):
    """The answer along a fixed direction, as a function of the data."""

    def project(data, **more):
        return project_vector(case.vector(case.solve(data, **options, **more)))

    return project


def public_solvers(module=jf, prefix=""):
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member):
            yield from public_solvers(member, f"{prefix}{name}.")
        elif inspect.isfunction(member):
            returned = typing.get_type_hints(member).get("return")
            if inspect.isclass(returned) and issubclass(returned, jf.Result):
                yield prefix + name


def test_every_public_solver_has_a_case():
    assert set(public_solvers()) <= {case.name for case in CASES}


def test_import_computes_nothing_and_configures_nothing():
    script = """
import jax, jax.extend.backend, optax
before = dict(jax.config.values)
import jaxfit
assert before == {key: jax.config.values[key] for key in before}
jax.config.update("jax_num_cpu_devices", 2)  # refused once a backend has started
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@each()
def test_returns_a_frozen_result_in_float32(case):
    result = case.solve(problem(case))
    assert isinstance(result, jf.Result)
    assert result.ok
    assert result.check() is result
    assert "CONVERGED" in repr(result)
    assert result.cost.shape == result.steps.shape == result.status.shape == ()
    assert all(leaf.dtype.itemsize <= 4 for leaf in jax.tree.leaves(result))
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.cost = 0


@each()
def test_lists_and_any_memory_order_give_the_same_answer(case):
    data = problem(case)
    expected = case.vector(case.solve(data))
    for convert in (np.ndarray.tolist, np.asfortranarray, jnp.asarray, np.float64):
        converted = {key: convert(value) for key, value in data.items()}
        np.testing.assert_array_equal(case.vector(case.solve(converted)), expected)


@each(lambda case: case.options)
def test_numeric_options_never_recompile(case, compilations):
    case.solve(problem(case), **{name: pair[0] for name, pair in case.options.items()})
    compilations.clear()
    result = case.solve(problem(case, 1), **{name: pair[1] for name, pair in case.options.items()})
    assert not compilations
    assert result.status == jf.Status.CONVERGED


@each()
def test_nan_in_a_live_row_is_reported(case):
    result = case.solve(spoiled(problem(case)))
    assert result.status == jf.Status.NONFINITE
    with pytest.raises(jf.FitError, match="NONFINITE"):
        result.check()


@each(lambda case: case.iterative)
def test_running_out_of_steps_is_reported(case):
    result = case.solve(problem(case), max_steps=1)
    assert result.status == jf.Status.MAX_STEPS
    assert result.steps == 1
    assert np.isfinite(case.vector(result)).all()


@each(smoke=True, others_are_slow=True)
def test_batch_members_get_the_answers_they_get_alone(case):
    results = jf.batch(case.solve, chunk_size=3)(mixed_batch(case))
    assert_members_solved_alone(case, results)
    assert f"{MEMBERS - 1} CONVERGED" in repr(results)
    with pytest.raises(jf.FitError, match=f"members {BROKEN}"):
        results.check()


def either_kind(usual):
    kinds = AxisType.Auto, AxisType.Explicit
    params = [pytest.param(k, marks=[] if k == usual else pytest.mark.exhaustive) for k in kinds]
    return pytest.mark.parametrize("kind", params, ids=lambda kind: kind.name)


def on_four_devices(fun, case, kind):
    """`fun(mesh)`, compiled for a batch that is sharded over the mesh, and that batch."""
    mesh = jax.make_mesh((MEMBERS,), ("fits",), (kind,))
    batch = jax.device_put(mixed_batch(case), NamedSharding(mesh, jax.P("fits")))
    return jax.jit(fun(mesh)).lower(batch).compile(), batch


@pytest.mark.slow
@each(usually_one_a_family=True)
@either_kind(usual=AxisType.Auto)
def test_a_batch_over_a_mesh_needs_no_communication(case, kind):
    """`jf.batch` runs the solver in a scan inside `shard_map`."""
    run, batch = on_four_devices(lambda mesh: jf.batch(case.solve, mesh=mesh), case, kind)
    assert collectives(run) == []
    assert_members_solved_alone(case, run(batch))


@pytest.mark.slow
@each()
@either_kind(usual=AxisType.Explicit)
def test_vmaps_over_sharded_inputs(case, kind):
    """This also runs the vectorised schedule that accelerators get."""
    run, batch = on_four_devices(lambda _: jax.vmap(case.solve), case, kind)
    assert_members_solved_alone(case, run(batch))


@pytest.mark.slow
@each()
def test_lowers_for_every_platform_without_callbacks_or_float64(case):
    export = jax.export.export(jax.jit(jax.vmap(case.solve)), platforms=["cpu", "cuda", "tpu"])
    exported = export(mixed_batch(case))
    assert jax.export.deserialize(exported.serialize()).out_tree == exported.out_tree
    text = exported.mlir_module()
    assert not re.search(r"custom_call @\w*callback", text)
    assert "f64>" not in text
    products = [line for line in text.splitlines() if "dot_general" in line and "xf32>" in line]
    assert all("HIGHEST" in line for line in products)


@pytest.mark.exhaustive
@each()
def test_a_serialised_batch_reloads_and_runs(case):
    export = jax.export.export(jax.jit(jax.vmap(case.solve)), platforms=["cpu", "cuda", "tpu"])
    reloaded = jax.export.deserialize(export(mixed_batch(case)).serialize())
    assert_members_solved_alone(case, reloaded.call(mixed_batch(case)))


@pytest.mark.slow
@each()
def test_precision_follows_the_inputs(case, x64):
    single = jax.eval_shape(case.solve, problem(case))
    double = jax.eval_shape(case.solve, problem(case, dtype=np.float64))
    for result, dtype in ((single, np.float32), (double, np.float64)):
        assert {leaf.dtype for leaf in jax.tree.leaves(result) if leaf.dtype.kind == "f"} == {
            np.dtype(dtype)
        }


@functools.cache
def compile_derivatives(name):
    """For a batch: each answer, and its projection's gradient and derivative along a direction.

    Both modes share one linearization, and the finite differences use the same program, so that
    the solver is compiled once.
    """
    [case] = (case for case in CASES if case.name == name)

    def differentiate(data, direction):
        def project(data):
            vector = case.vector(case.solve(data))
            return project_vector(vector.astype(float)), vector

        _, linear, vector = jax.linearize(project, data, has_aux=True)
        return vector, jax.linear_transpose(linear, data)(1.0)[0], linear(direction)

    return jax.jit(jax.vmap(differentiate, (0, None)))


def solve_with_finite_difference(case, data, direction, step=1e-5):
    """The answer for `data`, and the central difference of its projection along `direction`."""
    offsets = np.array([0, step, -step, 0])
    batch = {key: data[key] + np.multiply.outer(offsets, direction[key]) for key in data}
    vectors = np.asarray(compile_derivatives(case.name)(batch, direction)[0], float)
    return vectors[0], (project_vector(vectors[1]) - project_vector(vectors[2])) / (2 * step)


def along(gradient, direction):
    return sum(np.vdot(gradient[key], direction[key]) for key in direction)


def random_like(data):
    rng = np.random.default_rng(7)
    return {key: rng.normal(size=value.shape) for key, value in data.items()}


@pytest.mark.slow
@each()
def test_gradients_are_right_and_a_failed_member_adds_zero(case, x64):
    data, batch = problem(case, dtype=np.float64), mixed_batch(case, np.float64)
    direction = random_like(data)
    _, gradients, forward = jax.device_get(compile_derivatives(case.name)(batch, direction))
    expected = solve_with_finite_difference(case, data, direction)[1] if case.smooth else 0
    reverse = along({key: value[0] for key, value in gradients.items()}, direction)
    np.testing.assert_allclose([forward[0], reverse], expected, rtol=2e-3, atol=1e-9)
    assert forward[BROKEN] == 0
    assert all(
        (value[BROKEN] == 0).all() and np.isfinite(value).all() for value in gradients.values()
    )


@pytest.mark.slow
@each(lambda case: case.scan_steps)
def test_scan_keeps_a_history_and_differentiates_through_its_steps(case, x64):
    data = problem(case, dtype=np.float64)

    def project(data):
        result = case.solve(data, scan=True, max_steps=case.scan_steps)
        return project_vector(case.vector(result)), result

    gradient, result = jax.jit(jax.grad(project, has_aux=True))(data)
    assert result.ok
    assert result.history.shape == (case.scan_steps,)
    np.testing.assert_allclose(result.history[int(result.steps) :], result.cost, rtol=1e-6)
    vector, expected = solve_with_finite_difference(case, data, random_like(data))
    assert_close(case, case.vector(result), vector)
    np.testing.assert_allclose(along(gradient, random_like(data)), expected, rtol=2e-2)
    with pytest.raises(ValueError, match="max_steps"):
        case.solve(data, scan=True)


@pytest.mark.slow
@each(lambda case: case.rows)
def test_weights_mask_weigh_and_are_checked(case):
    data = problem(case)
    count = len(data[case.rows[0]])
    padded = dict(data)
    for key in case.rows:
        padded[key] = np.concatenate([np.full_like(data[key][:3], np.nan), data[key]])
    weights = np.r_[np.zeros(3), np.ones(count)].astype(np.float32)

    def project(data, weights):
        result = case.solve(data, weights=weights)
        return jnp.sum(case.vector(result).astype(float)), result

    differentiate = jax.jit(jax.grad(project, argnums=(0, 1), has_aux=True))
    gradients, result = differentiate(padded, weights)
    assert result.ok
    assert_close(case, case.vector(result), case.vector(case.solve(data)))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert all((gradients[0][key][:3] == 0).all() for key in case.rows)

    gradients, result = differentiate(padded, 0 * weights)
    assert result.status == jf.Status.DEGENERATE
    assert all((leaf == 0).all() for leaf in jax.tree.leaves(gradients))

    weights[-1] = -1
    assert differentiate(padded, weights)[1].status == jf.Status.INVALID
    for wrong in (weights, np.ones(count + 4)):
        with pytest.raises(ValueError, match="weights"):
            case.solve(padded, weights=wrong)


@pytest.mark.exhaustive
@each(lambda case: len(problem(case)) > 1 or case.options)
def test_reverse_mode_traces_for_each_input_alone(case):
    """The other inputs' tangents are then symbolic zeros, which some rules cannot take."""
    data, project = problem(case), projection(case)
    for name in data:
        jax.eval_shape(jax.grad(lambda x, name=name: project(data | {name: x})), data[name])
    for name, (value, _) in case.options.items():
        if not name.startswith("max_"):
            jax.eval_shape(jax.grad(lambda x, name=name: project(data, **{name: x})), float(value))
