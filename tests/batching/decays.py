"""A small fit, and the means to tell that devices did not talk."""

import re

import jax.numpy as jnp
import numpy as np

import jaxfit as jf

TIMES = np.linspace(0, 3, 16, dtype=np.float32)


def fit(t, y, weights=None):
    return jf.curve_fit(lambda t, rate: jnp.exp(-rate * t), t, y, [1.0], weights=weights)


def decays(count):
    """Rates, and their curves."""
    rates = np.linspace(0.5, 2, count, dtype=np.float32)[:, None]
    return rates, np.exp(-rates * TIMES)


def collectives(compiled):
    pattern = r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-\w+)[-a-z]*\("
    return re.findall(pattern, compiled.as_text())
