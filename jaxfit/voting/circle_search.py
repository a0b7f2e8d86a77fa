"""`circles`: the Hough transform for circles."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._core import validation
from jaxfit._core.pytree import static_field
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.sampling import derive_seed
from jaxfit.geometry import Circle, CircleValue
from jaxfit.voting import circle_votes
from jaxfit.voting.edges import Detector, Slopes, checked
from jaxfit.voting.limits import check_table
from jaxfit.voting.options import as_range
from jaxfit.voting.outlines import EdgeMap, Family, Outline, ShapesResult, detect

_SAMPLES = 64
# One more candidate is checked for each this many pixels, since clutter grows with the image.
_PIXELS_A_CANDIDATE = 16_000
# A centre that is a little off spreads its points over several radii. This share stays in one.
_PROMISING = 0.25


def circles(
    image: Any,
    *,
    radii: tuple[float, float] | None = None,
    max_circles: int = 20,
    min_coverage: float = 0.45,
    method: str = "gradient",
    key: Array | None = None,
    sigma: float = 1.0,
    low: float | None = None,
    high: float | None = None,
) -> ShapesResult:
    """The circles that the edges of an image trace, as rows (x, y, r).

    Each peak of the votes is moved to the least sum of squared distances to the edges along it,
    and kept if they cover enough of its rim. A thin ring counts once, at its middle.

    >>> import numpy as np, jaxfit as jf
    >>> disc = np.hypot(*np.mgrid[-30:370, -25:375]) < 12
    >>> found = jf.voting.circles(disc, radii=(5, 200))
    >>> print(found.count, found.value[0].round())
    1 [25. 30. 12.]

    Args:
        image: `(H, W)` or `(H, W, C)`. Centres lie inside it.
        radii: `(low, high)` in pixels, fixed at compile time. By default from 5 to half the
            longer side.
        max_circles: The number of rows returned.
        min_coverage: The share of the rim that must be seen. Small circles need more.
        method: "gradient": centres from the gradient's directions, then radii. "table": the full
            (x, y, r) table, for small ranges. "randomized": one vote a random pair of points.
        key: For "randomized", which otherwise draws a fixed sequence.
        sigma, low, high: As for `canny`.
    """
    image, detector = checked(image, sigma, low, high)
    shape = image.shape[:2]
    radii = (5.0, max(5.0, max(shape) / 2)) if radii is None else as_range("radii", radii, least=2)
    # No larger circle with its centre in the image has any of its rim there.
    radii = min(radii[0], 4 + math.hypot(*shape)), min(radii[1], 4 + math.hypot(*shape))
    method = validation.as_choice("method", method, ("gradient", "table", "randomized"))
    if method == "table":
        layers, height, width = circle_votes.table_shape(shape, radii)
        check_table(layers * max(height * width, int(radii[1]) << 13), "narrow `radii`")
    if key is not None and method != "randomized":
        raise ValueError('`key` is only for `method="randomized"`')
    key = None if key is None else validation.as_key(key)
    coverage = validation.as_option("min_coverage", min_coverage, detector.dtype, high=1, ends="(]")
    family = _Circles(radii, validation.as_size("max_circles", max_circles, high=2000), method)
    if method == "gradient":
        check_table(family.candidates(shape) * math.ceil(radii[1] - radii[0]), "narrow `radii`")
    return _solve(image, detector, family, coverage, key)


class _Circles(Family):
    radii: tuple[float, float] = static_field()
    count: int = static_field()
    method: str = static_field()
    seed: Array | None = None

    free_support = 24.0

    def candidates(self, shape: tuple[int, ...]) -> int:
        return 2 * self.count + 8 + math.prod(shape) // _PIXELS_A_CANDIDATE

    def propose(self, edges: EdgeMap) -> tuple[Array, Array]:
        height, width = edges.codes.shape
        count = self.candidates(edges.codes.shape)
        if self.seed is not None:
            return circle_votes.by_sampling(
                edges.voters(keep_all=True), self.seed, self.radii, count
            )
        vote = circle_votes.by_table if self.method == "table" else circle_votes.by_gradient
        return vote(edges.voters(), (height, width), self.radii, count)

    def is_promising(self, votes: Array, needed: Array) -> Array:
        return votes > (_PROMISING * needed if self.method == "gradient" else 0)

    def outline(self, values: Array) -> Outline:
        x, y, radius = values
        turns = 2 * np.pi * (np.arange(_SAMPLES)[:, None] + 0.25) / _SAMPLES
        nx, ny = (np.asarray(f(turns), values.dtype) for f in (np.cos, np.sin))
        parts = x + radius * nx, y + radius * ny, nx, ny, 2 * math.pi / _SAMPLES * abs(radius)
        return Outline(*jnp.broadcast_arrays(*parts))

    def errors(self, values: Array, x: Array, y: Array) -> Array:
        return Circle().error(CircleValue(values[:2], values[2]), (x, y))  # type: ignore[arg-type]

    def tolerance(self, values: Array) -> Array:
        return 0.8 + 0.015 * abs(values[2])

    def touches(self, value: Array, x: Array, y: Array) -> Array:
        return abs(self.errors(value, x, y)) <= 2 + self.tolerance(value)

    def allows(self, values: Array, support: Array) -> Array:
        return (values[2] >= self.radii[0] - 0.75) & (values[2] <= self.radii[1] + 0.75)


@compile_solver
def _solve(
    image: Array, detector: Detector, family: _Circles, min_coverage: Array, key: Array | None
) -> ShapesResult:
    if family.method == "randomized":
        seed = jnp.zeros((), np.uint32) if key is None else derive_seed(key)
        family = family.replace(seed=seed)
    return detect(Slopes.of(image, detector), family, family.count, min_coverage)
