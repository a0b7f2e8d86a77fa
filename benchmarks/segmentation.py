"""`jf.segmentation`: `grabcut` against OpenCV's, and motion layers against the truth."""

import cv2
import jax
import numpy as np

import jaxfit as jf
from benchmarks.harness import Contender, data_folder
from tests.segmentation import scenes

KEY = jax.random.key(0)
KEYS = 20


def _load(name):
    return dict(np.load(data_folder() / "imaging" / f"{name}.npz"))


def _opencv(photo, steps):
    x0, y0, x1, y1 = map(int, photo["box"])
    mask = np.zeros(photo["mask"].shape, np.uint8)
    cv2.setRNGSeed(0)
    cv2.grabCut(
        photo["image"], mask, (x0, y0, x1 - x0, y1 - y0), None, None, steps, cv2.GC_INIT_WITH_RECT
    )
    return mask & 1


def _grabcut(names):
    photos = [_load(f"grabcut_{name}") for name in names]

    def contender(name, cut):
        def quality(masks):
            scores = [scenes.iou(m, p["mask"]) for m, p in zip(masks, photos, strict=True)]
            return f"mean IoU {np.mean(scores):.3f} of {np.round(scores, 3)}"

        return Contender(name, lambda: list(map(cut, photos)), quality, len(photos))

    return [
        contender("jaxfit", lambda p: jf.segmentation.grabcut(KEY, p["image"], box=p["box"]).value),
        contender("OpenCV, 5 iterations", lambda photo: _opencv(photo, 5)),
        contender("OpenCV, 2 iterations", lambda photo: _opencv(photo, 2)),
    ]


def grabcut():
    """Five photographs, from their boxes"""
    return _grabcut(scenes.GRABCUT)


def grabcut_without_banana():
    """The four on which OpenCV succeeds; it spends most of its time on the fifth"""
    return _grabcut(scenes.GRABCUT[1:])


def _layers(frames, count, quality):
    """Timed on one key, and scored over many."""

    def fit(k):
        return jf.segmentation.motion_layers(jax.random.key(k), frames(k), layers=count)

    return [Contender("jaxfit", lambda: fit(0), lambda _: quality([fit(k) for k in range(KEYS)]))]


def _span(name, values):
    return f"{name} {np.min(values):.3f} / {np.median(values):.3f} / {np.max(values):.3f}"


def made_layers():
    """Three layers, 10 frames of 120 x 160: least / median / most over 20 made sequences"""
    made = [scenes.three_layers(np.random.default_rng(k)) for k in range(KEYS)]

    def scores(sequence, fit):
        score, sprites = (
            sequence.score(fit),
            jf.segmentation.layer_sprites(sequence.frames, fit, margin=16),
        )
        rendered = [sprites.render(t, without=score.match[1:]) for t in range(len(sequence.frames))]
        ordered = np.array_equal(sprites.order, score.match)
        return fit.ok, ordered, *score[:3], scenes.psnr(rendered, sequence.background)

    def quality(fits):
        ok, ordered, *columns = np.transpose(list(map(scores, made, fits)))
        spans = map(_span, ("assigned", "step", "drift", "dB"), columns)
        return f"{ok.sum():.0f} ok, {ordered.sum():.0f} in depth order, {', '.join(spans)}"

    return _layers(lambda k: made[k].frames, 3, quality)


def garden():
    """The flower garden in three layers: least / median / most over 20 keys"""
    frames = _load("garden")["frames"]

    def quality(fits):
        columns = np.transpose(list(map(scenes.tree_layer, fits)))
        spans = map(_span, ("trunk in one layer", "its flow", "the rest in it"), columns)
        return f"{sum(fit.ok for fit in fits)} ok, {', '.join(spans)}"

    return _layers(lambda _: frames, 3, quality)


def venus():
    """Venus in five layers: least / median / most over 20 keys"""
    pair = _load("flow_venus")
    frames = np.stack([pair["frame0"], pair["frame1"]])

    def quality(fits):
        errors = np.array([scenes.endpoint_error(fit.flow, pair) for fit in fits])
        counts = f"{sum(fit.ok for fit in fits)} ok, {np.sum(errors < 0.28)} under 0.28"
        return f"{counts}, {_span('endpoint error', errors)}"

    return _layers(lambda _: frames, 5, quality)


CASES = [grabcut, grabcut_without_banana, made_layers, garden, venus]
