import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxfit as jf
from tests.batching.decays import TIMES, collectives, decays, fit

KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def noisy_sum(key, row, gain):
    return {"sum": gain * jnp.sin(row).sum(), "draw": jax.random.uniform(key, (2,))}


@KINDS
@pytest.mark.parametrize("count", [0, 1, 7, 8, 1001])
def test_any_number_of_problems_equals_vmap(kind, count):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    args = jax.random.split(jax.random.key(0), count), np.arange(3.0 * count).reshape(-1, 3), 2.0
    expected = jax.vmap(noisy_sum, (0, 0, None))(*args)
    batched = jf.batch(noisy_sum, in_axes=(0, 0, None), chunk_size=100, mesh=mesh)
    for actual in (batched(*args), jax.jit(batched)(*args)):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected)


def test_host_data_goes_over_in_several_parts(monkeypatch):
    monkeypatch.setattr("jaxfit.batching.chunks._BYTES_A_DEVICE", 64)
    rows = np.arange(103.0)
    doubled = jf.batch(lambda x: 2 * x, chunk_size=2, mesh=jax.make_mesh((4,), ("fits",)))
    np.testing.assert_array_equal(doubled(rows), 2 * rows)


@KINDS
def test_seven_fits_on_four_devices_and_their_gradient(kind):
    batched = jf.batch(fit, in_axes=(None, 0), mesh=jax.make_mesh((4,), ("fits",), (kind,)))
    rates, curves = decays(7)
    np.testing.assert_allclose(batched(TIMES, curves).check().value, rates, rtol=1e-4)
    # Stretching time lowers every rate in proportion, and the padding must add nothing.
    slope = jax.jit(jax.grad(lambda s: batched(s * TIMES, curves).value.sum()))
    np.testing.assert_allclose(slope(1.0), -rates.sum(), rtol=1e-3)


@KINDS
def test_sharded_data_stays_where_it_is(kind):
    mesh = jax.make_mesh((4,), ("fits",), (kind,))
    sharding = jax.NamedSharding(mesh, jax.P("fits"))
    rows = jax.device_put(np.arange(8.0), sharding)
    halve = jf.batch(lambda x: jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, x), mesh=mesh)
    assert halve(rows).sharding.is_equivalent_to(sharding, 1)
    assert halve(rows).tolist() == [0, 1, 1, 0.75, 1, 0.625, 0.75, 0.875]
    assert collectives(jax.jit(halve).lower(rows).compile()) == []
    assert collectives(jax.jit(jnp.sum).lower(rows).compile()) != []


def test_a_mesh_must_be_a_mesh():
    with pytest.raises(TypeError, match="mesh"):
        jf.batch(jnp.sum, mesh=jax.devices())
