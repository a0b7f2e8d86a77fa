"""The piecewise-affine warp, and synthesis."""

import jax
import numpy as np
import pytest
from scipy import interpolate, ndimage

import jaxfit as jf
from tests.appearance import scenes, small

pytestmark = pytest.mark.xdist_group("appearance")
IMAGE = np.random.default_rng(0).random((23, 23), np.float32)
SQUARE = np.array([[0, 0], [22, 0], [22, 22], [0, 22]])


@pytest.mark.parametrize("triangles", [None, [[0, 1, 2], [0, 2, 3]], [[1, 0, 3], [1, 2, 3]]])
def test_the_identity_gives_every_pixel_back(triangles):
    moved = jf.appearance.warp(IMAGE, SQUARE, SQUARE, triangles=triangles, background=np.nan)
    np.testing.assert_array_equal(moved, IMAGE)


@pytest.mark.parametrize("seed", range(5))
def test_the_warp_is_scipys(seed):
    source, target = 0.7 * SQUARE + 3 + np.random.default_rng(seed).uniform(-2.5, 2.5, (2, 4, 2))
    y, x = np.indices(IMAGE.shape)
    where = interpolate.LinearNDInterpolator(target, source[:, ::-1])(x, y).transpose(2, 0, 1)
    expected = ndimage.map_coordinates(IMAGE, np.nan_to_num(where), order=1)
    moved = jf.appearance.warp(IMAGE, source, target, background=-1)
    np.testing.assert_allclose(moved, np.where(np.isnan(where[0]), -1, expected), atol=1e-4)


def test_a_bad_warp_is_refused():
    for name, arguments in [
        ("source", {"source": SQUARE[:3]}),
        ("line", {"target": SQUARE * [1, 0]}),
        ("size", {"size": (10**5, 10**5)}),
        ("triangles", {"triangles": [[0, 1, 4]]}),
    ]:
        with pytest.raises(ValueError, match=name):
            jf.appearance.warp(IMAGE, **{"source": SQUARE, "target": SQUARE} | arguments)


def test_a_fit_is_drawn_like_its_image():
    for image, _, start in map(small.unseen, range(4)):
        fit = jf.appearance.search(small.model(), image, start).check()
        drawn = jf.appearance.synthesize(
            small.model(), fit.parameters, pose=fit.pose, lighting=fit.lighting, size=image.shape
        )
        drawn = jax.device_get(drawn)
        assert scenes.error(drawn.landmarks, np.asarray(fit.value)) < 0.01
        assert (drawn.image - image)[drawn.mask].std() < 0.45 * image[drawn.mask].std()
        assert not drawn.image[~drawn.mask].any()


def test_modes_move_the_mean_shape_both_ways():
    model = small.model()
    mean, more, less = (jf.appearance.synthesize(model, p) for p in (None, [0, 2], [0, -2]))
    np.testing.assert_allclose(
        np.add(more.landmarks, less.landmarks) / 2, mean.landmarks, atol=1e-3
    )
    centred = np.asarray(mean.landmarks) - np.mean(np.asarray(mean.landmarks), 0)
    np.testing.assert_allclose(centred, model.mean_shape, atol=0.4)
    assert np.isnan(np.asarray(jf.appearance.synthesize(model, [np.nan]).image)).all()
    with pytest.raises(ValueError, match="parameters"):
        jf.appearance.synthesize(model, np.zeros(model.modes + 1))
