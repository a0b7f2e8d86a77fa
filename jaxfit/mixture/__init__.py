"""Mixture models, fitted by expectation-maximisation."""

from jaxfit.mixture.custom import Components, em
from jaxfit.mixture.gaussian import Gaussians, gaussians
from jaxfit.mixture.line import Lines, lines
from jaxfit.mixture.regression import Regressions, regressions
from jaxfit.mixture.solver import MixtureResult

__all__ = [
    "Components",
    "Gaussians",
    "Lines",
    "MixtureResult",
    "Regressions",
    "em",
    "gaussians",
    "lines",
    "regressions",
]
