"""Programs that together use every primitive that the kernel generator translates."""

import typing

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core.primitives import closed_call_p

from jaxfit._backend.fusion import fuse_kernel
from jaxfit._tracing.guarded_product import Cancellation, mask_cotangent, multiply_guarded

SPECIAL_VALUES = [0.0, -0.0, 1, -1, 0.5, -2.5, 3.5, 30, -30, 1e10, np.inf, -np.inf, np.nan]
UNARY = """abs acos acosh asin asinh atan atanh bessel_i0e bessel_i1e cbrt ceil cos cosh erf erfc
    exp exp2 expm1 floor is_finite log log1p logistic neg rsqrt sign sin sinh sqrt square tan
    tanh"""
COMPARISONS = "eq ne lt le gt ge"


def apply_all(names, *operands):
    return {name: getattr(lax, name)(*operands) for name in names.split()}


def compute_float_operations(x, y):
    results = apply_all(UNARY, x) | apply_all(
        f"add sub mul div rem atan2 max min {COMPARISONS}", x, y
    )
    for primitive in (lax.eq_to_p, lax.lt_to_p, lax.le_to_p):
        results[primitive.name] = primitive.bind(*(jnp.where(z != z, np.nan, z) for z in (x, y)))
    if hasattr(lax, "polynomial"):  # these primitives are new in JAX 0.12
        results |= apply_all("sinpi cospi atanpi", x) | apply_all("fma fmuladd", x, y, x)
        results["polynomial"] = lax.polynomial(jnp.clip(x, -2, 2), [1.0, y, 3.0])
    return results | {
        "guarded": [multiply_guarded(x, y, cancels=kind) for kind in typing.get_args(Cancellation)],
        "masked": mask_cotangent(x, y > 0),
        "log2": jnp.log2(x),
        "empty": jnp.empty_like(x).at[:].set(y),
        "pow": [x**y, x**2.0, x**-3.0, x**2.5, x**0, x**5, x**-2, x ** (y > 0).astype(np.int32)],
        "nextafter": lax.nextafter(x + 3, y) > x + 3,
        "round": [lax.round(x, method) for method in lax.RoundingMethod],
        "clamp": lax.clamp(-jnp.ones((), x.dtype), x, y),
        "convert": [x.astype(dtype) for dtype in (bool, np.int8, np.int32, np.uint32, np.float32)],
        "bitcast": lax.bitcast_convert_type(jnp.where(x != x, 0, x), f"i{x.itemsize}"),
        "derivative": jax.jvp(lambda z: jnp.arcsin(z) + jnp.tanh(z), (x,), (jnp.ones_like(x),)),
        "reverse": jax.grad(lambda z: jnp.sum(z * z + z))(x),
    }


def compute_gamma_functions(x):
    orders = [lax.polygamma(jnp.full_like(x, order), jnp.abs(x)) for order in range(4)]
    return lax.lgamma(x), lax.digamma(x), orders, lax.polygamma(jnp.ones_like(x), x)


def compute_integer_operations(a, b):
    binary = f"""add sub mul div rem max min bitwise_and bitwise_or bitwise_xor shift_left
        shift_right_logical shift_right_arithmetic {COMPARISONS}"""
    unary = "neg sign square bitwise_not clz population_count" + " abs" * (a.dtype.kind == "i")
    p, q = a > b, a % 2 == 0
    return (
        apply_all(binary, a, b) | apply_all(unary, a),
        apply_all(f"max min bitwise_and bitwise_or bitwise_xor {COMPARISONS}", p, q),
        [~p, a**3, a.astype(np.float32), a.astype(np.int16), p.astype(np.float32)],
        lax.select_n((a % 3).astype(np.int32), a, b, a + b),
    )


def compute_complex_operations(x, y):
    z, w = lax.complex(x, y), 1 + 0.5j * x
    unary = (
        "abs neg real imag conj square exp expm1 log log1p sqrt rsqrt sin cos tan sinh cosh tanh"
    )
    return (
        apply_all(unary, z) | apply_all("add sub mul div pow eq ne", z, w),
        [z**3, z**0.7, z / (1j * w), jnp.sum(z), jnp.cumsum(z), z.astype(bool), jnp.angle(z)],
    )


def rearrange_elements(x):
    """For `x` of shape (n, 6)."""
    n, flat = len(x), x.ravel()
    square = x[:, :1] + 2 * x[:, 1]
    return [
        [
            x.T,
            square.T - square,
            x[::-1, 1::2],
            flat[3:-2:5],
            x.reshape(3, -1),
            x.T.reshape(n, 2, 3),
        ],
        [lax.reshape(x, (2, 3 * n), (1, 0)), jnp.squeeze(x[:, 2:3]), jnp.tile(x, (2, 3))],
        [jnp.concatenate([x, x[:3] * 2, x[:0], jnp.ones((1, 6), x.dtype)]), jnp.hstack([x, x])],
        [jnp.stack([x, -x], 1), jnp.stack(jnp.unstack(x, axis=1)).ravel(), jnp.split(x, [2, 3])],
        [lax.pad(x, x[0, 0], [(2, -1, 1), (-1, 3, 0)]), jnp.pad(x[:0], 1), jnp.roll(flat, 4)],
        [
            x * lax.broadcasted_iota(x.dtype, x.shape, 0),
            x + np.arange(6.0 * n).reshape(n, 6),
            x[:0],
        ],
        [
            lax.stop_gradient(x),
            jnp.copy(x),
            lax.optimization_barrier((x, n)),
            checkpoint_name(x, ""),
        ],
    ]


