import jax
import numpy as np
import pytest

import jaxfit as jf
from jaxfit.segmentation import layer_sprites, motion_layers
from tests.segmentation import scenes

KEY = jax.random.key(0)
pytestmark = pytest.mark.xdist_group("layers")


@pytest.mark.slow
@pytest.mark.unoptimized
def test_three_layers_with_occlusion():
    sequence = scenes.three_layers(np.random.default_rng(0))
    fit = motion_layers(KEY, sequence.frames, layers=3).check()
    score = sequence.score(fit)
    assert score.assigned > 0.95
    assert score.step < 0.1

    sprites = layer_sprites(sequence.frames, fit)
    np.testing.assert_array_equal(sprites.order, score.match)
    for t in (0, 5, 9):
        assert scenes.psnr(sprites.render(t, without=score.match[1:]), sequence.background[t]) > 30
        assert scenes.psnr(sprites.render(t), sequence.frames[t]) > 30
    with pytest.raises(ValueError, match="without"):
        sprites.render(without=[0, 1, 2])
    with pytest.raises(ValueError, match="frame"):
        sprites.render(10)

    still = motion_layers(KEY, sequence.frames[[0] * 10], layers=3)
    assert still.status == jf.Status.DEGENERATE
    np.testing.assert_allclose(still.flow, 0, atol=1e-3)
    assert motion_layers(KEY, 0 * sequence.frames, layers=3).status == jf.Status.DEGENERATE


@pytest.mark.exhaustive
def test_the_tree_in_the_garden_is_its_own_layer(data_folder):
    frames = np.load(data_folder / "imaging" / "garden.npz")["frames"]
    trunk, flow, others = scenes.tree_layer(motion_layers(KEY, frames, layers=3).check())
    assert trunk > 0.95
    assert others < 0.05
    assert abs(flow + 3) < 0.2


@pytest.mark.exhaustive
def test_the_five_planes_of_venus(data_folder):
    pair = np.load(data_folder / "imaging" / "flow_venus.npz")
    fit = motion_layers(KEY, [pair["frame0"], pair["frame1"]], layers=5).check()
    assert scenes.endpoint_error(fit.flow, pair) < 0.28


@pytest.mark.parametrize("shape", [(8, 8), (1, 8, 8), (2, 0, 8)])
def test_frames_of_a_wrong_shape_are_named(shape):
    with pytest.raises(ValueError, match="frames"):
        motion_layers(KEY, np.zeros(shape), layers=2)
