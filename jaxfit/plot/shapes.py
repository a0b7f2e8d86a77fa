"""Outlines that several plots draw. Those with NaN, as past a `count`, are left out."""

from typing import Any

import numpy as np

from jaxfit.plot.canvas import Axes, matplotlib


def line(ax: Axes, normal: np.ndarray, offset: float, color: Any) -> None:
    """normal · p = offset, across the Axes, whose limits stay."""
    if np.isfinite([*normal, offset]).all():
        # Anchored in view: far from the origin a step of one along the line would be lost.
        middle = np.array([np.mean(ax.get_xlim()), np.mean(ax.get_ylim())])
        foot = middle + (offset - normal @ middle) * normal
        along = np.ptp(ax.get_xlim()) * np.array([-normal[1], normal[0]])
        ax.add_artist(matplotlib("lines").AxLine(foot, foot + along, None, color=color, lw=1.3))


def ellipse(ax: Axes, center: Any, semi_axes: Any, angle: float, color: Any) -> None:
    if np.isfinite([*center, *semi_axes, angle]).all():
        width, height = 2 * np.asarray(semi_axes)
        ax.add_patch(
            matplotlib("patches").Ellipse(
                center, width, height, angle=np.degrees(angle), fill=False, color=color, lw=1.5
            )
        )


def rectangle(ax: Axes, center: Any, sides: Any, angle: float, color: Any) -> None:
    if np.isfinite([*center, *sides, angle]).all():
        corner = np.asarray(center) - np.asarray(sides) / 2
        turned = {"angle": np.degrees(angle), "rotation_point": "center"}
        ax.add_patch(
            matplotlib("patches").Rectangle(
                corner, *sides, **turned, fill=False, color=color, lw=1.5
            )
        )
