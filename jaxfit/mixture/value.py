"""The value of a built-in mixture: a density that can be evaluated at new rows."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._core import validation
from jaxfit._core.pytree import PyTree, PyTreeNode, static_field
from jaxfit._solver.compilation import compile_solver
from jaxfit.mixture.blocks import Blocks
from jaxfit.mixture.model import Posterior, Scorer, log_priors
from jaxfit.mixture.table import by_column, count_shards


class Mixture(PyTreeNode):
    """Base class.

    Attributes:
        weights: `(K,)`. With `outlier_weight` they sum to one.
        outlier_weight, outlier_log_density: The uniform component, or None if there is none.
    """

    weights: Array
    outlier_weight: Array | None = dataclasses.field(default=None, kw_only=True)
    outlier_log_density: Array | None = dataclasses.field(default=None, kw_only=True)

    def log_prob(self, *data: Any) -> Array:
        """The log density at each row. Rows are given as they were to the fit."""
        return ask(self, _log_prob, *data)

    def predict(self, *data: Any) -> Array:
        """Each row's likeliest component; -1 for an outlier, or a row that is not finite."""
        return ask(self, _label, *data)

    def responsibilities(self, *data: Any) -> Array:
        """Each component's probability for each row, `(n, K)`. The rest is the outliers'."""
        return ask(self, _responsibilities, *data)

    def _cast(self, name: str, dtype: np.dtype) -> Self:
        """With arrays of `dtype`, whatever it was built from."""
        arrays = {
            field.name: validation.as_floats(f"{name}.{field.name}", given, dtype)
            for field in dataclasses.fields(self)
            if not field.metadata.get("static") and (given := getattr(self, field.name)) is not None
        }
        if arrays["weights"].ndim != 1:
            raise ValueError(
                f"`{name}.weights` must have shape (K,), not {arrays['weights'].shape}; for a "
                "batch of fits, use `jax.vmap`"
            )
        for field, shape in self._shapes(arrays).items():
            if arrays[field].shape != shape:
                raise ValueError(
                    f"`{name}.{field}` must have shape {shape}, not {arrays[field].shape}"
                )
        return self.replace(**arrays)

    def _shapes(self, arrays: dict[str, Any]) -> dict[str, tuple[int, ...]]:
        """The shapes that the fields must have."""
        raise NotImplementedError

    def _as_rows(self, *data: Any) -> tuple[Any, ...]:
        """The checked data, as arrays `(..., columns)` to be joined."""
        raise NotImplementedError

    def _scorer(self) -> Scorer:
        raise NotImplementedError


def as_queries(name: str, points: Any, width: int, dtype: np.dtype) -> Any:
    """`(..., width)`. With one column, the last axis may be left out."""
    array = validation.as_floats(name, points, dtype)
    if width == 1 and (array.ndim < 2 or array.shape[-1] != 1):
        array = array[..., None]
    if array.shape[-1:] != (width,):
        raise ValueError(f"`{name}` must have shape (..., {width}), not {array.shape}")
    return array


def as_init(init: Any, kind: type[Mixture], count: int, dtype: np.dtype) -> Any:
    """The option `init`: None, or the value of such a fit with `count` components."""
    if init is None:
        return None
    if not isinstance(init, kind):
        raise TypeError(f"`init` must be a `jf.mixture.{kind.__name__}`, not {type(init).__name__}")
    init = init._cast("init", dtype)
    if len(init.weights) != count:
        raise ValueError(f"`init` has {len(init.weights)} components, but `components` is {count}")
    return init


class _Question(PyTreeNode):
    read: Callable[[Posterior, int], PyTree] = static_field()


def _log_prob(posterior: Posterior, _: int) -> Array:
    # So far out that every square overflows, the sum of the odds is NaN.
    return jnp.where(posterior.top == -np.inf, -np.inf, posterior.log_density)


def _label(posterior: Posterior, count: int) -> Array:
    return jnp.where(posterior.top == -np.inf, -1, posterior.labels(count))


def _responsibilities(posterior: Posterior, count: int) -> Array:
    return posterior.odds[:count] / posterior.total


def ask(mixture: Mixture, read: Callable[[Posterior, int], PyTree], *data: Any) -> Any:
    """`read(posterior, components)` at each row. `read` is part of the compiled program."""
    mixture = mixture._cast("mixture", validation.infer_float_dtype(mixture))
    return _answer(mixture, mixture._as_rows(*data), _Question(read))


@compile_solver
def _answer(mixture: Mixture, data: tuple[Array, ...], question: _Question) -> PyTree:
    rows, count = jnp.concatenate(data, -1), len(mixture.weights)
    weights, background = mixture.weights, mixture.outlier_log_density
    if mixture.outlier_weight is not None:
        weights = jnp.append(weights, mixture.outlier_weight)
    score, priors = mixture._scorer(), log_priors(weights, background)

    flat = rows.reshape(-1, rows.shape[-1])
    # No rows are answered as one, which is then dropped.
    padded = flat if len(flat) else jnp.zeros((1, flat.shape[1]), flat.dtype)
    columns = by_column(padded, count_shards(padded))
    blocks = Blocks.of(columns, jnp.zeros_like(columns[:, 0]), count)
    answers = blocks.each_row(
        lambda block, _: question.read(Posterior.of(score(block)[0], priors), count)
    )
    return jax.tree.map(lambda x: x[: len(flat)].reshape(*rows.shape[:-1], *x.shape[1:]), answers)
