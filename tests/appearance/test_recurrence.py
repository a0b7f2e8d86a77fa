import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.appearance.recurrence import last_state


def step(rate, index, state):
    return jnp.sin(rate * state[::-1]) + 0.1 * index


def states(rate, start):
    found = [start]
    for index in range(5):
        found.append(step(rate, index, found[-1]))
    return jnp.stack(found)


def test_two_derivatives_match_those_of_the_steps_written_out():
    def recorded(x, count):
        return last_state(step, x[0], x[1:], states(x[0], x[1:]), count).sum()

    def written_out(x, count):
        return states(x[0], x[1:])[count].sum()

    def derivatives(fun):
        def one(count):
            x = np.float32([1.3, 0.2, -0.7])
            return [order(fun)(x, count) for order in (jax.grad, jax.jacfwd, jax.hessian)]

        return jax.jit(jax.vmap(one))(np.int32([0, 2, 5]))

    for found, expected in zip(derivatives(recorded), derivatives(written_out), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
