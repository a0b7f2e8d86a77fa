"""`jf.appearance` against menpofit. Times are a fit, or a training run.

menpofit does not import on current Python. Set JAXFIT_MENPOFIT to a Python 3.8 that has it, as
docs/benchmarks/appearance.md describes; without that its rows are left out.
"""

import atexit
import functools
import json
import os
import subprocess
from pathlib import Path

import numpy as np

import jaxfit as jf
from benchmarks.harness import Contender, data_folder
from tests.appearance import scenes

METHODS = ("learned", "gauss_newton")
# menpofit is timed on every so many fits, which takes in all five kinds of start.
SAMPLE = 12


class Menpofit:
    """The peer, in its own process. Its memory is not in the harness's figures."""

    def __init__(self, python):
        script, data = Path(__file__).with_name("menpofit_worker.py"), "imaging/aam_imm.npz"
        command = [python, "-W", "ignore", script, data_folder() / data]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        atexit.register(self.process.communicate)
        self.process.stdout.readline()  # it has imported everything, and read the images

    def ask(self, *words):
        print(*words, file=self.process.stdin, flush=True)
        return np.array(json.loads(self.process.stdout.readline()))


@functools.cache
def _menpofit():
    return Menpofit(os.environ["JAXFIT_MENPOFIT"]) if "JAXFIT_MENPOFIT" in os.environ else None


@functools.cache
def _faces():
    """The training set, and the test images with their truth and starts."""
    data = scenes.faces(data_folder())
    known, unseen = data["train"], ~data["train"]
    training = data["images"][known], data["landmarks"][known]
    return training, data["images"][unseen], data["landmarks"][unseen], data["starts"]


def _batched(name, model, arrays, quality, **options):
    """A contender that fits images, each with the start and the weights that follow it."""

    def fit(model, image, start=None, weights=None):
        return jf.appearance.search(model, image, start, weights=weights, **options)

    run = jf.batch(fit, in_axes=(None, *[0] * len(arrays)))
    return Contender(name, lambda: run(model, *arrays), quality, len(arrays[0]))


def _accuracy(truth):
    def quality(fits):
        errors, ok = scenes.error(fits.value, truth), np.asarray(fits.ok)
        good = errors < 0.05
        return (
            f"mean {errors.mean():.4f}, {good.mean():.1%} under 0.05, "
            f"{np.sum(ok & good)} of those {good.sum()} ok, "
            f"{np.sum(ok & (errors > 0.1))} of {np.sum(errors > 0.1)} over 0.1 ok"
        )

    return quality


def _by_start(found, truth):
    errors = scenes.error(found, truth).reshape(-1, 5)
    groups = {"0": errors[:, :1], "1-2": errors[:, 1:3], "3-4": errors[:, 3:]}
    return "; ".join(
        f"{name}: {e.mean():.4f} / {np.median(e):.4f} / {np.mean(e < 0.05):.1%}"
        for name, e in groups.items()
    )


def faces():
    """60 unseen IMM faces from 5 starts each: mean / median / share under 0.05, by start."""
    training, images, truth, starts = _faces()
    model, starts = jf.appearance.train(*training), starts.reshape(-1, *truth.shape[1:])
    images, truth = images.repeat(5, 0), truth.repeat(5, 0)

    def quality(fits):
        steps = np.reshape(fits.steps, (-1, 5))[:, 1:3]
        return (
            f"{_by_start(fits.value, truth)}; {steps.mean():.0f} steps from 1-2, at most "
            f"{steps.max()}; all: {_accuracy(truth)(fits)}"
        )

    def one_by_one():
        return [jf.appearance.search(model, *each) for each in zip(images, starts, strict=True)]

    def of_list(fits):
        return _by_start(np.array([fit.value for fit in fits]), truth)

    contenders = [_batched(m, model, (images, starts), quality, method=m) for m in METHODS]
    contenders.append(Contender("learned, one call an image", one_by_one, of_list, len(images)))
    if peer := _menpofit():
        peer.ask("train")
        sample = range(0, len(images), SAMPLE)

        def of_all(_):
            return _by_start(peer.ask("fit", *range(len(images))), truth)

        contenders.append(
            Contender("menpofit", lambda: peer.ask("fit", *sample), of_all, len(sample))
        )
    return contenders


def training():
    """Training on 180 IMM faces. The first call is the figure that counts."""
    examples = _faces()[0]
    contenders = [Contender("jaxfit", lambda: jf.appearance.train(*examples), repr)]
    if peer := _menpofit():
        contenders.append(Contender("menpofit", lambda: peer.ask("train"), lambda _: ""))
    return contenders


def no_face():
    """Images without a face, each from a test start: the share that is not `ok`."""
    training, images, _, starts = _faces()
    model, rng = jf.appearance.train(*training), np.random.default_rng(1)
    count, size = len(images), images.shape[1:]
    kinds = scenes.without_objects(rng, count, size)
    kinds["photographs"] = scenes.face_free(data_folder(), rng, count, size)
    kinds["faces upside down"] = images[:, ::-1]

    def quality(fits):
        refused = ~np.reshape(fits.ok, (len(kinds), -1))
        return ", ".join(f"{n} {row.mean():.0%}" for n, row in zip(kinds, refused, strict=True))

    arrays = (
        np.concatenate(list(kinds.values()), dtype=np.float32),
        np.tile(starts[:, 1], (5, 1, 1)),
    )
    contenders = [_batched(m, model, arrays, quality, method=m) for m in METHODS]
    return [*contenders, _batched("learned, no start", model, arrays[:1], quality)]


def rough_starts():
    """The test faces from their bounding box, and from nothing."""
    training, images, truth, _ = _faces()
    model, boxes = jf.appearance.train(*training), np.c_[truth.min(1), truth.max(1) + 1]
    return [
        _batched("box", model, (images, boxes), _accuracy(truth)),
        _batched("no start", model, (images,), _accuracy(truth)),
    ]


def occlusion():
    """The test faces from start 1, with a quarter of each one's box covered by clutter."""
    training, images, truth, starts = _faces()
    model, loss = jf.appearance.train(*training), jf.losses.Cauchy(1.0)
    images, live = scenes.occluded(np.random.default_rng(1), images, truth, 0.25)
    arrays, quality = (images, starts[:, 1]), _accuracy(truth)
    return [
        _batched("learned", model, arrays, quality),
        _batched("learned, Cauchy", model, arrays, quality, loss=loss),
        _batched("gauss_newton, Cauchy", model, arrays, quality, loss=loss, method="gauss_newton"),
        _batched("learned, masked", model, (*arrays, live), quality),
    ]


def leaves():
    """200 made leaves on clutter, with a model of 60 others and the same defaults."""
    model = jf.appearance.train(*scenes.leaves(100, 60))
    images, truth = scenes.leaves(101, 200)
    starts = scenes.starts(np.random.default_rng(1), model.mean_shape, truth, 0.12)
    contenders = [_batched(m, model, (images, starts), _accuracy(truth), method=m) for m in METHODS]
    return [*contenders, _batched("learned, no start", model, (images,), _accuracy(truth))]


CASES = [faces, training, no_face, rough_starts, occlusion, leaves]
