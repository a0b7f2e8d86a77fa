"""Fit models to noisy data with solvers that compile, batch and differentiate."""

from jaxfit import (
    appearance,
    geometry,
    gpu,
    interpolate,
    linear,
    losses,
    mixture,
    mrf,
    plot,
    segmentation,
    selection,
    variational,
    voting,
)
from jaxfit._core.result import FitError, Result, Status
from jaxfit._linalg.rotations import Rotation
from jaxfit.batching.batch import batch
from jaxfit.batching.ragged import ragged
from jaxfit.batching.stream import stream
from jaxfit.consensus.hypotheses import HypothesesResult, ransac_hypotheses
from jaxfit.consensus.multi import MultiResult, ransac_multi
from jaxfit.consensus.ransac import RansacResult, ransac
from jaxfit.nonlinear.curve_fit import curve_fit
from jaxfit.nonlinear.least_squares import least_squares
from jaxfit.nonlinear.minimize import minimize
from jaxfit.nonlinear.solver import LeastSquaresResult
from jaxfit.nonlinear.sparse.problem import Residuals, sparse_least_squares
from jaxfit.nonlinear.sparse.solver import SparseResult

__all__ = [
    "FitError",
    "HypothesesResult",
    "LeastSquaresResult",
    "MultiResult",
    "RansacResult",
    "Residuals",
    "Result",
    "Rotation",
    "SparseResult",
    "Status",
    "appearance",
    "batch",
    "curve_fit",
    "geometry",
    "gpu",
    "interpolate",
    "least_squares",
    "linear",
    "losses",
    "minimize",
    "mixture",
    "mrf",
    "plot",
    "ragged",
    "ransac",
    "ransac_hypotheses",
    "ransac_multi",
    "segmentation",
    "selection",
    "sparse_least_squares",
    "stream",
    "variational",
    "voting",
]
