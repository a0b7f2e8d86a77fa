"""`select`: the best of some values of one option."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, register_serialization
from jaxfit._core.validation import ArrayLike
from jaxfit.selection.criteria import aic, bic, gcv, leave_one_out
from jaxfit.selection.fitting import Fit, Predict, Score, check_callable
from jaxfit.selection.validation import cross_validate

_CRITERIA: dict[str, Callable[..., Score]] = {
    "cv": cross_validate,
    "loo": leave_one_out,
    "gcv": gcv,
    "aic": aic,
    "bic": bic,
}


@register_serialization
class Selection(PyTreeNode):
    """The outcome of `select`.

    Attributes:
        value: The best candidate; None if the candidates are not numbers.
        index: Its place among the candidates.
        scores: A `Score` with an entry for each candidate.
        ok: Whether any candidate was `ok`. Those that are not are passed over.
    """

    value: Array | None
    index: Array
    scores: Score
    ok: Array


def select(
    fit: Fit,
    x: Any,
    y: ArrayLike | None = None,
    *,
    criterion: str | Callable[..., Score] = "cv",
    folds: int | ArrayLike | None = None,
    weights: ArrayLike | None = None,
    predict: Predict | None = None,
    **candidates: Any,
) -> Selection:
    """Score `fit(x, y, option=candidate)` for each candidate of one option, and pick the lowest.

    >>> import jaxfit as jf
    >>> A, b = [[1], [1], [1], [1]], [2, 0, 3, -1]
    >>> best = jf.selection.select(jf.linear.ridge, A, b, criterion="loo", strength=[0, 20, 99])
    >>> print(best.value)
    20

    Args:
        y: Left out for a fit to `x` alone, such as a mixture, with "aic" or "bic".
        criterion: "cv", "loo", "gcv", "aic", "bic", or a function called like them.
        candidates: One keyword, such as `degree=range(8)` or `strength=np.geomspace(1e-3, 10)`.
            Fix other options with `functools.partial`. The rest is as in `cross_validate`.
    """
    check_callable("fit", fit)
    if len(candidates) != 1:
        raise TypeError(
            f"give candidates for one option, such as `degree=range(8)`, not {[*candidates]}"
        )
    [(name, values)] = candidates.items()
    if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
        raise ValueError(f"`{name}` must be a sequence of candidates, not {values!r}")
    score = (
        criterion
        if callable(criterion)
        else _CRITERIA[validation.as_choice("criterion", criterion, _CRITERIA)]
    )
    options: dict[str, Any] = {"weights": weights, "predict": predict}
    if folds is not None:
        if score is not cross_validate and not callable(criterion):
            raise ValueError('`folds` goes with `criterion="cv"`')
        options["folds"] = folds
    # An option may set shapes, as a degree does. One that does not compiles only once anyway.
    scores = [score(functools.partial(fit, **{name: value}), x, y, **options) for value in values]
    numeric = hasattr(values, "dtype") and values.dtype.kind in "biuf"
    numeric = numeric or validation.is_number_sequence(list(values), (list, tuple))
    return _best(scores, validation.as_array(name, values) if numeric else None)


@jax.jit
def _best(each: list[Score], values: Array | None) -> Selection:
    scores = jax.tree.map(lambda *parts: jnp.stack(parts), *each)
    usable = jnp.where(jnp.any(scores.ok), scores.ok, ~jnp.isnan(scores.value))
    index = jax.lax.argmin(jnp.where(usable, scores.value, np.inf), 0, np.int32)
    return Selection(None if values is None else values[index], index, scores, jnp.any(scores.ok))
