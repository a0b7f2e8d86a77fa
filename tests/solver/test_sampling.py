import itertools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

from jaxfit._solver.sampling import derive_seed, draw_minimal_samples


def test_samples_are_distinct_and_equally_likely():
    seed = derive_seed(jax.random.key(3))
    samples = np.sort(
        jax.jit(draw_minimal_samples, static_argnums=2)(seed, jnp.arange(35_000), 3, jnp.int32(7)),
        0,
    )
    sets, counts = np.unique(samples.T, axis=0, return_counts=True)
    assert sets.tolist() == list(map(list, itertools.combinations(range(7), 3)))
    assert scipy.stats.chisquare(counts).pvalue > 1e-3
