"""`least_squares`: minimise a function's residuals."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit._core import validation
from jaxfit._core.pytree import PyTree, PyTreeNode, static_field
from jaxfit._core.validation import ArrayLike
from jaxfit._solver.compilation import compile_solver
from jaxfit._tracing.traced_function import TracedFunction
from jaxfit._tracing.user_program import allow_masked_rows
from jaxfit.losses import Loss, as_loss
from jaxfit.nonlinear.arguments import trace_with_args
from jaxfit.nonlinear.objective import Objective, by_rows, row_shapes
from jaxfit.nonlinear.parameters import Chart
from jaxfit.nonlinear.solver import LeastSquaresResult, Options, as_options, solve


def least_squares(
    residual: Callable[..., PyTree],
    x0: PyTree,
    *,
    args: tuple[Any, ...] = (),
    loss: Loss | None = None,
    weights: ArrayLike | None = None,
    bounds: tuple[PyTree, PyTree] | None = None,
    fixed: PyTree = None,
    method: str = "lm",
    max_steps: int | None = None,
    tol: float | None = None,
    scan: bool = False,
) -> LeastSquaresResult:
    """Minimise Σᵢ weightsᵢ · loss(‖rᵢ‖) over x, where r = `residual(x, *args)`; by default ½Σr².

    >>> import jax.numpy as jnp, jaxfit as jf
    >>> def rosenbrock(p):
    ...     return jnp.stack([10 * (p["y"] - p["x"] ** 2), 1 - p["x"]])
    >>> fit = jf.least_squares(rosenbrock, {"x": -1.2, "y": 1.0})
    >>> print(fit.ok, f"{fit.value['x']:.4f} {fit.value['y']:.4f}")
    True 1.0000 1.0000

    Args:
        residual: Returns shape `(n,)`, or `(n, d)` for n rows of d entries. The entries of a
            tuple or dict of arrays are one row each.
        x0: The start: any pytree of arrays, numbers and `jf.Rotation`s.
        args: Further arguments of `residual`.
        loss: One of `jf.losses`, applied to each row's length.
        weights: Shape `(n,)`; zero removes a row. With the residual's own shape, each entry is a
            row.
        bounds: `(low, high)`, each a scalar or like `x0`. None, or a key left out, is unbounded.
        fixed: Booleans like `x0`, or keys of a dict `x0`: parameters that keep their start.
        method: "lm" (Levenberg-Marquardt) or "gauss_newton".
        max_steps: The limit on iterations, 1000 by default.
        tol: Stop when a whole Gauss-Newton step would change r by less than `tol` · ‖r‖, or by
            no more than rounding. About √eps by default.
        scan: Run exactly `max_steps` steps, fill `history`, and differentiate through the steps.

    Returns:
        A `LeastSquaresResult` whose `value` is like `x0`.
    """
    function, start, arrays, dtype = trace_with_args("residual", residual, x0, args)
    outputs = jax.tree.leaves(function.output)
    size = sum(output.size for output in outputs)
    if size == 0:
        raise ValueError("`residual` must return at least one number")
    shape = outputs[0].shape if len(outputs) == 1 and outputs[0].shape else (size,)
    weights = validation.as_weights(weights, dtype, row_shapes(shape))
    if weights is not None:
        function = allow_masked_rows(function)
    options = as_options(
        start,
        size,
        dtype,
        bounds=bounds,
        fixed=fixed,
        method=method,
        max_steps=max_steps,
        tol=tol,
        scan=scan,
    )
    predict = _Residuals(function, arrays, by_rows(shape, weights))
    return _solve(predict, start, as_loss(loss, dtype), weights, options.replace(gauge=True))


class _Residuals(PyTreeNode):
    function: TracedFunction
    arrays: list[Array]
    shape: tuple[int, int] = static_field()

    def __call__(self, x: PyTree) -> Array:
        dtype = jax.tree.leaves(x)[0].dtype
        parts = [
            part.ravel().astype(dtype) for part in jax.tree.leaves(self.function(x, self.arrays))
        ]
        return jnp.concatenate(parts).reshape(self.shape[::-1]).T


@compile_solver(allow_gpu_kernel=True)
def _solve(
    predict: _Residuals, start: PyTree, loss: Loss, weights: Array | None, options: Options
) -> LeastSquaresResult:
    weights = None if weights is None else weights.ravel()
    return solve(Objective(predict, Chart(start), loss, weights=weights), options)
