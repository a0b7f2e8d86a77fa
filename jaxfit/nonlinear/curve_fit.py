"""`curve_fit`: fit a model's parameters to observations."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import select_tree
from jaxfit._core import validation
from jaxfit._core.pytree import PyTree, PyTreeNode, static_field
from jaxfit._core.validation import ArrayLike
from jaxfit._solver.compilation import compile_solver
from jaxfit._tracing.trace_cache import trace_user_function
from jaxfit._tracing.traced_function import TracedFunction
from jaxfit._tracing.user_program import allow_masked_rows
from jaxfit.losses import Loss, as_loss
from jaxfit.nonlinear.objective import Objective, by_rows, row_shapes
from jaxfit.nonlinear.parameters import Chart, as_parameters
from jaxfit.nonlinear.solver import LeastSquaresResult, Options, as_options, solve

# Enough to try every subset of five integer arrays in `x`.
_MAX_TRACE_ATTEMPTS = 32


def curve_fit(
    model: Callable[..., ArrayLike],
    x: PyTree,
    y: ArrayLike,
    p0: PyTree = None,
    *,
    sigma: ArrayLike | None = None,
    absolute_sigma: bool = False,
    weights: ArrayLike | None = None,
    bounds: tuple[PyTree, PyTree] | None = None,
    fixed: PyTree = None,
    loss: Loss | None = None,
    likelihood: str = "gaussian",
    method: str = "lm",
    max_steps: int | None = None,
    tol: float | None = None,
    scan: bool = False,
) -> LeastSquaresResult:
    """Minimise Σᵢ weightsᵢ · loss(‖(model(x, *p)ᵢ - yᵢ) / sigmaᵢ‖) over p; by default ½χ².

    >>> import jax.numpy as jnp, jaxfit as jf
    >>> def decay(t, height, rate):
    ...     return height * jnp.exp(-rate * t)
    >>> fit = jf.curve_fit(decay, [0, 1, 2, 3], [8.1, 3.9, 2.1, 1.0], p0=[1, 1])
    >>> print(fit.value.round(2), fit.stderr.round(2))
    [8.07 0.7 ] [0.11 0.02]

    Args:
        model: Called as `model(x, *p)`, or as `model(x, **p)` if `p0` is a dict.
        x: An array, or a tuple or dict of arrays, passed to `model` as floats. An integer or
            boolean array keeps its type if `model` requires that, as for an index.
        y: Shape `(n,)`, or `(n, d)` for n rows of d entries.
        p0: The start. By default, ones for each argument of `model` after the first.
        sigma: Standard deviations: a scalar, shape `(n,)` or the shape of `y`. For `y` of shape
            `(n,)`, an `(n, n)` matrix is its covariance.
        absolute_sigma: Trust `sigma`, instead of scaling the covariance by the reduced χ².
        weights: Shape `(n,)`; zero removes a row, even one that holds NaN. With the shape of `y`,
            each entry is a row.
        bounds: `(low, high)`, each a scalar or like `p0`. None, or a key left out, is unbounded.
        fixed: Booleans like `p0`, or keys of a dict `p0`: parameters that keep their start.
        loss: One of `jf.losses`, with its scale in units of `sigma`.
        likelihood: "gaussian", or "poisson" for counts. The squared residual is then the deviance
            2(μ - y + y log(y/μ)), and the covariance is the inverse Fisher information.
        method, max_steps, tol, scan: As in `least_squares`.

    Returns:
        A `LeastSquaresResult` whose `value` is like `p0`.
    """
    poisson = validation.as_choice("likelihood", likelihood, ("gaussian", "poisson")) == "poisson"
    dtype = validation.infer_float_dtype(x, y, p0, sigma)
    y = validation.as_array("y", y)
    if y.ndim == 0 or y.size == 0:
        raise ValueError(f"`y` must have at least one row, not shape {y.shape}")
    weights = validation.as_weights(weights, dtype, row_shapes(y.shape))
    y = validation.as_data("y", y, dtype, weights)
    original_x = validation.map_arrays(lambda a: validation.as_array("x", a), x, (list, tuple))
    x = jax.tree.map(lambda a: validation.as_data("x", a, dtype, weights), original_x)
    start = as_parameters("p0", _ones_for(model) if p0 is None else _by_name(p0), dtype)
    if sigma is not None:
        if poisson:
            raise ValueError("`sigma` does not apply to counts, whose variance is their mean")
        sigma = _as_sigma(sigma, y, weights)
    if poisson and _any_live(y, weights, lambda counts: counts < 0):
        raise ValueError('`y` must not be negative with `likelihood="poisson"`')

    options = as_options(
        start,
        y.size,
        dtype,
        bounds=bounds,
        fixed=fixed,
        method=method,
        max_steps=max_steps,
        tol=tol,
        scan=scan,
    )
    options = options.replace(absolute=bool(absolute_sigma) or poisson)
    function, x = _trace_with_indices(
        lambda x: _trace_model(model, x, start, y.shape), x, original_x, weights
    )
    if weights is not None and any(np.ndim(value) for value in function.captured):
        function = allow_masked_rows(function)  # Only the masked rows of `x` can be filled.
    curve = _Curve(function, x, y.shape, by_rows(y.shape, weights), poisson)
    return _solve(curve, y, sigma, weights, start, as_loss(loss, dtype), options)


def _by_name(p0: Any) -> PyTree:
    return dict(p0) if isinstance(p0, Mapping) else p0


def _ones_for(model: Callable[..., Any]) -> list[float]:
    kinds = [parameter.kind for parameter in inspect.signature(model).parameters.values()]
    count = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds) - 1
    if count < 1 or inspect.Parameter.VAR_POSITIONAL in kinds:
        raise ValueError("`p0` is needed: the signature of `model` does not show its parameters")
    return [1.0] * count


def _unpack(parameters: PyTree) -> PyTree:
    """An array as its rows, the model's arguments. Apart, each is differentiated on its own."""
    if not hasattr(parameters, "shape"):
        return parameters
    return tuple(parameters) if parameters.ndim else (parameters,)


