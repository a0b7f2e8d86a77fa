"""`lines`: a mixture of lines in the plane, by perpendicular distance."""

from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.reductions import reduce_axis
from jaxfit._core import validation
from jaxfit._core.pytree import PyTree, register_serialization
from jaxfit._core.validation import ArrayLike
from jaxfit._linalg.safe_math import safe_reciprocal, safe_sqrt
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.sampling import draw_uniform
from jaxfit.linear.products import power_of_two
from jaxfit.mixture import solver
from jaxfit.mixture.blocks import Blocks, as_moments, moment_terms
from jaxfit.mixture.iteration import Options
from jaxfit.mixture.model import Scorer, Update
from jaxfit.mixture.residual import Noise, ResidualModel, log_densities
from jaxfit.mixture.seeding import from_minimal_samples
from jaxfit.mixture.solver import MixtureResult, SharedOptions
from jaxfit.mixture.table import Table, as_points
from jaxfit.mixture.value import Mixture, as_init, as_queries


@register_serialization
class Lines(Mixture):
    """Lines `normals[k]` · p = `offsets[k]`, with `log_prob`, `predict` and `responsibilities`.

    Attributes:
        normals: `(K, 2)`, of length one.
        offsets: `(K,)`.
        scales: `(K,)`: the deviation of the distance from each line.
    """

    normals: Array
    offsets: Array
    scales: Array

    def _shapes(self, arrays: dict[str, Any]) -> dict[str, tuple[int, ...]]:
        count = len(arrays["weights"])
        return {"normals": (count, 2), "offsets": (count,), "scales": (count,)}

    def _as_rows(self, *data: Any) -> tuple[Any, ...]:
        [points] = data
        return (as_queries("points", points, 2, self.normals.dtype),)

    def _lines(self) -> "_Lines":
        x, y = self.normals.T
        centres = self.normals * (self.offsets / (x * x + y * y))[:, None]
        return _Lines(centres, jnp.arctan2(-x, y), self.scales)

    def _scorer(self) -> Scorer:
        return _scorer(self._lines())


def lines(
    key: Array,
    points: ArrayLike,
    *,
    components: int,
    scale: float | None = None,
    shared_scale: bool = False,
    outliers: bool | float = True,
    restarts: int | None = None,
    init: Lines | None = None,
    weights: ArrayLike | None = None,
    **options: Unpack[SharedOptions],
) -> MixtureResult:
    """Minimise -Σᵢ weightsᵢ · log(Σₖ πₖ N(normalₖ · pointsᵢ - offsetₖ; 0, scaleₖ²) + π₀ · u).

    Distances are perpendicular, so a vertical line is like any other. u is the outliers' density.

    >>> import jax, jaxfit as jf
    >>> points = [[3, y] for y in range(10, 19)] + [[x, 5] for x in range(10, 17)]
    >>> fit = jf.mixture.lines(jax.random.key(0), points, components=2)
    >>> print(fit.value.normals.round().ravel() + 0, fit.value.offsets.round())
    [1. 0. 0. 1.] [3. 5.]

    Args:
        points: `(n, 2)`.
        components: K, a Python integer.
        scale: The deviation of the noise, if it is known. By default each line's is fitted.
        shared_scale: Fit one deviation for all lines.
        outliers: u, for each unit of distance. True: one over the longer side of the points'
            bounding box. False: no row is an outlier.
        restarts: How many starts to run, 8 by default. Each is lines through pairs of points.
        init: One start in their place.
        weights: `(n,)`.
        options: `assignment`, `anneal`, `recoveries`, `stop`, `max_steps`, `tol` and `scan`, as in
            `em`. Here `anneal` is the least variance at the start.

    Returns:
        A `MixtureResult` whose `value` is a `Lines`, the heaviest first or in the order of `init`.
    """
    points, weights, dtype = as_points(points, weights)
    if points.shape[1] != 2:
        raise ValueError(f"`points` must have shape (n, 2), not {points.shape}")
    settings = solver.as_options(dtype, components, restarts, init, **options)
    noise, init = (
        Noise.of(scale, shared_scale, outliers, dtype),
        as_init(init, Lines, settings.count, dtype),
    )
    return _solve(validation.as_key(key), points, weights, noise, init, settings)


class _Lines(NamedTuple):
    centres: Array  # moments about a point among a line's own rows do not cancel
    angles: Array  # of the direction
    scales: Array


def _frames(centres: Array, angles: Array) -> Callable[[Array], list[Array]]:
    """From columns to their coordinates along and across each line."""
    cos, sin = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]

    def coordinates(columns: Array) -> list[Array]:
        x, y = (columns[j] - centres[:, j, None] for j in range(2))
        return [cos * x + sin * y, cos * y - sin * x]

    return coordinates


def _scorer(lines: _Lines) -> Scorer:
    coordinates = _frames(lines.centres, lines.angles)

    def score(block: Array) -> tuple[Array, Callable[[Array], PyTree]]:
        z = coordinates(block)
        return log_densities(z[1], lines.scales), lambda shares: moment_terms(z, shares)

    return score


def _moved(lines: _Lines, along: Array, across: Array) -> Array:
    cos, sin = jnp.cos(lines.angles), jnp.sin(lines.angles)
    return lines.centres + jnp.stack([cos * along - sin * across, sin * along + cos * across], -1)


