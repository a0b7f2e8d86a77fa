"""The preconditioner for chains, against the dense reduced matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit as jf
from jaxfit.nonlinear.sparse.schur import Reduced
from jaxfit.nonlinear.sparse.slots import Slot
from tests.nonlinear.bundles import Bundle

BLOCKS, ROWS = 41, 300


def matrices(reads, eliminates, reach):
    """The reduced matrix and the preconditioner, where a row reads within `reach` of its owner."""
    rng = np.random.default_rng(reach)
    owner = rng.integers(0, BLOCKS, ROWS)

    def slot(name, index, size):
        return Slot(
            name, 0, jnp.asarray(index, np.int32), jnp.asarray(rng.normal(size=(size, 2, ROWS)) / 9)
        )

    slots = [
        slot("kept", (owner + rng.integers(0, reach, ROWS)).clip(0, BLOCKS - 1), 3)
        for _ in range(reads)
    ]
    slots += [slot("gone", owner, 1)] * eliminates
    damping = {s.name: jnp.full((len(s.jacobian), BLOCKS), 1e-3) for s in slots}

    def both(unit):
        reduced = Reduced.of(slots, damping, "gone" if eliminates else None, jnp.asarray(True))
        return [f({"kept": unit})["kept"].ravel() for f in (reduced.apply, reduced.precondition)]

    return map(np.asarray, jax.jit(jax.vmap(both))(jnp.eye(3 * BLOCKS).reshape(-1, 3, BLOCKS)))


@pytest.mark.parametrize(("reads", "eliminates"), [(1, True), (2, False), (2, True)])
def test_it_inverts_a_chain(x64, reads, eliminates):
    matrix, inverse = matrices(reads, eliminates, 3)
    np.testing.assert_allclose(inverse @ matrix, np.eye(len(matrix)), atol=1e-8)


def test_it_is_positive_definite_when_rows_reach_anywhere(x64):
    _, inverse = matrices(2, True, BLOCKS)
    np.testing.assert_allclose(inverse, inverse.T, atol=1e-8)
    assert np.linalg.eigvalsh(inverse).min() > 0


@pytest.mark.slow
def test_a_street_of_cameras_reaches_the_cost_of_ceres():
    bundle = Bundle.made(200, 8000, street=True)
    fit = jf.sparse_least_squares(*bundle.problem(np.float32)).check()
    np.testing.assert_allclose(bundle.at(fit.value).cost(), 4794.71, rtol=2e-5)