def _trace_with_indices(
    trace: Callable[[PyTree], TracedFunction], float_x: PyTree, original_x: PyTree, weights: Any
) -> tuple[TracedFunction, PyTree]:
    """Return `trace(x)` and `x`: `float_x`, but with the fewest integer arrays that trace.

    JAX raises if a float is used as an index or in a bitwise operation.
    """
    originals, (floats, structure) = jax.tree.leaves(original_x), jax.tree.flatten(float_x)
    candidates = [index for index, leaf in enumerate(originals) if leaf.dtype.kind in "biu"]

    def trace_with_integers(indices: Collection[int]) -> tuple[TracedFunction, PyTree]:
        leaves = [
            validation.as_operand("x", originals[i], leaf.dtype, weights) if i in indices else leaf
            for i, leaf in enumerate(floats)
        ]
        x = jax.tree.unflatten(structure, leaves)
        return trace(x), x

    subsets = (s for n in range(len(candidates)) for s in itertools.combinations(candidates, n))
    for subset in itertools.islice(subsets, _MAX_TRACE_ATTEMPTS):
        with contextlib.suppress(IndexError, TypeError, ValueError):
            return trace_with_integers(subset)
    return trace_with_integers(candidates)


def _trace_model(model: Any, x: PyTree, start: PyTree, shape: tuple[int, ...]) -> TracedFunction:
    def call(x: PyTree, p: PyTree) -> Array:
        if isinstance(p, dict):
            return jnp.asarray(model(x, **p))
        return jnp.asarray(model(x, *p) if isinstance(p, (list, tuple)) else model(x, p))

    if not callable(model):
        raise TypeError(f"`model` must be a function, not {type(model).__name__}")
    if isinstance(start, jax.Array):  # slicing it here would run a kernel a parameter
        start = np.zeros(start.shape, start.dtype)
    function = trace_user_function("model", call, x, _unpack(start))
    output = function.output
    if output.shape not in (shape, ()):
        raise ValueError(f"`model` returns shape {output.shape}, but `y` has shape {shape}")
    if jnp.issubdtype(output.dtype, jnp.complexfloating):
        raise TypeError("`model` must return real numbers; stack the real and imaginary parts")
    return function


def _any_live(array: Any, weights: Any, is_bad: Callable[[np.ndarray], np.ndarray]) -> bool:
    """Whether a live row is known, before tracing, to hold a bad entry."""
    if not (validation.is_concrete(array) and validation.is_concrete(weights)):
        return False
    bad = is_bad(np.asarray(array))
    return bool((bad if weights is None else bad.T & (np.asarray(weights).T != 0)).any())


def _as_sigma(sigma: Any, y: Any, weights: Any) -> Any:
    """Standard deviations in the shape of `y`, or a covariance matrix."""
    sigma = validation.as_floats("sigma", sigma, y.dtype)
    if y.ndim == 1 and sigma.shape == y.shape * 2:
        return sigma
    if sigma.shape not in [(), *row_shapes(y.shape)]:
        raise ValueError(f"`sigma` has shape {sigma.shape}, but `y` has shape {y.shape}")
    padded = sigma.reshape(sigma.shape + (1,) * (y.ndim - sigma.ndim))
    sigma = (np if isinstance(sigma, np.ndarray) else jnp).broadcast_to(padded, y.shape)
    if _any_live(sigma, weights, lambda deviations: deviations <= 0):
        raise ValueError("`sigma` must be positive")
    return sigma


