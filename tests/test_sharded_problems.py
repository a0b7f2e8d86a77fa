"""One problem whose rows are divided among devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxfit as jf
from tests.batching.decays import collectives


def spiral():
    def residual(p, t, points):
        return p[0] * jnp.exp(-p[1] * t)[:, None] * jnp.stack([jnp.cos(t), jnp.sin(t)], 1) - points

    def fit(t, points):
        return jf.least_squares(residual, [1.0, 2.0], args=(t, points), loss=jf.losses.Huber(0.2))

    t = np.linspace(0, 3, 300_000, dtype=np.float32)
    return fit, (
        t,
        np.float32(residual([2, 1], t, np.random.default_rng(0).normal(0, 0.1, (len(t), 2)))),
    )


def image():
    steps = np.kron(np.eye(4), np.ones((45, 31)))
    noisy = np.float32(np.random.default_rng(0).normal(steps, 0.1))
    return lambda image: jf.variational.denoise(image, strength=0.1), (noisy,)


@pytest.mark.parametrize("problem", [spiral, image])
def test_gives_the_one_device_answer_without_gathering_the_rows(problem):
    solve, data = problem()
    expected = solve(*data).check()
    for kind in (AxisType.Auto, AxisType.Explicit):
        sharding = jax.NamedSharding(jax.make_mesh((4,), ("rows",), (kind,)), jax.P("rows"))
        sharded = jax.device_put(data, sharding)
        compiled = jax.jit(solve).lower(*sharded).compile()
        assert "all-gather" not in collectives(compiled)
        result = compiled(*sharded).check()
        np.testing.assert_allclose(result.value, expected.value, atol=1e-4)
        np.testing.assert_allclose(result.cost, expected.cost, rtol=1e-4)
        assert result.value.is_fully_replicated == (problem is spiral)
