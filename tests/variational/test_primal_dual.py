import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.signal
import scipy.special

import jaxfit as jf
from jaxfit.variational import TGV, TV, HuberTV, deblur, denoise, inpaint, solve, surface
from tests.variational import reference


def least_absolute(matrix, right):
    """The minimum of ‖matrix · x - right‖₁, from the dual linear program."""
    zeros = np.zeros(matrix.shape[1])
    return -scipy.optimize.linprog(-right, A_eq=matrix.T, b_eq=zeros, bounds=(-1, 1)).fun


def assert_within_its_gap(fit, optimum):
    assert fit.ok
    assert optimum * (1 - 1e-5) <= fit.cost <= optimum * (1 + fit.gap + 1e-5)


def test_the_listed_problem_reaches_its_optimum(data_folder):
    image = reference.noisy_image(data_folder)
    fit = denoise(image, strength=0.1)
    assert_within_its_gap(fit, reference.TV_OPTIMUM)
    assert reference.tv_energy(fit.value, image, 0.1) <= reference.TV_OPTIMUM * (1 + 1e-4)


def test_small_images_with_known_answers():
    rows = np.tile([0.0, 0, 1, 1], (3, 1))
    for unit in (1, 255, 1e-6):
        fit = denoise(unit * rows, strength=0.2 * unit)
        np.testing.assert_allclose(fit.value / unit, 0.1 + 0.8 * rows, atol=2e-3)
    pixels = np.tile(np.array([200, 10, 250, 250], np.uint8), (3, 1))
    np.testing.assert_allclose(denoise(pixels, strength=2).value[1], [198, 14, 249, 249], atol=0.1)
    np.testing.assert_array_equal(denoise(rows, strength=0).value, rows)
    np.testing.assert_array_equal(denoise(0 * rows + 1000.25, strength=1).value, 1000.25)


def test_gradients_in_the_image_the_weights_and_the_strength():
    def corner(image, weights, strength):
        return denoise(image, weights=weights, strength=strength, tol=1e-5).value[0, 0]

    differentiate, ones = jax.jit(jax.grad(corner, (0, 1, 2))), np.ones((3, 4))
    rows = np.tile([0.0, 0, 1, 1], (3, 1))
    # The left half is its weighted mean, plus 3 · strength / Σ weights.
    image, weights, strength = differentiate(rows, ones, 0.2)
    np.testing.assert_allclose(image, (1 - rows) / 6, atol=2e-3)
    np.testing.assert_allclose(weights, -0.1 * (1 - rows) / 6, atol=2e-3)
    np.testing.assert_allclose(strength, 0.5, atol=2e-3)
    flat = differentiate(ones, ones, 0.2)
    np.testing.assert_allclose(flat[0], 1 / 12, atol=2e-3)
    assert all(np.isfinite(part).all() for part in flat)


def test_weighted_l1_with_anisotropic_tv_matches_a_linear_program():
    for seed in range(3):
        rng, grid = np.random.default_rng(seed), (5, 6)
        data, weights = rng.normal(size=grid), rng.integers(0, 3, grid)
        edges = rng.uniform(size=(5, 5)), rng.uniform(size=(4, 6))
        options = {"smoothness": TV(isotropic=False), "loss": jf.losses.Absolute()}
        fit = solve(data, strength=0.7, weights=weights, edge_weights=edges, **options)
        rough = [
            0.7 * edges[1 - a].reshape(-1, 1) * reference.differences(grid, a).toarray()
            for a in (0, 1)
        ]
        matrix = np.vstack([np.diag(weights.ravel()), *rough])
        right = np.r_[(weights * data).ravel(), np.zeros(len(matrix) - data.size)]
        assert_within_its_gap(fit, least_absolute(matrix, right))


def test_tgv_matches_a_linear_program():
    data = np.abs(np.arange(12) - 5.0) + 0.3 * np.random.default_rng(0).normal(size=12)
    fit = denoise(data, strength=0.8, smoothness=TGV(1.5), loss=jf.losses.Absolute())
    first, second = (reference.differences((n,), 0).toarray() for n in (12, 11))
    blocks = [
        [np.eye(12), np.zeros((12, 11))],
        [0.8 * first, -0.8 * np.eye(11)],
        [np.zeros((10, 12)), 1.2 * second],
    ]
    assert_within_its_gap(fit, least_absolute(np.block(blocks), np.r_[data, np.zeros(21)]))


def test_huber_terms_couple_the_channels():
    data = np.random.default_rng(0).normal(size=(6, 2))

    def cost(u):
        u = u.reshape(data.shape)
        misfit, jumps = (np.linalg.norm(x, axis=1) for x in (u - data, np.diff(u, axis=0)))
        return (
            scipy.special.huber(0.8, misfit).sum()
            + 0.5 * scipy.special.huber(0.3, jumps).sum() / 0.3
        )

    fit = denoise(data, strength=0.5, smoothness=HuberTV(0.3), loss=jf.losses.Huber(0.8), ndim=1)
    assert_within_its_gap(fit, scipy.optimize.minimize(cost, data.ravel()).fun)


