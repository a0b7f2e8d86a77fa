"""Models that are linear in their parameters: least squares, other norms, and penalties."""

from jaxfit.linear.approximate import ApproximateResult, approximate
from jaxfit.linear.lasso import LassoResult, PathResult, elastic_net, lasso, lasso_path
from jaxfit.linear.lstsq import InterceptResult, LstsqResult, lstsq
from jaxfit.linear.polynomial import Polynomial, PolynomialResult, polynomial
from jaxfit.linear.ridge import RidgeResult, ridge
from jaxfit.linear.robust import RobustResult, robust
from jaxfit.linear.total import total_lstsq

__all__ = [
    "ApproximateResult",
    "InterceptResult",
    "LassoResult",
    "LstsqResult",
    "PathResult",
    "Polynomial",
    "PolynomialResult",
    "RidgeResult",
    "RobustResult",
    "approximate",
    "elastic_net",
    "lasso",
    "lasso_path",
    "lstsq",
    "polynomial",
    "ridge",
    "robust",
    "total_lstsq",
]