def index_dynamically(x):
    n, key = len(x), jnp.floor(4 * x).astype(np.int32)  # some are negative or out of bounds
    rows, unrolled = key[:, 0], jnp.stack([x[k % n, k % 6] for k in range(12)])
    update = x.at[rows]
    return [
        [lax.dynamic_slice(x, key[0, :2], (2, 3)), unrolled[rows], unrolled[:4][key[0, 0]]],
        [lax.dynamic_update_slice(x, 2 * x[:2, 1:], key[1, :2]), jnp.sin(x)[key[2, 0]]],
        [x.at[rows].get(mode=mode, fill_value=7) for mode in ("clip", "fill")],
        [x[rows, key[:, 1]], jnp.take_along_axis(x, key % 6, 1), jax.vmap(jnp.take)(x, rows % 6)],
        [update.add(x), update.add(x, mode="clip"), update.subtract(x), update.multiply(1.5)],
        [update.min(0.1), update.max(x), x.at[(3 * jnp.arange(n) + 1)[::-1]].set(-x)],
        [x[0].at[rows].add(x[:, 2]), unrolled.at[3].set(1), x.at[1:3, ::2].add(1)],
        jax.vmap(lambda row, index: row.at[index].add(1))(x, rows),
        jnp.interp(x[:, 0], jnp.linspace(-2, 2, n), x[:, 1]),
    ]


def reduce_elements(x):
    square, mask = x[:, :1] * x[:, 1], x > 1.5
    ties = jnp.where(x > 2, np.nan, jnp.round(x))
    zeros = np.zeros((), x.dtype), np.int32(0)
    return [
        [reduce(x, axis) for reduce in (jnp.sum, jnp.max, jnp.min) for axis in (0, 1, None)],
        [
            jnp.prod(1 + x / 64, 0),
            mask.any(0),
            mask.all(),
            lax.reduce_xor(mask, (0,)),
            x[:0].sum(0),
        ],
        [jnp.argmax(ties, 0), jnp.argmin(ties, 1), jnp.argmin(x), jnp.argmax(mask, 0), ties.max(0)],
        [
            square.sum(0),
            square.max(1),
            jnp.sum(square - square.mean(1)),
            mask.astype(np.int8).max(),
        ],
        [x.T @ x, x @ x.T, x @ x[0], x[:, 0] @ x, square @ x, jnp.einsum("ij,ij->j", x, x + 1)],
        [jnp.cumsum(x, 0), jnp.cumprod(x, 1), lax.cummax(x, 0, True), lax.cummin(x, 1, True)],
        lax.reduce((x, mask.astype(np.int32)), zeros, lambda a, b: tuple(map(lax.add, a, b)), (0,)),
        jnp.sum((x - x.mean(0)) ** 2) + jnp.sum(x * x, 0),
    ]


@jax.custom_vjp
def double_with_custom_vjp(x):
    return 2 * x


double_with_custom_vjp.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (2 * cotangent,))


def run_control_flow(x):
    def shrink(carry):
        matrix, left, right, count = carry
        return jnp.roll(matrix, 1, 0) / 2 + left / 100, right, left + matrix[0], count + 1

    def step(carry, row):
        return jnp.tanh(carry + row), (carry * row.sum(), x[:, 0] * row[1])

    branches = [
        lambda: (x, x.sum()),
        lambda: (x[::-1] - x.mean(), x[0, 0]),
        lambda: (0 * x, x.max()),
    ]
    return [
        lax.while_loop(lambda c: (c[0].max() > 0.3) & (c[3] < 9), shrink, (x, x[0], x[1], 0)),
        lax.switch(jnp.floor(2 * x[0, 0]).astype(np.int32), branches),
        [lax.scan(step, x[0], x, reverse=reverse) for reverse in (False, True)],
        [lax.scan(step, x[0], x[:0]), jax.vmap(fuse_kernel(lambda row: row / row.sum()))(x + 5)],
        closed_call_p.bind(x, call_jaxpr=jax.make_jaxpr(jnp.cos)(x)),
        [jax.checkpoint(jnp.sin)(x), jax.nn.softplus(x), double_with_custom_vjp(x)],
        lax.platform_dependent(
            x, tpu=jnp.cos, default=jax.custom_batching.sequential_vmap(jnp.sin)
        ),
    ]


ARRAY_PROGRAMS = [rearrange_elements, index_dynamically, reduce_elements, run_control_flow]
