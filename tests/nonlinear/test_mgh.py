import jax
import numpy as np
import pytest

import jaxfit as jf
from tests.nonlinear import mgh


@pytest.mark.exhaustive
@pytest.mark.parametrize(("dtype", "min_solved_count"), [(np.float64, 103), (np.float32, 97)])
def test_more_garbow_hillstrom_runs_are_solved_or_not_ok(dtype, min_solved_count, x64):
    """Meyer's residuals are 2% roundoff in float32, so its cost is evaluated in float64."""
    solved_count, floor = 0, 1e-12 if dtype == np.float64 else 1e-8
    for name, problem in mgh.PROBLEMS.items():
        for scale in mgh.START_SCALES:
            with jax.enable_x64(dtype == np.float64):
                fit = jf.least_squares(problem.residual, problem.get_start(scale).astype(dtype))
            residuals = np.asarray(problem.residual(np.float64(fit.value)))
            is_solved = problem.is_published_minimum(residuals @ residuals, floor)
            assert is_solved or not fit.ok, (name, scale)
            solved_count += bool(fit.ok)
    assert solved_count >= min_solved_count
