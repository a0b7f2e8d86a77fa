"""The kernel primitive: a call that each platform may lower to a single kernel.

This module has the platform-independent rules: batching, JVP, transposition, dead code elimination
and the default lowering, which evaluates the body under `jax.vmap`. Batching keeps the primitive
and records each `vmap` in the `mapped` parameter, so that a platform's lowering rule can schedule
the batch.
"""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jaxfit._backend.cpu.fusible_primitives import fits_cpu_kernel, in_sequential_kernel, is_fusible
from jaxfit._backend.tuning import ACCELERATOR_TUNING, get_tuning, use_tuning
from jaxfit._core.pytree import PyTree
from jaxfit._core.validation import is_concrete
from jaxfit._tracing.jaxpr_utils import (
    KERNEL_PRIMITIVE_NAME,
    get_batch_shape,
    get_max_array_size,
    has_loop,
)
from jaxfit._tracing.sharding import is_sharded, is_varying, unify_batch_sharding
from jaxfit._tracing.traced_function import Program, TracedFunction, trace_function

# One entry per `vmap`, outermost first: for each input, whether it has that leading batch axis.
MappedLevels = tuple[tuple[bool, ...], ...]
_FlatFunction = Callable[..., list[Any]]


@dataclasses.dataclass(eq=False)
class KernelBody:
    """The `body` parameter of `kernel_p`: a program, its constants and its lowering options.

    Attributes:
        program: The computation of one batch element.
        constants: Concrete inputs of `program`, by input index. They are not operands of the
            primitive, because XLA only folds constants that are inside the kernel.
        max_array_size: The element count of the largest array in `program`.
        is_standalone: Whether an enclosing CPU kernel must not contain this call.
        in_sequential_kernel: Whether this call was traced inside `run_sequential_kernel`.
        has_kernel_attribute: Whether the CPU lowering sets `xla_cpu_small_call` on this call.
            Otherwise it partitions `program` and sets the attribute on each partition.
        is_fusion_barrier: Whether the call's JVP and transpose are materialized too.
        is_inline: Whether the CPU lowering emits no call, and vectorizes a batch with `jax.vmap`.
        allow_gpu_kernel: Whether a GPU lowering may generate one kernel for a batch of this call.
        is_cpu_override: Whether this is a `call_with_cpu_override`. It is inlined, has no `mapped`
            levels, and each transformation applies to both `program` and `default_function`.
        default_function: What other platforms evaluate in place of `program`. It takes the
            primitive's operands and returns its outputs.
    """

    program: Program
    constants: dict[int, Any] = dataclasses.field(repr=False)
    max_array_size: int
    is_standalone: bool = False
    in_sequential_kernel: bool = False
    has_kernel_attribute: bool = True
    is_fusion_barrier: bool = False
    is_inline: bool = False
    allow_gpu_kernel: bool = False
    is_cpu_override: bool = False
    default_function: _FlatFunction | None = dataclasses.field(default=None, repr=False)

    @property
    def fingerprint_parts(self) -> tuple[Any, ...]:
        """The values that identify this body in the fingerprint of an enclosing `Program`."""
        # `default_function` is a new closure in each trace, and computes the same as `program`.
        fields = vars(self) | {"constants": tuple(self.constants.items()), "default_function": None}
        return tuple(fields.values())

    def __call__(self, *inputs: Any) -> list[Any]:
        """Evaluate `program` on the primitive's operands for one batch element."""
        operands = iter(inputs)
        indices = range(len(self.program.inputs))
        return self.program(
            *(self.constants[i] if i in self.constants else next(operands) for i in indices)
        )


def get_flat_inputs(function: TracedFunction, args: PyTree) -> list[Any]:
    """Return the inputs of `function.program`: the captured values, then the leaves of `args`."""
    return [*function.captured, *jax.tree.leaves(args)]


def bind_kernel(function: TracedFunction, args: PyTree, **options: Any) -> PyTree:
    """Return `function(*args)` as one `kernel_p` equation. `options` are `KernelBody` fields."""
    program = function.program
    constants = {i: x for i, x in enumerate(function.captured) if is_concrete(x)}
    inputs = [x for i, x in enumerate(get_flat_inputs(function, args)) if i not in constants]
    body = KernelBody(program, constants, get_max_array_size(program.eqns), **options)
    return program.out_tree.unflatten(kernel_p.bind(*inputs, body=body, mapped=()))


