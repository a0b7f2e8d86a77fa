"""The loss that a consensus is refined under, chosen to suit the inliers' noise.

It is one of a few fixed options, so that the answer's gradient need not pass through the choice.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop, select_tree
from jaxfit.consensus.scoring import REACH, WHOLE, Tapered, tally
from jaxfit.geometry.model import ChartedModel

# The loss reaches this many mean inlier distances.
_MEAN_DISTANCES = 5.5
_SHARPNESSES = 5
# A sharp loss has to prove itself by this many standard errors.
_DOUBT = 3
# A focused score's threshold is this share of the width of the loss's peak.
_FOCUS = 0.5


def suited_loss(model: ChartedModel, squares: Array, shares: Array, count: Array) -> Tapered:
    """In thresholds, for `count` live rows at these squared distances from a fitted value.

    Its sharpness is the power of four that gives the estimate the least variance. Gaussian noise
    gets a blunt loss, and a mixture of precise and rough rows a sharp one.
    """
    dtype = squares.dtype
    one_row = WHOLE / count.astype(dtype)
    # So many rows are fitted exactly whatever the noise. One made-up row stands in for them.
    spent = one_row * (model.dimensions / model.entries)
    near = jnp.where(squares <= 4, shares, 0)
    halves, weight = tally([near * jnp.sqrt(jnp.where(squares <= 4, squares, 0)) / 2, near])
    reach = (2 * _MEAN_DISTANCES * halves.astype(dtype) + REACH * one_row) / (
        jnp.maximum(weight.astype(dtype) - spent, 0) + one_row
    )
    reach = 2 ** (jnp.round(jnp.log(jnp.clip(reach, 0.25, 8)) / math.log(2**0.5)) / 2)
    u = squares / (reach * reach)
    inside, u = jnp.where(u < 1, shares, 0), jnp.where(u < 1, u, 1)

    def weigh(_: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        sharpness, *best = carry
        damping = 1 / (1 + sharpness * u)
        slope = (1 - u) * damping
        stiff = slope - (2 / model.entries) * u * (1 + sharpness) * damping * damping
        terms = [inside * sharpness * u * slope * slope, inside * stiff, inside * stiff * stiff]
        scatter, stiffness, spread = (total.astype(dtype) for total in tally(terms))
        # Those rows, and luck, both make a sharp loss look stiffer than it is.
        stiffness -= spent + _DOUBT * jnp.sqrt(one_row * spread)
        precision = jnp.maximum(stiffness, 0) * jnp.sqrt(sharpness / jnp.maximum(scatter, 1))
        return 4 * sharpness, *select_tree(precision > best[0], [precision, sharpness], best)

    one = jnp.ones((), dtype)
    start: tuple[Array, ...] = one, 0 * one, one
    return Tapered(reach, run_fori_loop(_SHARPNESSES, weigh, start)[2])


def focus_for(loss: Tapered) -> Array:
    """The share of the threshold to score at, for rows that `loss` is suited to.

    It narrows only if they are a mixture of precise and rough ones. A wrong value can gather more
    rough rows than the right one, as on repeated structure, but not more precise ones.
    """
    focus = jnp.minimum(_FOCUS * loss.scale * lax.rsqrt(loss.sharpness), 1)
    return jnp.where(loss.sharpness > 1, focus, 1)
