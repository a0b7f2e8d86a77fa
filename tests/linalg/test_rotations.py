import jax
import numpy as np
from scipy.spatial.transform import Rotation

from jaxfit._linalg.rotations import matrix_to_rotvec, rotvec_to_matrix


def test_rotation_exp_and_log_agree_with_scipy_at_every_angle():
    axes = np.random.default_rng(0).normal(size=(6, 3))
    vectors = axes / np.linalg.norm(axes, axis=1)[:, None] * np.c_[[0, 1e-5, 0.07, 1, 3, 3.1415]]
    matrices = jax.jit(rotvec_to_matrix)(vectors)
    np.testing.assert_allclose(matrices, Rotation.from_rotvec(vectors).as_matrix(), atol=1e-6)
    np.testing.assert_allclose(jax.jit(matrix_to_rotvec)(matrices), vectors, rtol=1e-4, atol=1e-9)
