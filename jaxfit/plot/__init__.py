"""Pictures of results. They need matplotlib, which is imported by the first call.

Each function draws on `ax`, or on a new figure, and returns the Axes. They run on the host, so not
under `jit`.
"""

from jaxfit.plot.curves import fit, residuals
from jaxfit.plot.diagnostics import convergence, losses, path
from jaxfit.plot.images import flow, labels, landmarks
from jaxfit.plot.points import ellipses, inliers
from jaxfit.plot.votes import accumulator, detections

__all__ = [
    "accumulator",
    "convergence",
    "detections",
    "ellipses",
    "fit",
    "flow",
    "inliers",
    "labels",
    "landmarks",
    "losses",
    "path",
    "residuals",
]