class _Curve(PyTreeNode):
    """The model's prediction, whitened, as `(d, n)`."""

    function: TracedFunction
    x: PyTree
    y_shape: tuple[int, ...] = static_field()
    shape: tuple[int, int] = static_field()
    poisson: bool = static_field()
    whitener: Array | None = None  # 1 / sigma, or the inverse Cholesky factor of a covariance
    live: Array | None = None

    def __call__(self, parameters: PyTree) -> Array:
        dtype = jax.tree.leaves(parameters)[0].dtype
        prediction = self.function(self.x, parameters).astype(dtype)
        return self.whiten(jnp.broadcast_to(prediction, self.y_shape))

    def whiten(self, values: Array) -> Array:
        if self.live is not None and self.whitener is not None:
            values = jnp.where(self.live, values, 0)
        if self.whitener is not None:
            diagonal = self.whitener.shape == self.y_shape
            values = values * self.whitener if diagonal else self.whitener @ values
        return values.reshape(self.shape[::-1]).T


@compile_solver(allow_gpu_kernel=True)
def _solve(
    curve: _Curve,
    y: Array,
    sigma: Array | None,
    weights: Array | None,
    start: PyTree,
    loss: Loss,
    options: Options,
) -> LeastSquaresResult:
    stacked = isinstance(start, Array)
    if stacked:
        limits = jax.tree.map(
            lambda parts: list(_unpack(jnp.broadcast_to(parts[0], start.shape))),
            options.limits,
            is_leaf=lambda node: isinstance(node, list),
        )
        shape, start, options = start.shape, _unpack(start), options.replace(limits=limits)

    if weights is not None:
        live = jnp.expand_dims(weights != 0, range(weights.ndim, y.ndim))
        y = jnp.where(live, y, 0)
        curve = _with_dead_rows_filled(curve, start, weights != 0).replace(live=live)
    invalid = jnp.any(y < 0) if curve.poisson else False
    if sigma is not None:
        whitener, invalid = _whitener(sigma, y.shape, curve.live)
        curve = curve.replace(whitener=whitener)

    flat = None if weights is None else weights.ravel()
    objective = Objective(curve, Chart(start), loss, curve.whiten(y), flat, curve.poisson)
    if objective.is_robust and sigma is not None and sigma.shape == y.shape:
        # An outlier stays finite when a small `sigma` divides it.
        limit = float(np.finfo(y.dtype).max) / 4 * lax.stop_gradient(sigma)
        clipped = jnp.where(jnp.isfinite(y) & (jnp.abs(y) > limit), jnp.sign(y) * limit, y)
        objective = objective.replace(observed=curve.whiten(clipped))
    result = solve(objective, options, invalid)
    if stacked:
        value, stderr = (jnp.stack(part).reshape(shape) for part in (result.value, result.stderr))
        result = result.replace(value=value, stderr=stderr)
    return result


def _whitener(sigma: Array, shape: tuple[int, ...], live: Array | None) -> tuple[Array, Array]:
    """What turns errors of this `sigma` into unit noise, and whether `sigma` is invalid."""
    if sigma.shape == shape:
        sigma = sigma if live is None else jnp.where(live, sigma, 1)
        return 1 / sigma, jnp.any(sigma <= 0)
    eye = jnp.eye(len(sigma), dtype=sigma.dtype)
    sigma = sigma if live is None else jnp.where(live[:, None] & live, sigma, eye)
    finite = jnp.all(jnp.isfinite(sigma))
    sound = jnp.all(jnp.isfinite(jnp.linalg.cholesky(lax.stop_gradient(sigma))))
    factor = jnp.linalg.cholesky(jnp.where(sound, sigma, eye))
    whitener = jax.scipy.linalg.solve_triangular(factor, eye, lower=True)
    return jnp.where(finite, whitener, np.nan), finite & ~sound


def _with_dead_rows_filled(curve: _Curve, start: PyTree, live: Array) -> _Curve:
    """Copy a live row of `x` over the dead ones, so that their NaNs reach no gradient.

    A model that mixes rows, such as a convolution, would notice; it keeps its `x`.
    """

    def fill(leaf: Array) -> Array:
        if leaf.shape[: live.ndim] == live.shape:
            rows = leaf.reshape(live.size, *leaf.shape[live.ndim :])
            return validation.fill_masked_rows(rows, live.ravel()).reshape(leaf.shape)
        if leaf.shape[-live.ndim :] == live.shape:  # SciPy's (k, n) for k predictors
            rows = leaf.reshape(*leaf.shape[: -live.ndim], live.size)
            return validation.fill_masked_rows(rows, live.ravel(), -1).reshape(leaf.shape)
        return leaf

    def probe(x: PyTree) -> tuple[Array, Array]:
        point, held = lax.stop_gradient((start, curve.replace(x=x)))
        return jax.jvp(held, (point,), (jax.tree.map(jnp.ones_like, point),))

    filled = jax.tree.map(fill, curve.x)
    noticed = jnp.zeros((), bool)
    for before, after in zip(probe(curve.x), probe(filled), strict=True):
        differs = jnp.abs(before - after) > 64 * float(np.finfo(after.dtype).eps) * jnp.abs(after)
        noticed |= jnp.any(live.ravel() & (differs | (jnp.isnan(before) & ~jnp.isnan(after))))
    return curve.replace(x=select_tree(noticed, curve.x, filled))
