"""The damped normal equations of a block-sparse Jacobian, with one group eliminated.

Write J = [A | E], where each row reads at most one block of E. Then EᵀE + D is block diagonal,
with factor RᵀR, and Q = ER⁻¹ has nearly orthonormal columns. What is left for A's unknowns is
Aᵀ(I - QQᵀ)A + D. Conjugate gradients only multiply by it, so memory is linear in the rows.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.control_flow import run_conditional
from jaxfit._linalg.block_tridiagonal import BlockTridiagonalFactor
from jaxfit._linalg.cholesky import factor_small_cholesky
from jaxfit.nonlinear.sparse import band, blocks
from jaxfit.nonlinear.sparse.blocks import Coordinates
from jaxfit.nonlinear.sparse.slots import (
    Slot,
    by_block,
    contract,
    outer,
    product,
    times,
    transposed,
)

# This many roundings on a diagonal keep a block positive definite.
_SHIFT = 32


def _inverse_factor(matrices: Array) -> Array:
    """R⁻ᵀ for each `(k, k)` matrix RᵀR along the last axis."""
    size = len(matrices)
    identity = jnp.broadcast_to(jnp.eye(size, dtype=matrices.dtype)[..., None], matrices.shape)
    return factor_small_cholesky(jnp.concatenate([matrices, identity], 1))[:, size:]


def _orthonormalise(slots: list[Slot], damping: Array) -> tuple[list[Slot], Coordinates]:
    """Q and R⁻ᵀ, by Cholesky twice: once loses a distant point's depth to float32's rounding."""
    name, size = slots[0].name, len(damping)
    identity = jnp.eye(size, dtype=damping.dtype)[..., None]
    total = jnp.broadcast_to(identity, (size, *damping.shape))
    for shift in (_SHIFT * float(np.finfo(damping.dtype).eps), 0):
        brakes = {name: outer(total * damping, total) + shift * identity}
        gram = by_block(((s, outer(s.jacobian, s.jacobian)) for s in slots), brakes)
        factor = _inverse_factor(gram[name])
        total = product(factor, total)
        slots = [
            s.replace(jacobian=product(blocks.take(factor, s.index), s.jacobian)) for s in slots
        ]
    return slots, {name: total}


def _apply(matrices: Coordinates, vectors: Coordinates, *, transpose: bool = False) -> Coordinates:
    axis = 0 if transpose else 1
    return {
        name: contract(matrix, jnp.expand_dims(vectors[name], 1 - axis), axis)
        for name, matrix in matrices.items()
    }


class Reduced(NamedTuple):
    """(JᵀJ + D)δ = b, reduced to the groups that are kept. J's columns have length one or less."""

    kept: list[Slot]
    basis: list[Slot]  # Q
    damping: Coordinates  # D, of the kept groups
    eliminator: Coordinates  # R⁻ᵀ
    preconditioner: Coordinates  # R⁻ᵀ of the reduced matrix's diagonal blocks
    no_rows: list[Array]
    bands: dict[str, BlockTridiagonalFactor]  # which take the place of those blocks, if `is_banded`
    is_banded: Any
    price: Any  # of a band, in iterations of conjugate gradients

    @classmethod
    def of(
        cls,
        slots: Sequence[Slot],
        damping: Coordinates,
        eliminated: str | None,
        is_banded: Array | None,
    ) -> "Reduced":
        kept = [slot for slot in slots if slot.name != eliminated]
        gone = [slot for slot in slots if slot.name == eliminated]
        basis, eliminator = _orthonormalise(gone, damping[gone[0].name]) if gone else ([], {})

        def diagonal_parts() -> Iterator[tuple[Slot, Array]]:
            for slot in kept:
                left = slot.jacobian
                for q in (other.jacobian for other in basis if other.term == slot.term):
                    left -= product(outer(left, q), q)
                yield slot, outer(left, slot.jacobian)

        damping = {name: d for name, d in damping.items() if name != eliminated}
        shifted = {
            name: jnp.eye(len(d), dtype=d.dtype)[..., None] * (d + _SHIFT * np.finfo(d.dtype).eps)
            for name, d in damping.items()
        }
        diagonal = by_block(diagonal_parts(), shifted)
        preconditioner = {name: _inverse_factor(matrices) for name, matrices in diagonal.items()}
        no_rows = {slot.term: jnp.zeros_like(slot.jacobian[0]) for slot in slots}
        rows = [no_rows[term] for term in sorted(no_rows)]
        reduced = cls(kept, basis, damping, eliminator, preconditioner, rows, {}, False, np.inf)
        chain = band.Chain.of(kept, basis, damping, sum(r.shape[-1] for r in eliminator.values()))
        if is_banded is None or chain is None:
            return reduced
        factor = functools.partial(chain.factor, diagonal[chain.name])
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(factor))
        return reduced._replace(
            bands={chain.name: run_conditional(is_banded, factor, blank)},
            is_banded=is_banded,
            price=chain.price(),
        )

    def _along_basis(self, rows: Sequence[Array]) -> Coordinates:
        zeros = {name: jnp.zeros_like(matrix[0]) for name, matrix in self.eliminator.items()}
        return transposed(self.basis, rows, zeros)

    def apply(self, step: Coordinates) -> Coordinates:
        """The reduced matrix times `step`."""
        rows = times(self.kept, step, self.no_rows)
        rows = times(self.basis, jax.tree.map(jnp.negative, self._along_basis(rows)), rows)
        return transposed(self.kept, rows, jax.tree.map(jnp.multiply, self.damping, step))

    def precondition(self, residual: Coordinates) -> Coordinates:
        half = _apply(self.preconditioner, residual)
        guess = _apply(self.preconditioner, half, transpose=True)
        for name, factors in self.bands.items():
            solve = functools.partial(band.solve, factors, residual[name])
            guess[name] = run_conditional(self.is_banded, solve, guess[name])
        return guess

    def reduce(self, right: Coordinates) -> tuple[Coordinates, Coordinates]:
        """The reduced right-hand side, and R⁻ᵀb of the eliminated group."""
        white = _apply(self.eliminator, right)
        rows = times(self.basis, jax.tree.map(jnp.negative, white), self.no_rows)
        return transposed(self.kept, rows, {name: right[name] for name in self.damping}), white

    def expand(self, step: Coordinates, white: Coordinates) -> Coordinates:
        """The whole solution, from that of the reduced system."""
        taken = self._along_basis(times(self.kept, step, self.no_rows))
        rest = jax.tree.map(jnp.subtract, white, taken)
        return step | _apply(self.eliminator, rest, transpose=True)