def bind_alternatives(
    cpu_function: Callable[..., PyTree],
    default_function: Callable[..., PyTree],
    args: PyTree,
    *,
    is_cpu_override: bool,
) -> PyTree:
    """Return one `kernel_p` equation that lowers to `cpu_function` or `default_function` of `args`.

    `default_function` is traced only if it is lowered, so neither function may capture a tracer.
    """
    leaves, structure = jax.tree.flatten(args)
    traced_indices = [i for i, leaf in enumerate(leaves) if not is_concrete(leaf)]
    operands = _select_items(leaves, traced_indices)
    constants = [leaf if is_concrete(leaf) else None for leaf in leaves]

    def call_default(*leaves: Any) -> PyTree:
        with jax.default_matmul_precision("highest"), use_tuning(ACCELERATOR_TUNING):
            return default_function(*jax.tree.unflatten(structure, leaves))

    # The operands of the primitive cannot have sharding or varying axes in their types.
    has_mesh_types = is_sharded(operands) or is_varying(operands)
    if has_mesh_types or get_tuning() is ACCELERATOR_TUNING:
        return call_default(*leaves)

    def call_cpu(*leaves: Any) -> PyTree:
        return cpu_function(*jax.tree.unflatten(structure, leaves))

    @jax.jit
    def evaluate_default(*operands: Any) -> list[Any]:
        outputs = _fix_other_inputs(call_default, constants, traced_indices)(*operands)
        return jax.tree.leaves(outputs)

    traced = trace_function(_fix_other_inputs(call_cpu, constants, traced_indices), *operands)
    assert all(map(is_concrete, traced.captured)), "`cpu_function` captures a tracer"
    return bind_kernel(
        traced,
        operands,
        is_standalone=not (is_cpu_override and all(map(is_fusible, traced.program.eqns))),
        has_kernel_attribute=False,
        is_cpu_override=is_cpu_override,
        default_function=evaluate_default,
    )


def call_materialized(function: TracedFunction) -> PyTree:
    """Return `function()` as a call that XLA:CPU fuses with no neighbor, also in derivatives."""
    eqns = function.program.eqns
    if is_sharded(function.captured) or any(eqn.effects for eqn in eqns):
        return function()
    if not fits_cpu_kernel(eqns):
        return bind_kernel(
            function, (), is_standalone=True, has_kernel_attribute=False, is_fusion_barrier=True
        )
    return bind_kernel(
        function, (), in_sequential_kernel=in_sequential_kernel.get(), is_fusion_barrier=True
    )


@contextlib.contextmanager
def set_context_variable(variable: contextvars.ContextVar[bool], value: bool) -> Iterator[None]:
    """Set `variable` to `value` for the duration of a `with` block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def evaluate_vectorized(*inputs: Any, body: KernelBody, mapped: MappedLevels) -> list[Any]:
    """Evaluate `body`, or its `default_function`, under one `jax.vmap` per level of `mapped`."""
    function: _FlatFunction = body.default_function or body
    for level in reversed(mapped):
        function = jax.vmap(function, tuple(0 if has_axis else None for has_axis in level))
    return function(*inputs)


def lower_vectorized(ctx: Any, *inputs: Any, body: KernelBody, mapped: MappedLevels) -> Any:
    """Lower `evaluate_vectorized`. This is the default rule, and every other rule's fallback."""
    return mlir.lower_fun(evaluate_vectorized)(ctx, *inputs, body=body, mapped=mapped)


def is_lowered_for_one_device(ctx: Any) -> bool:
    """Whether the lowering context `ctx` is for one device, or inside a fully manual `shard_map`.

    Otherwise XLA partitions the program, and it cannot partition a kernel.
    """
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return set(axes.manual_axes) == set(axes.mesh.axis_names)
    return getattr(axes, "num_devices", 1) == 1


def _infer_output_types(*inputs: Any, body: KernelBody, mapped: MappedLevels) -> list[Any]:
    batch_shape = get_batch_shape([aval.shape for aval in inputs], mapped)
    outputs = [atom.aval for atom in body.program.outputs]
    return [
        aval.update(shape=(*batch_shape, *aval.shape), sharding=aval.sharding.update(spec=jax.P()))
        for aval in outputs
    ]


def _batch_kernel(
    inputs: Any, axes: Any, *, body: KernelBody, mapped: MappedLevels
) -> tuple[Any, Any]:
    inputs = unify_batch_sharding(inputs, axes)
    if body.is_cpu_override:
        outputs = _call_transformed(lambda f: jax.vmap(f, tuple(axes)), body, mapped, *inputs)
        return outputs, [0] * len(outputs)
    level = tuple(axis is not None for axis in axes)
    moved = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(inputs, axes, strict=True)]
    should_inline = is_sharded(moved) or (body.is_inline and not body.allow_gpu_kernel)
    evaluate = evaluate_vectorized if should_inline else kernel_p.bind
    outputs = evaluate(*moved, body=body, mapped=(level, *mapped))
    return outputs, [0] * len(outputs)


def _differentiate_kernel(
    primals: Any, tangents: Any, *, body: KernelBody, mapped: MappedLevels
) -> tuple[Any, Any]:
    perturbed = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    nonzero_tangents = _select_items(tangents, perturbed)

    def compute_jvp(function: _FlatFunction, primals: Any, tangents: Any) -> tuple[Any, Any]:
        restricted = _fix_other_inputs(function, primals, perturbed)
        return jax.jvp(restricted, _select_items(primals, perturbed), tangents)

    # Without barriers in the tangent computation, XLA duplicates the operands of a stencil for each
    # consumer, which is exponential in the number of chained stencils.
    keeps_barrier = body.is_fusion_barrier and not has_loop(body.program.eqns)
    if not (keeps_barrier or body.is_cpu_override):
        evaluate = functools.partial(evaluate_vectorized, body=body, mapped=mapped)
        return compute_jvp(evaluate, primals, nonzero_tangents)
    outputs = kernel_p.bind(*primals, body=body, mapped=mapped)
    float_indices = [k for k, x in enumerate(outputs) if jnp.issubdtype(x.dtype, jnp.inexact)]

    def make_tangent_function(function: _FlatFunction) -> _FlatFunction:
        return lambda *args: _select_items(compute_jvp(function, *args)[1], float_indices)

    results = _call_transformed(make_tangent_function, body, mapped, primals, nonzero_tangents)
    output_tangents = dict(zip(float_indices, results, strict=True))
    return outputs, [
        output_tangents.get(k, ad.Zero(jax.typeof(x).to_tangent_aval()))
        for k, x in enumerate(outputs)
    ]


