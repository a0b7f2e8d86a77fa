"""`polynomial`: least squares in a basis of Chebyshev polynomials."""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.chunking import map_row_blocks
from jaxfit._backend.matmul import multiply_tiled_matrices
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, register_serialization, static_field
from jaxfit._core.result import Result
from jaxfit._core.validation import ArrayLike
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.compilation import compile_solver
from jaxfit.linear.coordinates import Box, Samples, as_queries, as_samples, at_queries
from jaxfit.linear.design import (
    MOST_NUMBERS,
    Design,
    direct_status,
    is_strength,
    vetted,
)
from jaxfit.linear.matrix import Matrix
from jaxfit.linear.ridge import Tikhonov, shrink

_MOST_TERMS = 4096
# Written out, each order repeats the work of those below it.
_UNROLLED = 8
# Values of the terms that are held at once, in an evaluation.
_BLOCK = 1 << 21


@functools.cache
def powers(dimension: int, degree: int) -> np.ndarray:
    """The exponents `(terms, dimension)` of every monomial up to a total degree, lowest first."""
    axes = range(dimension)
    terms = (t for k in range(degree + 1) for t in itertools.combinations_with_replacement(axes, k))
    table = np.array([np.bincount(np.array(t, int), minlength=dimension) for t in terms], np.int32)
    table.flags.writeable = False
    return table


