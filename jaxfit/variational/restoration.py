"""`denoise`, `inpaint`, `deblur` and `surface`: the engine, with the data term filled in."""

from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._core import validation
from jaxfit._solver.compilation import compile_solver
from jaxfit.losses import Absolute
from jaxfit.variational.energy import VariationalResult
from jaxfit.variational.engine import (
    DataOptions,
    EnergyOptions,
    Problem,
    SolverOptions,
    as_grid,
    minimise,
    pose,
    solve_posed,
)
from jaxfit.variational.operators import Blur, Samples
from jaxfit.variational.smoothness import Quadratic, Smoothness, ThinPlate, as_mask

# Weights that hold a pixel in place: a norm does so exactly once its slope exceeds the
# smoothness's, and a square to within the ratio of the two.
_HOLD_BY_NORM, _HOLD_BY_SQUARE = 100.0, 1e7


def _layout(
    image: Any, ndim: int | None, *others: Any
) -> tuple[Any, np.dtype, tuple[int, ...], bool]:
    dtype, image = validation.infer_float_dtype(image, *others), validation.as_array("image", image)
    grid = as_grid("image", image.shape, ndim)
    return image, dtype, grid, len(grid) < image.ndim


def denoise(
    image: Any, *, strength: float, ndim: int | None = None, **options: Unpack[EnergyOptions]
) -> VariationalResult:
    """Minimise ½‖u - image‖² + strength · TV(u).

    >>> import jaxfit as jf
    >>> print(jf.variational.denoise([0, 0, 10, 10], strength=2).value.round())
    [1. 1. 9. 9.]

    Args:
        image: `(N,)`, `(H, W)` or `(H, W, C)`; with `ndim=3`, a volume.
        strength: In the image's units. The noise's standard deviation is a good first try.
        options: Those of `solve`, such as `smoothness`, `loss`, `weights`, `guide` and `tol`.
    """
    layout = _layout(image, ndim, options.get("weights"))
    return solve_posed(pose("image", *layout, strength=strength, **options))


def inpaint(
    image: Any,
    mask: Any,
    *,
    smoothness: Smoothness | None = None,
    ndim: int | None = None,
    **options: Unpack[SolverOptions],
) -> VariationalResult:
    """Minimise smoothness(u) among the images that equal `image` outside `mask`.

    To remove noise from the known pixels as well, call `denoise` with `weights=~mask`.

    >>> import numpy as np, jaxfit as jf
    >>> line, membrane = np.array([0, np.nan, 8]), jf.variational.Membrane()
    >>> print(jf.variational.inpaint(line, np.isnan(line), smoothness=membrane).value.round(3))
    [0. 4. 8.]

    Args:
        image: As for `denoise`. It may hold anything under the mask.
        mask: True at each pixel to fill in, with no axis of channels.
        smoothness: `TV()` by default, which keeps edges sharp. `ThinPlate()` is smooth and faster.
        options: `edge_weights`, `guide`, `guide_scale`, `max_steps`, `tol` and `scan` of `solve`.
    """
    image, dtype, grid, has_channels = _layout(image, ndim)
    known = ~as_mask("mask", mask, grid)
    loss = None if isinstance(smoothness, Quadratic) else Absolute()
    energy: dict[str, Any] = {"smoothness": smoothness, "loss": loss, "weights": known}
    return _fill(pose("image", image, dtype, grid, has_channels, strength=1, **energy, **options))


@compile_solver
def _fill(problem: Problem) -> VariationalResult:
    energy = problem.energy
    known = energy.given_weights()
    hold: Any = _HOLD_BY_NORM
    if isinstance(energy.smoothness, Quadratic):
        hold = _HOLD_BY_SQUARE
    if energy.edges is not None:
        strongest = jnp.stack([jnp.max(edge, initial=0) for edge in energy.edges]).max()
        hold *= jnp.where(strongest > 0, strongest, 1)
    result = minimise(problem.replace(energy=energy.replace(weights=hold * known)))
    keep = (known[..., None] if problem.has_channels else known) > 0
    return result.replace(
        value=jnp.where(keep & jnp.isfinite(result.value), energy.data, result.value)
    )


