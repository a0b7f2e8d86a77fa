"""`ransac_hypotheses`: the samples of a consensus search, laid open for learning."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.matmul import multiply_matrix_vector
from jaxfit._core import validation
from jaxfit._core.pytree import PyTree, PyTreeNode, static_field
from jaxfit._core.result import Result, Status
from jaxfit._core.validation import ArrayLike
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.implicit_diff import call_with_gradient_mask
from jaxfit._solver.result_builder import has_gradient, mask_failed_outputs, select_status
from jaxfit.consensus.scoring import SCORES, Judge
from jaxfit.geometry import rows
from jaxfit.geometry.custom import charted
from jaxfit.geometry.model import Model

# The limit on solutions times rows. Solving a sample takes as much room as so many rows.
_MOST_WORK, _ROWS_A_SOLVE = 1 << 28, 64


class HypothesesResult(Result):
    """The result of `ransac_hypotheses`, with a row a sample in every field but the scalars.

    `value` holds the best-scored solution of each sample, or NaN if it has none. `cost` is minus
    the highest score, and `steps` the number of samples.

    Attributes:
        samples: Shape `(count, sample_size)`: the rows of each sample, in the order drawn.
        scores: Σᵢ weightsᵢ · gainᵢ, where a row's gain falls from 1 on the model to 0 far from it.
        log_probabilities: Of drawing each sample.
    """

    samples: Array
    scores: Array
    log_probabilities: Array


def ransac_hypotheses(
    key: Array,
    model: Model,
    data: PyTree,
    *,
    threshold: ArrayLike,
    weights: ArrayLike | None = None,
    count: int = 64,
    score: str = "magsac",
) -> HypothesesResult:
    """Draw minimal samples in proportion to `weights`, then solve and score each.

    `scores` and `log_probabilities` are differentiable in the weights, those of outliers too, and
    in nothing else. With a loss Lⱼ for each value, the mean of (Lⱼ - baseline) · log_probabilitiesⱼ
    has the gradient of the expected loss.

    >>> import jax, jaxfit as jf
    >>> points = [[0, 1], [1, 1], [2, 7], [3, 1]]
    >>> line, key, live = jf.geometry.Line(), jax.random.key(0), [1, 1, 0, 1]
    >>> drawn = jf.ransac_hypotheses(key, line, points, threshold=0.1, weights=live, count=2)
    >>> print(drawn.scores, (1 / jax.numpy.exp(drawn.log_probabilities)).round())
    [3. 3.] [6. 6.]

    Args:
        key: A PRNG key.
        model: One of `jf.geometry`'s models, or your own `jf.geometry.Model`.
        data: An array with a row a point or, for matches, a tuple of such arrays.
        threshold: The largest distance of an inlier, in the data's units.
        weights: Shape `(n,)`. Rows are drawn in turn, without replacement, in proportion to them.
        count: The number of samples, a Python integer.
        score: The gain, as in `ransac`.

    Returns:
        A `HypothesesResult`. It is `ok` if some sample has a solution.
    """
    key = validation.as_key(key)
    data, weights, dtype = rows.as_rows(model, data, weights)
    if not validation.is_concrete(count):
        raise ValueError("`count` must be a Python integer")
    count = validation.as_size("count", count)
    judge = Judge(
        charted(model, data, dtype),
        validation.as_option("threshold", threshold, dtype, ends="()"),
        validation.as_choice("score", score, SCORES),
    )
    work = count * judge.model.roots * max(rows.length(data), _ROWS_A_SOLVE)
    advice = "To fit them, lower `count`, and split the samples over several keys."
    validation.check_limit("the scores of all samples", work, _MOST_WORK, advice)
    return _hypotheses(key, judge, data, weights, _Options(count))


class _Options(PyTreeNode):
    count: int = static_field()


@compile_solver
def _hypotheses(
    key: Array, judge: Judge, data: PyTree, weights: Any, options: _Options
) -> HypothesesResult:
    judge, data = lax.stop_gradient((judge, data))
    model, count = judge.model, options.count
    cloud = rows.Cloud.of(model, *rows.at_least_one(data, weights))
    weights = lax.stop_gradient(cloud.weights)

    # The largest logarithms, after Gumbel noise, are a draw without replacement.
    # On a CPU, `top_k` of anything but float32 is a full sort.
    noise = jax.random.gumbel(key, (count, len(weights)), np.float32)
    ranking = jnp.log(weights).astype(np.float32) + noise
    ranking = jnp.pad(ranking, [(0, 0), (0, model.sample_size)], constant_values=-np.inf)
    samples = jnp.minimum(lax.top_k(ranking, model.sample_size)[1], len(weights) - 1)
    values, usable = rows.hypotheses(
        model, cloud.columns, rows.Order.of(len(weights), None), samples.T
    )
    gains = jax.vmap(lambda value: judge.gain(judge.squares(value, cloud.columns)), -1)(values)
    ranks = jnp.where(usable, multiply_matrix_vector(gains, weights), -1).reshape(
        model.roots, count
    )
    best = lax.argmax(ranks, 0, np.int32) * count + lax.iota(np.int32, count)
    solved = usable[best]

    status = select_status(
        (jnp.any(weights < 0) | ~(judge.threshold > 0), Status.INVALID),
        (~cloud.finite, Status.NONFINITE),
        ((jnp.count_nonzero(weights) < model.sample_size) | ~jnp.any(solved), Status.DEGENERATE),
        default=Status.CONVERGED,
    )
    found = has_gradient(status)
    gains = jnp.where(solved[:, None], gains[best], 0)
    scores, log_probabilities = call_with_gradient_mask(
        found, _weighed, (cloud.weights, gains, samples)
    )
    chosen = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0)[best], values)
    value = jax.vmap(
        lambda one, kept: mask_failed_outputs(kept, model.publish(one, cloud.centres))
    )(chosen, solved & found)
    cost, *details = mask_failed_outputs(
        found, (-jnp.max(scores), samples, scores, log_probabilities)
    )
    return HypothesesResult(lax.stop_gradient(value), cost, jnp.int32(count), status, *details)


def _weighed(given: tuple[Array, Array, Array]) -> tuple[Array, Array]:
    """Each sample's score and log-probability."""
    weights, gains, samples = given
    drawn = jnp.any(samples[..., None] == lax.iota(np.int32, len(weights)), 1)
    # What is left at each draw is summed, since a difference would cancel if one weight dominates.
    picked = weights[samples]
    left = jnp.sum(jnp.where(drawn, 0, weights), 1, keepdims=True) + lax.cumsum(
        picked, 1, reverse=True
    )
    return multiply_matrix_vector(gains, weights), jnp.sum(jnp.log(picked) - jnp.log(left), 1)
