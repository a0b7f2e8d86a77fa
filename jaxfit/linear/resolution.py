"""Whether rounding hides a better elastic net than the one that the duality gap has passed.

The gap forgives the gradient its rounding error. That is harmless for a column whose penalty is far
above that error. The others must be independent, or a long move along them could go unseen.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, vmap

from jaxfit._backend.control_flow import run_conditional
from jaxfit._linalg.cholesky import factor_small_cholesky
from jaxfit._linalg.small_matrix import get_diagonal
from jaxfit.linear.proximal import Net, rounding

_MARGIN = 64
_LARGEST_GRAM, _LARGEST_SWEEP = 4096, 64
# The share of the cost that may hide in rounding, and a curvature at which that is not asked.
_HIDDEN, _FIRM = 1e-3, 1e-3


def is_resolved(net: Net, x: Array, costs: Array) -> Array:
    """For each row of `net.l1`, with its solution in `x` and its cost."""
    size, count = net.matrix.shape
    errors = vmap(rounding)(x)
    faint = (net.l1 < _MARGIN * errors[:, None]) & (net.l2 < _FIRM)
    clear = ~jnp.any(faint, 1)
    if size > min(count, _LARGEST_GRAM):
        return jnp.sum(faint, 1, dtype=np.int32) <= count

    def by_curvature() -> Array:
        gram = net.columns().gram() + jnp.diag(net.l2)
        used = jnp.any((faint | (x != 0)) & ~clear[:, None], 0) & (get_diagonal(gram) > 0)
        gram = jnp.where(used[:, None] & used, gram, jnp.eye(size, dtype=gram.dtype))
        factor = (
            factor_small_cholesky(gram) if size <= _LARGEST_SWEEP else lax.linalg.cholesky(gram)
        )
        least = jnp.min(get_diagonal(factor)) ** 2
        visible = (least > 32 * np.finfo(x.dtype).eps) & (errors**2 <= _HIDDEN * least * costs)
        return clear | visible | (least > _FIRM)

    return run_conditional(~jnp.all(clear), by_curvature, clear)
