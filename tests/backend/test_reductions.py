import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfit._backend.reductions import compute_sum


@pytest.mark.parametrize("length", [1, 7, 5001, 4_000_000])
def test_compute_sum_is_accurate_in_float32(length):
    np.testing.assert_allclose(jax.jit(compute_sum)(jnp.full(length, 0.1)), 0.1 * length, rtol=1e-4)