def _transpose_kernel(
    cotangents: Any, *inputs: Any, body: KernelBody, mapped: MappedLevels
) -> list[Any]:
    """Transpose the call that `_differentiate_kernel` binds, which is linear in the tangents."""
    linear_types = {k: x.aval for k, x in enumerate(inputs) if ad.is_undefined_primal(x)}
    residuals = [None if k in linear_types else x for k, x in enumerate(inputs)]
    nonzero = [k for k, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]

    def make_transpose(function: _FlatFunction) -> _FlatFunction:
        def compute_vjp(residuals: list[Any], cotangents: list[Any]) -> list[Any]:
            linear = _fix_other_inputs(function, residuals, list(linear_types))
            zeros = map(ad.zeros_like_aval, linear_types.values())
            transpose = jax.linear_transpose(lambda *x: _select_items(linear(*x), nonzero), *zeros)
            return list(transpose(cotangents))

        return compute_vjp

    nonzero_cotangents = _select_items(cotangents, nonzero)
    results = _call_transformed(make_transpose, body, mapped, residuals, nonzero_cotangents)
    input_cotangents = dict(zip(linear_types, results, strict=True))
    return [input_cotangents.get(k) for k in range(len(inputs))]


def _call_transformed(
    transform: Callable[[_FlatFunction], _FlatFunction],
    body: KernelBody,
    mapped: MappedLevels,
    *args: PyTree,
) -> list[Any]:
    """Return `transform(call)(*args)` as the same kind of call: a CPU override or a barrier."""
    if body.is_cpu_override:
        assert body.default_function is not None
        cpu_function, default_function = transform(body), transform(body.default_function)
        return bind_alternatives(cpu_function, default_function, args, is_cpu_override=True)
    function = transform(functools.partial(evaluate_vectorized, body=body, mapped=mapped))
    return call_materialized(trace_function(lambda: function(*args)))


def _fix_other_inputs(function: _FlatFunction, inputs: Any, indices: list[int]) -> _FlatFunction:
    """Return `function(*inputs)` as a function of only the inputs at `indices`."""

    def evaluate(*values: Any) -> list[Any]:
        replaced = dict(zip(indices, values, strict=True))
        return function(*(replaced.get(i, x) for i, x in enumerate(inputs)))

    return evaluate


def _eliminate_dead_outputs(used_outputs: list[bool], *rule_args: Any) -> tuple[list[bool], Any]:
    """Remove unused outputs, which XLA does not do inside a call that it cannot inline."""
    eqn = rule_args[-1]  # JAX 0.12 passes one more argument before the equation than 0.11.
    body, used_inputs = eqn.params["body"], [any(used_outputs)] * len(eqn.invars)
    if not any(used_outputs) or all(used_outputs):
        return used_inputs, eqn if any(used_outputs) else None
    inputs, eqns, outputs = body.program.inputs, body.program.eqns, body.program.outputs
    jaxpr = jax.make_jaxpr(lambda: ())().jaxpr.replace(invars=inputs, eqns=eqns, outvars=outputs)
    pruned = pe.dce_jaxpr(jaxpr, used_outputs, instantiate=True)[0]

    def evaluate_default(*inputs: Any) -> list[Any]:
        return list(itertools.compress(body.default_function(*inputs), used_outputs))

    pruned_body = dataclasses.replace(
        body,
        program=Program(pruned.invars, pruned.eqns, pruned.outvars),
        default_function=body.default_function and evaluate_default,
    )
    outvars = list(itertools.compress(eqn.outvars, used_outputs))
    return used_inputs, eqn.replace(outvars=outvars, params=eqn.params | {"body": pruned_body})


def _select_items(items: Any, indices: list[int]) -> list[Any]:
    return [items[index] for index in indices]


kernel_p = core.Primitive(KERNEL_PRIMITIVE_NAME)
kernel_p.multiple_results = True
kernel_p.def_impl(evaluate_vectorized)
kernel_p.def_abstract_eval(_infer_output_types)
batching.primitive_batchers[kernel_p] = _batch_kernel
pe.dce_rules[kernel_p] = _eliminate_dead_outputs
ad.primitive_jvps[kernel_p] = _differentiate_kernel
ad.primitive_transposes[kernel_p] = _transpose_kernel
mlir.register_lowering(kernel_p, lower_vectorized)
