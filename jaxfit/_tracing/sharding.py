"""Isolate solvers from the mesh information in array types.

Under `shard_map`, the type of an array lists the mesh axes along which it varies. Loops and
branches require those to match, which fails for a carry that starts from constants. A solver never
communicates, so it runs with the varying axes removed, and they are restored on its outputs.

On an explicit mesh, the type of an array includes the mesh, and `vmap` fails on a loop whose carry
has none.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxfit._core.pytree import PyTree


def get_manual_axes() -> tuple[Hashable, ...]:
    """Return the axes of the enclosing `shard_map`, if any."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def call_per_device(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Return `function(*args)`, varying along every mesh axis along which an argument varies."""
    if not get_manual_axes():
        meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
        mesh = next((m for m in meshes if m.explicit_axes), jax.sharding.get_abstract_mesh())
        with jax.sharding.use_abstract_mesh(mesh):
            return function(*replicate_on_mesh(args))
    axes = frozenset().union(*(jax.typeof(leaf).mat.varying for leaf in jax.tree.leaves(args)))

    def cast_to_varying(leaf: Any) -> Any:  # The transpose of `pcast` sums over devices.
        missing = axes - jax.typeof(leaf).mat.varying
        return lax.pcast(leaf, tuple(missing), to="varying") if missing else leaf

    return set_varying_axes(
        function(*set_varying_axes(jax.tree.map(cast_to_varying, args), ())), axes
    )


def is_sharded(arrays: Iterable[Any]) -> bool:
    """Whether any of `arrays` is sharded over an explicit mesh axis, other than by a `vmap`."""
    return any(axis is not None for x in arrays for axis in jax.typeof(x).sharding.spec)


def is_varying(arrays: Iterable[Any]) -> bool:
    """Whether the type of any of `arrays` varies along a manual axis of a `shard_map`."""
    return any(jax.typeof(x).mat.varying for x in arrays)


def call_with_auto_sharding(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Return `function(*args)` for one explicitly sharded problem, with automatic mesh axes.

    Explicit axes would raise when a sharded array is sliced. An output whose leading axes match the
    sharded axes of an argument is sharded like it. Other outputs are replicated.
    """
    types = [jax.typeof(x) for x in jax.tree.leaves(args) if is_sharded([x])]
    mesh, jitted = types[0].sharding.mesh, jax.jit(function)

    def infer_spec(output: Any) -> jax.P:
        for input_type in types:
            sharded_rank = 1 + max(
                k for k, axis in enumerate(input_type.sharding.spec) if axis is not None
            )
            if output.shape[:sharded_rank] == input_type.shape[:sharded_rank]:
                return jax.P(*input_type.sharding.spec[:sharded_rank])
        return jax.P()

    def call_with_specs(specs: PyTree) -> PyTree:
        return jax.sharding.auto_axes(jitted, axes=mesh.explicit_axes, out_sharding=specs)(*args)

    with jax.sharding.use_abstract_mesh(mesh):
        return call_with_specs(
            jax.tree.map(infer_spec, jax.eval_shape(lambda: call_with_specs(jax.P())))
        )


def replicate_on_mesh(tree: PyTree) -> PyTree:
    """Return `tree`, with leaves that have no mesh replicated over the current explicit mesh."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return tree
    return jax.tree.map(
        lambda x: jax.reshard(x, jax.P()) if jax.typeof(x).sharding.mesh.empty else x, tree
    )


def unify_batch_sharding(arrays: Sequence[Any], batch_axes: Sequence[int | None]) -> list[Any]:
    """Return `arrays`, with all `batch_axes` explicitly sharded alike if any of them is sharded.

    `jax.vmap` requires that, but a batching rule can also receive a replicated batch axis.
    """
    pairs = list(zip(arrays, batch_axes, strict=True))
    shardings = [(jax.typeof(x).sharding, axis) for x, axis in pairs if axis is not None]
    sharded = [(s.mesh, s.spec[axis]) for s, axis in shardings if s.spec[axis] is not None]
    if not sharded:
        return list(arrays)
    mesh, mesh_axis = sharded[0]

    def shard_batch_axis(array: Any, axis: int) -> Any:
        spec = list(jax.typeof(array).sharding.spec)
        if spec[axis] == mesh_axis:
            return array
        spec[axis] = mesh_axis
        return jax.reshard(array, jax.NamedSharding(mesh, jax.P(*spec)))

    return [x if axis is None else shard_batch_axis(x, axis) for x, axis in pairs]


def match_batch_sharding(scalar: Any, tree: PyTree) -> PyTree:
    """Return `tree`, batched like the integer `scalar` if a `vmap` runs along a sharded axis.

    On an explicit mesh, JAX raises if an unbatched array is indexed with a sharded batch of
    indices.
    """
    zero = _make_batched_zero(scalar)
    return jax.tree.map(lambda x: x + zero.astype(x.dtype), tree)


@jax.custom_batching.custom_vmap
def _make_batched_zero(scalar: Any) -> Any:
    return lax.full((), 0, scalar.dtype)


@_make_batched_zero.def_vmap
def _batch_zero(_size: int, _batched: Any, scalars: Any) -> tuple[Any, bool]:
    if jax.typeof(scalars).sharding.spec[0] is None:
        return lax.full((), 0, scalars.dtype), False
    return 0 * scalars, True


def set_varying_axes(tree: PyTree, axes: Iterable[Hashable]) -> PyTree:
    """Return the same per-device values, with types that vary along exactly `axes`."""
    requested_axes = frozenset(axes)

    def set_leaf_axes(leaf: Any) -> Any:
        before = jax.typeof(leaf).mat.varying
        return (
            leaf
            if before == requested_axes
            else _set_varying_axes_p.bind(leaf, before=before, after=requested_axes)
        )

    return jax.tree.map(set_leaf_axes, tree)


def _infer_output_type(aval: Any, *, before: frozenset, after: frozenset) -> Any:
    sharding = aval.sharding.update(mesh=jax.sharding.get_abstract_mesh())
    return aval.update(sharding=sharding, manual_axis_type=aval.mat.update(varying=after))


_set_varying_axes_p = core.Primitive("jaxfit_set_varying_axes")
_set_varying_axes_p.def_impl(lambda x, **_: x)
_set_varying_axes_p.def_abstract_eval(_infer_output_type)
ad.deflinear2(
    _set_varying_axes_p,
    lambda cotangent, _, *, before, after: [set_varying_axes(cotangent, before)],
)
batching.defvectorized(_set_varying_axes_p)
mlir.register_lowering(_set_varying_axes_p, lambda _, x, **__: [x])