def test_a_loss_that_is_not_convex_drops_outliers_and_keeps_a_step():
    clean = np.repeat([0.0, 1.0], 6)
    spiked = clean + 9 * (np.arange(12) % 6 == 2)
    fit = denoise(spiked, strength=0.05, loss=jf.losses.Cauchy(0.1))
    assert fit.ok
    np.testing.assert_allclose(fit.value, clean, atol=0.02)


def test_inpainting_continues_an_edge():
    image, hole = np.tile(np.arange(8) >= 4, (7, 1)) * 1.0, np.zeros((7, 8), bool)
    hole[3:5, 1:7] = True
    fit = inpaint(np.where(hole, np.nan, image), hole)
    assert fit.ok
    np.testing.assert_allclose(fit.value, image, atol=0.02)


def test_deblurring_undoes_a_large_lopsided_kernel():
    scene = np.zeros((25, 24))
    scene[8:17, 6:15] = 1
    kernel = np.random.default_rng(0).uniform(size=(6, 5)) / 15
    fit = deblur(scipy.signal.convolve2d(scene, kernel, "valid"), kernel, strength=1e-3)
    assert fit.ok
    assert np.abs(fit.value - scene[2:-3, 2:-2]).mean() < 0.005


IMAGE = np.ones((3, 4))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("image", lambda: denoise(np.ones((2, 2, 2, 2)), strength=1)),
        ("image", lambda: denoise([], strength=1)),
        ("image", lambda: denoise(1.7e9 + np.arange(100.0), strength=1)),
        ("strength", lambda: denoise(IMAGE, strength=-1)),
        ("ndim", lambda: denoise(IMAGE, strength=1, ndim=4)),
        ("smoothness", lambda: denoise(IMAGE, strength=1, smoothness="tv")),
        ("smoothness.scale", lambda: denoise(IMAGE, strength=1, smoothness=HuberTV(0))),
        ("weights", lambda: denoise(IMAGE, strength=1, weights=IMAGE.T)),
        ("edge_weights", lambda: denoise(IMAGE, strength=1, edge_weights=(IMAGE, IMAGE))),
        ("edge_weights", lambda: denoise([1, 2], strength=1, edge_weights=[-1])),
        ("guide", lambda: denoise(IMAGE, strength=1, guide=IMAGE.T)),
        ("operator", lambda: solve(IMAGE, strength=1, operator=lambda u: u.T)),
        ("mask", lambda: inpaint(IMAGE, IMAGE.T)),
        ("kernel", lambda: deblur(IMAGE, [1, 1], strength=1)),
        ("points", lambda: surface([[5, 1]], [1], shape=(9, 3))),
        ("values", lambda: surface([[1, 1]], [1, 2], shape=(9, 3))),
    ],
)
def test_bad_input_names_the_argument(name, call):
    with pytest.raises((TypeError, ValueError), match=f"`{name}`"):
        call()


def test_deblurring_differentiates_in_reverse_by_the_image_alone(x64):
    rng = np.random.default_rng(0)
    signal, direction = np.repeat([0.0, 2, 1], 3) + 0.1 * rng.normal(size=9), rng.normal(size=9)

    def project(signal):
        fit = jf.variational.deblur(signal, [0.7, 0.3], strength=0.2, tol=1e-11)
        return fit.value @ np.cos(np.arange(fit.value.size))

    both = jax.jit(jax.value_and_grad(project))
    ahead, behind = (both(signal + h * direction)[0] for h in (1e-3, -1e-3))
    np.testing.assert_allclose(both(signal)[1] @ direction, (ahead - behind) / 2e-3, rtol=1e-2)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": jf.losses.Cauchy(1.0)},
        {"loss": jf.losses.Huber(0.2), "smoothness": TGV()},
        {
            "loss": jf.losses.Cauchy(1.0),
            "smoothness": HuberTV(0.1),
            "operator": lambda u: u + u[::-1] / 3,
        },
    ],
    ids=["plain", "cauchy", "tgv", "operator"],
)
@pytest.mark.slow
def test_derivatives_in_both_modes_match_finite_differences(options):
    image, change, seed = np.random.default_rng(0).uniform(size=(3, 6, 7, 2))

    def value(t):
        return solve(image + t * change, strength=0.2 + t, tol=1e-11, **options).value

    with jax.enable_x64():
        expected = (value(1e-5) - value(-1e-5)) / 2e-5
        np.testing.assert_allclose(jax.jvp(value, (0.0,), (1.0,))[1], expected, atol=5e-3)
        reverse = jax.grad(lambda t: (seed * value(t)).sum())(0.0)
        np.testing.assert_allclose(reverse, (seed * expected).sum(), atol=5e-3)