def deblur(
    image: Any,
    kernel: Any,
    *,
    strength: float,
    ndim: int | None = None,
    **options: Unpack[EnergyOptions],
) -> VariationalResult:
    """Minimise ½‖kernel * u - image‖² + strength · TV(u), where * is convolution.

    Nothing is assumed of the scene beyond the frame: the margin that the kernel reaches is solved
    for, and cropped. `cost` includes it.

    >>> import jaxfit as jf
    >>> sharp = jf.variational.deblur([0, 0, 1, 3, 4, 4], [0.25, 0.5, 0.25], strength=0.01)
    >>> print(abs(sharp.value.round()))
    [0. 0. 0. 4. 4. 4.]

    Args:
        image: As for `denoise`.
        kernel: One axis for each of the grid's, centred on its entry `size // 2`.
        strength: In the image's units; far smaller than for denoising.
        options: `smoothness`, `loss`, `weights`, `max_steps`, `tol` and `scan` of `solve`.
    """
    image, dtype, grid, has_channels = _layout(image, ndim, kernel, options.get("weights"))
    kernel = validation.as_floats("kernel", kernel, dtype)
    if kernel.ndim != len(grid) or kernel.size == 0:
        raise ValueError(f"`kernel` must have {len(grid)} axes, not shape {kernel.shape}")
    scene = tuple(n + k - 1 for n, k in zip(grid, kernel.shape, strict=True))
    blur = Blur(kernel)
    return _sharpen(
        pose("image", image, dtype, scene, has_channels, blur, strength=strength, **options)
    )


@compile_solver
def _sharpen(problem: Problem) -> VariationalResult:
    result, blur = minimise(problem), problem.energy.operator
    assert isinstance(blur, Blur)
    sizes = zip(problem.energy.grid, blur.kernel.shape, strict=True)
    return result.replace(value=result.value[*(slice((k - 1) // 2, n - k // 2) for n, k in sizes)])


def surface(
    points: Any,
    values: Any,
    *,
    shape: tuple[int, int],
    strength: float = 0.01,
    creases: Any = None,
    smoothness: Smoothness | None = None,
    **options: Unpack[DataOptions],
) -> VariationalResult:
    """Minimise ½ Σ ‖u(point) - value‖² + strength · thin plate(u), sampling u bilinearly.

    >>> import jaxfit as jf
    >>> plane = jf.variational.surface([[0, 0], [2, 0], [0, 1]], [1, 3, 5], shape=(2, 3))
    >>> print(plane.value.round(2))
    [[1. 2. 3.]
     [5. 6. 7.]]

    Args:
        points: `(n, 2)` positions (x, y) between the pixel centres of the map.
        values: `(n,)` or `(n, C)`.
        shape: The map's `(H, W)`.
        strength: The default all but interpolates; raise it for noisy samples.
        creases: A boolean `(H, W)` map of the pixels where the surface may fold.
        smoothness: In place of `ThinPlate(creases)`.
        options: Those of `solve`: `weights`, one a point, `loss`, `guide`, and `edge_weights`,
            whose zeros tear the surface.
    """
    dtype = validation.infer_float_dtype(points, values, options.get("weights"))
    points, values = (
        validation.as_floats("points", points, dtype),
        validation.as_array("values", values),
    )
    points = points[:, 0] if points.shape[1:] == (1, 2) else points
    if points.shape[1:] != (2,) or points.size == 0:
        raise ValueError(f"`points` must have shape (n, 2), not {points.shape}")
    if values.ndim not in (1, 2) or len(values) != len(points) or values.size == 0:
        raise ValueError(f"`values` must have a row for each of `points`, not shape {values.shape}")
    if np.shape(shape) != (2,) or min(shape) < 1:
        raise ValueError(f"`shape` must be (H, W), not {shape!r}")
    if creases is not None and smoothness is not None:
        raise ValueError("`creases` are the default thin plate's, and do not go with `smoothness`")
    grid = int(shape[0]), int(shape[1])
    problem = pose(
        "values",
        values,
        dtype,
        grid,
        values.ndim == 2,
        Samples(points),
        strength=strength,
        smoothness=smoothness or ThinPlate(creases),
        **options,
    )
    weights = problem.energy.weights
    if validation.is_concrete(points) and validation.is_concrete(weights):
        live = np.asarray(points)[slice(None) if weights is None else np.asarray(weights) > 0]
        if _is_outside(live, grid):
            raise ValueError(f"`points` must be (x, y) within a map of `shape` {grid}")
    return _interpolate(problem)


def _is_outside(points: Any, grid: tuple[int, ...]) -> Array:
    """Whether a point is beyond the map's pixels. In the outer half pixel the map is level."""
    return ((points < -0.5) | (points > np.array(grid[::-1], points.dtype) - 0.5)).any()


@compile_solver
def _interpolate(problem: Problem) -> VariationalResult:
    energy = problem.energy
    assert isinstance(energy.operator, Samples)
    points = energy.operator.points
    if energy.weights is not None:
        points = jnp.where(energy.weights[:, None] == 0, 0, points)
    problem = problem.replace(energy=energy.replace(operator=Samples(points)))
    return minimise(problem, _is_outside(points, energy.grid))