class _LineModel(ResidualModel):
    origin: Array

    def scorer(self, components: _Lines, heat: Array) -> Scorer:
        return _scorer(components)

    def update(self, components: _Lines, sums: PyTree, mass: Array, heat: Array) -> Update:
        shift, second = as_moments(sums, mass)
        spread = second - shift[:, :, None] * shift[:, None]
        along, mixed, across = spread[:, 0, 0], spread[:, 0, 1], spread[:, 1, 1]
        gap = safe_sqrt(jnp.square(along - across) + 4 * jnp.square(mixed))
        # Rows that coincide, or form a round blob, give a line no direction.
        aimless = gap <= jnp.maximum(jnp.square(self.rounding), 1e-4 * (along + across))
        turn = 0.5 * jnp.arctan2(2 * mixed, jnp.where(aimless, 1, along - across))
        # The lesser eigenvalue as a determinant over the greater, which does not cancel.
        least = (along * across - mixed * mixed) * safe_reciprocal(0.5 * (along + across + gap))
        least += 16 * float(np.finfo(mass.dtype).eps) * second[:, 1, 1]
        scales, flat, lost = self.fit_scales(components.scales, least, mass, heat)
        new = _Lines(_moved(components, *shift.T), components.angles + turn, scales)
        return Update(new, flat, lost | aimless)

    def units(self, components: _Lines) -> _Lines:
        return _Lines(components.scales[:, None], components.scales, components.scales)

    def signature(self, components: _Lines) -> tuple[PyTree, Array]:
        """Neither the place of the centre on a line matters, nor the sign of its direction."""
        x, y = -jnp.sin(components.angles), jnp.cos(components.angles)
        offsets = x * components.centres[:, 0] + y * components.centres[:, 1]
        return (x * offsets, y * offsets, x * x, x * y, components.scales), self.rounding

    def split(self, component: _Lines, seed: Array) -> tuple[_Lines, _Lines]:
        shift, turn = component.scales * (
            2 * draw_uniform(seed, lax.iota(np.int32, 2)).astype(self.unit.dtype) - 1
        )
        first, second = (
            _Lines(
                _moved(component, 0 * shift, way * shift),
                component.angles + 2 * way * turn,
                component.scales,
            )
            for way in (1, -1)
        )
        return first, second

    def publish(self, components: _Lines, **shared: Any) -> tuple[Lines, Array]:
        x, y = -jnp.sin(components.angles), jnp.cos(components.angles)
        # The sign is that of `jf.geometry.Line`.
        normals = (
            jnp.stack([x, y], 1) * jnp.where(x + np.pi * y < 0, -1, 1).astype(x.dtype)[:, None]
        )
        offsets = reduce_axis(jnp.add, normals * (components.centres * self.unit + self.origin))
        value = Lines(
            normals=normals, offsets=offsets, scales=components.scales * self.unit, **shared
        )
        return value, jnp.all(jnp.isfinite(offsets))


def _through(samples: Array) -> tuple[Array, Array]:
    """The centres and angles of lines through pairs of points; NaN where those coincide."""
    (dx, dy), centres = samples[:, 1] - samples[:, 0], jnp.mean(samples, 1).T
    return jnp.where(((dx == 0) & (dy == 0))[:, None], np.nan, centres), jnp.arctan2(dy, dx)


@compile_solver
def _solve(
    key: Array,
    points: Array,
    weights: Array | None,
    noise: Noise,
    init: Lines | None,
    options: Options,
) -> MixtureResult:
    table, count = Table.of(solver.batched_like(key, points), weights), options.count
    origin = lax.stop_gradient(table.low / 2 + table.high / 2)
    unit = power_of_two(jnp.max(table.high / 2 - table.low / 2))
    size = lax.stop_gradient(jnp.max(table.size)) / unit
    table = table.rescaled(jnp.stack([unit, unit]), origin)
    width = jnp.max(table.high - table.low, keepdims=True)
    model = _LineModel(
        Blocks.of(table.columns, table.weights, count),
        solver.screened(table.census, noise.scale, noise.outliers, options.anneal),
        solver.background(noise.outliers, width, jnp.log(unit)),
        jnp.log(unit),
        noise,
        unit,
        float(np.finfo(unit.dtype).eps) * (8 + size / 2),
        2,
        origin,
    )
    if init is not None:
        centres, angles, scales = init._lines()
        scales = model.first_scales(scales / unit, count, options.anneal)
        given = _Lines((centres - origin) / unit, angles, scales)
        # The point of each line that is nearest to the data, rather than to the origin.
        back = _frames(given.centres, angles)(jnp.zeros((2, 1), unit.dtype))[0][:, 0]
        given = given._replace(centres=_moved(given, back, 0 * back))
        first = solver.first_parameters(model, given, count, init.weights, init.outlier_weight)
        return solver.solve(key, model, first, options)
    search = from_minimal_samples(table, 2, _through, lambda l, x: _frames(*l)(x)[1], count)  # noqa: E741

    def start(seed: Array, number: Array) -> _Lines:
        (centres, angles), scale = search(seed, number)
        return _Lines(
            jnp.nan_to_num(centres), angles, model.first_scales(scale, count, options.anneal)
        )

    return solver.solve(key, model, start, options)