def _chebyshev(one: Array, times_argument: Callable[[Array], Array], degree: int) -> Array:
    """The polynomials up to `degree`, along a new first axis, in any representation."""

    def raised(last: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        return (last[1], 2 * times_argument(last[1]) - last[0]), last[0]

    last = one, times_argument(one)
    if degree > _UNROLLED:
        return lax.scan(raised, last, length=degree + 1)[1]
    orders = []
    for _ in range(degree + 1):
        last, order = raised(last, None)
        orders.append(order)
    return jnp.stack(orders)


def chebyshev_basis(coordinates: Array, degree: int) -> Array:
    """Shape `(terms, n)`: products of Chebyshev polynomials, at `coordinates` `(d, n)`."""
    one = 0 * coordinates + 1  # a constant would not be sharded like the rest
    table = _chebyshev(one, lambda order: coordinates * order, degree).swapaxes(0, 1)
    exponents = powers(len(coordinates), degree)
    if len(coordinates) == 1:
        return table[0]
    return functools.reduce(jnp.multiply, (t[e] for t, e in zip(table, exponents.T, strict=True)))


def as_degree(degree: int, dimension: int) -> int:
    """The option `degree`, checked."""
    degree = validation.as_size("degree", degree, low=0)
    # With both past 64 the count is beyond display, and slow to compute.
    terms = math.comb(dimension + degree, min(dimension, degree, 64))
    validation.check_limit(
        "the terms at this `degree`", terms, _MOST_TERMS, "Lower it, or use `rbf`."
    )
    return degree


@register_serialization
class Polynomial(PyTreeNode):
    """A fitted polynomial. Call it on points shaped like those that it was fitted to.

    Attributes:
        chebyshev: Shape `(terms,)` or `(terms, k)`: the coefficients of products of Chebyshev
            polynomials over the data's bounding box, of the orders in `powers`.
    """

    chebyshev: Array
    origin: Array
    box: Box
    degree: int = static_field()
    flat: bool = static_field()

    def __call__(self, x: ArrayLike) -> Array:
        """The values at `x`: any shape if fitted to `(n,)`, and otherwise `(..., d)`."""
        return _evaluate(self, as_queries("x", x, self.origin, flat=self.flat))

    @property
    def powers(self) -> np.ndarray:
        """Shape `(terms, d)`: the exponents of each term, lowest degree first."""
        return powers(self.origin.shape[-1], self.degree)

    @property
    def coefficients(self) -> Array:
        """The plain coefficients of the monomials in `powers`: the constant comes first.

        Far from zero their terms cancel, so evaluate by calling the polynomial instead.
        """
        expand = _expand
        for _ in range(self.origin.ndim - 2):
            expand = jax.vmap(expand)
        return expand(self)


@compile_solver
def _evaluate(polynomial: Polynomial, parts: Array) -> Array:
    values = at_queries(_sum_terms, polynomial, parts)
    return values.reshape(parts.shape[1:-1] + polynomial.chebyshev.shape[1:])


def _sum_terms(polynomial: Polynomial, points: Array) -> Array:
    shares = polynomial.chebyshev.reshape(len(polynomial.chebyshev), -1)

    def of_block(points: Array) -> Array:
        basis = chebyshev_basis(polynomial.box.normalise(points.T), polynomial.degree)
        return multiply_tiled_matrices(shares.T, basis).T

    return map_row_blocks(of_block, points, _BLOCK // len(shares))


@compile_solver
def _expand(polynomial: Polynomial) -> Array:
    slope = safe_reciprocal(polynomial.box.radius)[:, None]
    offset = -(jnp.sum(polynomial.origin, 0) + polynomial.box.center)[:, None] * slope

    def times_argument(monomials: Array) -> Array:
        return offset * monomials + slope * jnp.pad(monomials[:, :-1], ((0, 0), (1, 0)))

    one = jnp.pad(jnp.ones_like(slope), ((0, 0), (0, polynomial.degree)))
    orders = jnp.moveaxis(_chebyshev(one, times_argument, polynomial.degree), 0, 2)
    tables = zip(orders, polynomial.powers.T, strict=True)
    return functools.reduce(jnp.multiply, (t[e][:, e] for t, e in tables)) @ polynomial.chebyshev


class PolynomialResult(Result):
    """The result of `polynomial`. Calling it calls its `value`.

    Attributes:
        leverage: Shape `(n,)`: how much each point's fitted value follows its own y.
    """

    leverage: Array

    def __call__(self, x: ArrayLike) -> Array:
        return self.value(x)


class _Options(PyTreeNode):
    strength: Array
    degree: int = static_field()
    flat: bool = static_field()


def polynomial(
    x: ArrayLike,
    y: ArrayLike,
    *,
    degree: int,
    strength: ArrayLike = 0.0,
    weights: ArrayLike | None = None,
) -> PolynomialResult:
    """Minimise ½ Σᵢ weightsᵢ · (f(xᵢ) - yᵢ)² + ½ strength · ‖c‖² over polynomials f.

    c is the Chebyshev coefficients over the range of x, without the constant, so neither the
    origin nor the units of x matter. Too few distinct points give `DEGENERATE`.

    >>> import jaxfit as jf
    >>> fit = jf.linear.polynomial([0, 1, 2, 3], [1, 6, 17, 34], degree=2)
    >>> print(f"{fit.value(4):.2f}", fit.value.coefficients.round(2))
    57.00 [1. 2. 3.]

    Args:
        x: Shape `(n,)`, or `(n, d)` for d variables.
        y: Shape `(n,)` or `(n, k)`.
        degree: The highest total degree.
        strength: The weight of the penalty.
        weights: Shape `(n,)`; zero removes a point.

    Returns:
        A `PolynomialResult` whose `value` is a `Polynomial`.
    """
    samples = as_samples(("x", "y"), x, y, weights)
    options = _Options(
        validation.as_option("strength", strength, samples.parts.dtype, ends="[)"),
        as_degree(degree, samples.parts.shape[-1]),
        flat=validation.as_array("x", x).ndim == 1,
    )
    _, count, dimension = samples.parts.shape
    values = count * math.comb(dimension + options.degree, dimension)
    advice = "Lower `degree`, or fit a sample of the points."
    validation.check_limit("the points times the terms", values, MOST_NUMBERS, advice)
    return _fit(samples, options)


@compile_solver
def _fit(samples: Samples, options: _Options) -> PolynomialResult:
    design, origin = samples.from_origin()
    return vetted(_describe, design, (options, origin), is_strength(options.strength))


def _describe(design: Design, given: tuple[_Options, Array]) -> PolynomialResult:
    (options, origin), rows = given, design.rows(by_column=True)
    live = rows.each_weight() != 0
    box = Box.around(rows.columns, live)
    basis = jnp.where(live, chebyshev_basis(box.normalise(rows.columns), options.degree), 0)
    strength = options.strength * (np.arange(len(basis)) > 0)
    operator = jnp.eye(len(basis), dtype=basis.dtype)
    fit = shrink(rows.replace(matrix=Matrix(basis)), Tikhonov(strength, operator))
    return PolynomialResult(
        value=Polynomial(design.like_targets(fit.x), origin, box, options.degree, options.flat),
        cost=fit.cost,
        steps=jnp.zeros((), np.int32),
        status=direct_status(fit.x, determined=fit.rank == len(basis)),
        leverage=fit.leverage,
    )
