"""A solver for systems that are not symmetric, where each product is a pass over the data."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop, run_while_loop
from jaxfit._backend.fusion import fuse_kernel
from jaxfit._backend.indexing import set_row
from jaxfit._backend.matmul import combine_rows, dot_rows
from jaxfit._backend.reductions import compute_sum
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit.linear.products import peak

# Directions that are kept before starting afresh, and the limit on such starts.
_KEPT, _CYCLES = 128, 8


class _State(NamedTuple):
    x: Array
    residual: Array
    square: Array  # of the residual's length
    direction: Array  # the next to try
    directions: Array
    images: Array  # of the directions, orthonormal
    steps: Array


def least_residual(apply: Callable[[Array], Array], right: Array) -> Array:
    """Solve `apply(x) = right` by GMRES, in the form of Jiránek and Rozložník (2010).

    That form keeps the images orthonormal, and so needs no Hessenberg system.
    """
    kept, eps = min(len(right), _KEPT), float(np.finfo(right.dtype).eps)
    unit = peak(jnp.abs(right))  # so that no square overflows
    right = right * safe_reciprocal(unit)
    square = compute_sum(right * right)

    def go_on(state: _State) -> Array:
        return (state.square > eps**1.3 * square) & (state.steps < _CYCLES * kept)

    blank = jnp.zeros((kept, len(right)), right.dtype)
    start = _State(0 * right, right, square, right, blank, blank, jnp.zeros((), np.int32))
    return (
        unit * run_while_loop(go_on, lambda state: _extend(state, apply(state.direction)), start).x
    )


@fuse_kernel
def _extend(state: _State, image: Array) -> _State:
    """Add a direction with this image, and take the best step along it."""
    slot, eps = state.steps % len(state.images), float(np.finfo(image.dtype).eps)
    directions, images = lax.cond(
        slot == 0, lambda: (0 * state.directions, 0 * state.images), lambda: state[4:6]
    )

    def project(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        shares = dot_rows(images, carry[1])
        return carry[0] - combine_rows(shares, directions), carry[1] - combine_rows(shares, images)

    before = compute_sum(state.direction * state.direction)
    direction, image = run_fori_loop(2, project, (state.direction, image))
    after = compute_sum(image * image)
    # Where only rounding is left the system is singular, and the solve ends with what it has.
    new = after > eps * eps * before
    scale = jnp.where(new, lax.rsqrt(after), 0)
    direction, image = direction * scale, image * scale
    length = compute_sum(state.residual * image)
    residual = state.residual - length * image
    square = jnp.where(new, compute_sum(residual * residual), 0)
    # A residual that has barely changed would repeat the last direction.
    fresh = (square < 0.8 * state.square) | (slot == len(images) - 1)
    return _State(
        state.x + length * direction,
        residual,
        square,
        jnp.where(fresh, residual, image),
        set_row(directions, slot, direction),
        set_row(images, slot, image),
        state.steps + 1,
    )
