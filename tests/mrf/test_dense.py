import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage
from scipy.special import softmax

import jaxfit as jf
from jaxfit._image.gaussian_blur import apply_gaussian_blur
from jaxfit._image.sparse_lattice import CellKeys, SparseLattice
from tests.mrf import energies

mrf = jf.mrf


def test_cells_are_numbered_in_order_and_know_their_neighbours():
    points = np.random.default_rng(0).integers(-6, 6, (3, 2000))
    numbers = {}
    expected = [numbers.setdefault(tuple(point), len(numbers)) for point in points.T]

    @jax.jit
    def survey(points):
        cells = SparseLattice.from_keys(CellKeys.from_coordinates(points))
        return cells.cell_indices, cells.find_neighbors(
            CellKeys.from_coordinates(np.eye(3, dtype=int)), 1500
        )

    found, (ahead, behind) = survey(points)
    np.testing.assert_array_equal(found, expected)
    for links, way in ((ahead, 1), (behind, -1)):
        wanted = [numbers.get((x, y + way, z), 1500) for x, y, z in numbers]
        np.testing.assert_array_equal(links[1, : len(numbers)], wanted)


def test_gaussian_blur_and_its_slope_in_sigma_match_scipy():
    image = np.random.default_rng(1).random((30, 41))

    def exact(sigma):
        taps = np.exp(-0.5 * (np.arange(-41, 42) / sigma) ** 2)
        return ndimage.convolve(image, np.outer(taps, taps), mode="constant")

    blur = jax.jit(
        lambda s: jax.jvp(lambda s: apply_gaussian_blur(jnp.asarray(image), s), (s,), (1.0,))
    )
    for sigma in (0.7, 5.0, 50.0):
        value, slope = blur(sigma)
        np.testing.assert_allclose(value, exact(sigma), rtol=1e-3)
        np.testing.assert_allclose(slope, (exact(sigma + 1e-4) - exact(sigma)) / 1e-4, rtol=2e-2)


@pytest.mark.parametrize(("channels", "labels"), [(1, 3), (5, 7)])
def test_it_follows_mean_field_over_all_pairs(channels, labels):
    rng = np.random.default_rng(2)
    regions = np.add.outer(np.arange(16) // 8, np.arange(20) // 10)
    image = (60 * regions[..., None] + rng.integers(0, 9, (16, 20, channels))).astype(np.uint8)
    unary = rng.normal(size=(16, 20, labels)) - 0.8 * np.eye(labels)[regions]
    position, colour = np.indices((16, 20)).reshape(2, -1).T, image.reshape(320, -1) * 1.0
    kernel = 0
    colour /= 13 / 255 * np.ptp(image)
    for strength, features in ((1, position / 3), (3, np.c_[position / 80, colour])):
        affinity = np.exp(-0.5 * np.square(features[:, None] - features).sum(-1))
        kernel += strength * affinity / np.sqrt(np.outer(affinity.sum(0), affinity.sum(0)))
    q = softmax(-(costs := unary.reshape(320, -1)), 1)
    for _ in range(5):
        q = softmax(kernel @ q - costs, 1)

    for guide in (image, image / 255):
        fit = mrf.dense_crf(unary, guide, gaussian_strength=1, bilateral_strength=3).check()
        assert np.abs(fit.marginals.reshape(320, -1) - q).mean() < 0.004
        chosen = np.ravel(fit.value)
        pairs = np.sum(kernel * (chosen[:, None] != chosen)) / 2
        np.testing.assert_allclose(fit.cost, costs[np.arange(320), chosen].sum() + pairs, atol=4)


def test_gradients_in_the_options_match_finite_differences(x64):
    rng = np.random.default_rng(3)
    unary, image = rng.normal(size=(4, 5, 3)), rng.random((4, 5))
    names = "gaussian_strength gaussian_scale bilateral_strength bilateral_scale color_scale"
    options = dict(zip(names.split(), np.array([0.8, 1.5, 1.2, 4, 0.3]), strict=True))
    options["compatibility"] = rng.random((3, 3))

    @jax.jit
    @jax.value_and_grad
    def loss(options):
        return jnp.sum(mrf.dense_crf(unary, image, **options).marginals[..., 0] ** 2)

    gradient = loss(options)[1]
    np.testing.assert_allclose(gradient["compatibility"], gradient["compatibility"].T)
    for name, value in options.items():
        step = 1e-6 * rng.normal(size=value.shape)
        ahead, behind = (loss(options | {name: value + way * step})[0] for way in (1, -1))
        np.testing.assert_allclose(np.vdot(gradient[name], step), (ahead - behind) / 2, rtol=1e-4)


def test_labels_agree_with_pydensecrf(data_folder):
    unary, image, expected = energies.annotated(data_folder, 3)
    assert np.mean(mrf.dense_crf(unary, image).value == expected) > 0.995


def test_second_derivatives_of_a_batch_of_blurs_match_finite_differences(x64):
    images = np.random.default_rng(0).random((2, 1, 5, 6))

    def cost(p):
        return jnp.sin(
            jax.vmap(apply_gaussian_blur)(p[0] * images, p[1] * jnp.array([1, 1.5]))
        ).sum()

    slope, point = jax.jit(jax.grad(cost)), np.ones(2)
    expected = [(slope(point + h) - slope(point - h)) / 2e-6 for h in 1e-6 * np.eye(2)]
    np.testing.assert_allclose(jax.jit(jax.hessian(cost))(point), expected, rtol=1e-5)
