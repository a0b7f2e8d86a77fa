"""A user's model, given the coordinates that refinement needs.

The coordinates move the rows of a minimal sample, and the value is solved for again. Whatever
`solve` guarantees, such as a unit normal or a rank, therefore survives refinement.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxfit._backend.matmul import multiply_matrix_vector
from jaxfit._core.pytree import PyTree, static_field
from jaxfit._tracing.trace_cache import trace_user_function
from jaxfit._tracing.traced_function import TracedFunction
from jaxfit.geometry.model import ChartedModel, Model
from jaxfit.geometry.rows import errors

# Directions that move the errors less than this share of the strongest only slide along the model.
_SLIDING = 1e-3


class _Anchored(NamedTuple):
    value: PyTree
    sample: PyTree
    root: Array
    directions: Array  # columns: what each coordinate adds to the flattened sample


class _Custom(ChartedModel):
    solver: TracedFunction
    distance: TracedFunction
    rule: TracedFunction
    sample_size: int = static_field()  # type: ignore[misc]
    roots: int = static_field()  # type: ignore[misc]
    freedom: int = static_field()  # type: ignore[misc]
    entries: int = static_field()  # type: ignore[misc]
    centred: tuple[bool, ...] = static_field()  # type: ignore[misc]

    def solve(self, sample: PyTree) -> _Anchored:
        dtype = jax.tree.leaves(sample)[0].dtype
        unset = jnp.zeros((0, 0), dtype)
        if self.roots == 1:
            return _Anchored(self.solver(sample), sample, jnp.zeros((), dtype), unset)
        attach = jax.vmap(lambda value, root: _Anchored(value, sample, root, unset))
        return attach(self.solver(sample), jnp.arange(self.roots, dtype=dtype))

    def error(self, value: _Anchored, row: PyTree) -> Array:
        return self.distance(value.value, row)

    def published_error(self, value: PyTree, row: PyTree) -> Array:
        return self.distance(value, row)

    def allows(self, value: _Anchored) -> Array:
        return self.rule(value.value)

    def prepare(self, value: _Anchored, columns: PyTree, weights: Array) -> _Anchored:
        free = value._replace(directions=jnp.eye(self.freedom, dtype=weights.dtype))

        def weighted_errors(step: Array) -> Array:
            entries = jnp.stack(errors(self.error, self.perturb(free, step), columns))
            return (jnp.sqrt(weights) * entries).ravel()

        jacobian = jax.jacfwd(weighted_errors)(jnp.zeros(self.freedom, weights.dtype))
        jacobian = jnp.where(jnp.isfinite(jacobian), jacobian, 0)
        strengths, directions = jnp.linalg.eigh(jacobian.T @ jacobian)
        return value._replace(directions=directions * (strengths > _SLIDING**2 * strengths[-1]))

    def moves(self, anchor: _Anchored) -> Array:
        return jnp.any(anchor.directions != 0, 0)

    def perturb(self, value: _Anchored, step: Array) -> _Anchored:
        flat, restore = ravel_pytree(value.sample)
        sample = restore(flat + multiply_matrix_vector(value.directions, step))
        solved = self.solver(sample)
        if self.roots > 1:
            solved = jax.tree.map(lambda leaf: leaf[value.root.astype(np.int32)], solved)
        return _Anchored(solved, sample, value.root, jnp.zeros((0, 0), flat.dtype))

    def publish(self, value: _Anchored, centres: PyTree) -> PyTree:
        return value.value


def _published(model: ChartedModel, sample: PyTree) -> PyTree:
    origin = jax.tree.map(lambda part: jnp.zeros_like(part[0]), sample)
    publish = model.publish if model.roots == 1 else jax.vmap(model.publish, (0, None))
    return publish(model.solve(sample), origin)


def charted(model: Model, data: PyTree, dtype: np.dtype) -> ChartedModel:
    """`model`, ready for checked `data`. A user's methods are traced now, so none goes stale."""
    parts = jax.tree.leaves(data)
    if type(model).__module__.startswith(f"{__package__}.") and isinstance(model, ChartedModel):
        return model.for_data(tuple(part.shape[1] for part in parts), dtype)
    solve, error = model.solve, model.error
    if isinstance(model, ChartedModel):  # the user's subclass of a built-in model
        model = model.for_data(tuple(part.shape[1] for part in parts), dtype)
        solve, error = functools.partial(_published, model), model.published_error
    size, roots = getattr(model, "sample_size", None), model.roots
    if not (isinstance(size, int) and isinstance(roots, int) and min(size, roots) > 0):
        raise TypeError("a model needs `sample_size`, and `roots` if any, as positive integers")

    def like(*leading: int) -> PyTree:
        return jax.tree.map(lambda p: jax.ShapeDtypeStruct((*leading, *p.shape[1:]), dtype), data)

    def floats(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)

    def one_root(leaf: Any) -> jax.ShapeDtypeStruct:
        if roots > 1 and leaf.shape[:1] != (roots,):
            raise ValueError(f"`solve` must stack its {roots} roots first, not return {leaf.shape}")
        return jax.ShapeDtypeStruct(leaf.shape[roots > 1 :], dtype)

    solver = trace_user_function("model.solve", lambda sample: floats(solve(sample)), like(size))
    value = jax.tree.map(one_root, solver.output)
    distance = trace_user_function(
        "model.error", lambda *a: jnp.asarray(error(*a), dtype), value, like()
    )
    rule = trace_user_function(
        "model.allows", lambda v: jnp.all(jnp.asarray(model.allows(v))), value
    )
    freedom = size * sum(math.prod(part.shape[1:]) for part in parts)
    return _Custom(
        solver=solver,
        distance=distance,
        rule=rule,
        sample_size=size,
        roots=roots,
        freedom=freedom,
        entries=distance.output.size,
        centred=(False,) * len(parts),
    )
