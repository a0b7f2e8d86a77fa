"""What the plots share: matplotlib, an Axes, checked arrays, colours and a background image."""

import importlib
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfit._core import validation
from jaxfit._core.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = Any

UNLABELLED = (0.72, 0.72, 0.72, 1.0)
MARK = "tab:red"


def matplotlib(module: str) -> Any:
    """A module of matplotlib, which only plots need."""
    try:
        return importlib.import_module(f"matplotlib.{module}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "`jf.plot` needs matplotlib: install it, or jaxfit's `plot` extra"
        ) from error


def axes(ax: Axes | None) -> Axes:
    """`ax`, or that of a new figure."""
    if ax is None:
        return matplotlib("pyplot").subplots(layout="constrained")[1]
    if not isinstance(ax, matplotlib("axes").Axes):
        raise TypeError(f"`ax` must be one matplotlib Axes, not {type(ax).__name__}")
    return ax


def single(name: str, result: Any, *fields: str) -> Any:
    """The result of one problem, which has these fields."""
    if not isinstance(result, Result):
        raise TypeError(f"`{name}` must be a `jf.Result`, not {type(result).__name__}")
    if missing := [field for field in fields if not hasattr(result, field)]:
        raise TypeError(f"`{name}` must have `{missing[0]}`, which a {type(result).__name__} lacks")
    if np.ndim(result.status):
        raise ValueError(f"`{name}` is a batch; pick one member with `{name}[i]`")
    return result


def value_of(name: str, given: Any) -> Any:
    """A result's value, or what was given in its place."""
    return single(name, given).value if isinstance(given, Result) else given


def host(name: str, value: Any, *shapes: tuple[int | str, ...]) -> np.ndarray:
    """Floats on the host, of one of `shapes`, in which a name stands for any length."""
    array = validation.as_array(name, value)
    if not validation.is_concrete(array):
        raise TypeError(f"`{name}` is traced: plot outside `jit`, `vmap` and `grad`")
    array = np.asarray(array, float)
    for shape in shapes:
        if len(shape) == array.ndim and all(
            isinstance(wanted, str) or wanted == size
            for wanted, size in zip(shape, array.shape, strict=True)
        ):
            return array
    wanted = " or ".join(str(shape).replace("'", "") for shape in shapes)
    raise ValueError(f"`{name}` must have shape {wanted}, not {array.shape}")


def host_points(name: str, value: Any) -> np.ndarray:
    """`(n, 2)`, also from OpenCV's `(n, 1, 2)`."""
    return host(name, value, ("n", 2), ("n", 1, 2)).reshape(-1, 2)


def positive(name: str, value: Any) -> float:
    number = float(host(name, value, ()))
    if not 0 < number < np.inf:
        raise ValueError(f"`{name}` must be positive and finite, not {value}")
    return number


def colours(labels: Any) -> np.ndarray:
    """RGBA for each label, the same in every plot. Negative labels are grey."""
    labels = np.asarray(labels, int)
    tab = matplotlib("pyplot").colormaps["tab20"].colors
    # The strong colours first, and without the greys, which mean no label.
    order = [index for start in (0, 1) for index in range(start, 20, 2) if index // 2 != 7]
    palette = np.array([*((*tab[index], 1) for index in order), UNLABELLED])
    return palette[np.where(labels < 0, -1, labels % len(order))]


def backdrop(ax: Axes, image: Any) -> None:
    """Show an image in any units, with pixel centres at integers."""
    pixels = host("image", image, ("H", "W"), ("H", "W", 1), ("H", "W", 3), ("H", "W", 4))
    if pixels.shape[2:] in ((), (1,)):
        ax.imshow(pixels, cmap="gray")
    else:
        pixels = np.nan_to_num(pixels[..., :3], posinf=0, neginf=0)
        top = pixels.max()
        white = 1 if top < 2 else 255 if top < 510 else top  # a solver may overshoot its range
        ax.imshow(np.clip(pixels / white, 0, 1))
    ax.set(xticks=[], yticks=[])
    ax.autoscale(False)
