"""How the defaults of `jf.appearance` are chosen: `python -m benchmarks.appearance_settings`.

Three-fold cross-validation over the 30 training subjects of the IMM faces, changing one setting
at a time. The test subjects are never read. Name options, such as `margin`, to run only those.
"""

import sys
import time

import numpy as np

import jaxfit as jf
from benchmarks.harness import data_folder
from tests.appearance import scenes

FOLDS = 3
TRAINING = {
    "reach": [0.3, 0.8],
    "strength": [3.0, 30.0],
    "perturbations": [600, 2400],
    "features": ["grey"],
    "resolution": [32, 64],
    "levels": [2],
    "shape_modes": [0.9, 0.98],
    "texture_modes": [10, 40],
    "margin": [0.02, 0.12],
}
SEARCHING = {
    "tol": [{"tol": 1e-2}, {"tol": 0}],
    "method": [{"method": "gauss_newton", "strength": s} for s in (0.003, 0.01, 0.03)],
}


def score(data, training, searching):
    """One line of figures for held-out subjects, from starts like those of the test set."""
    rng, rows, seconds = np.random.default_rng(0), [], 0
    for fold in range(FOLDS):
        held = data["subject"] % FOLDS == fold
        model = jf.appearance.train(data["images"][~held], data["landmarks"][~held], **training)
        images, truth = data["images"][held], data["landmarks"][held]
        for noise in (0.05, 0.05, 0.12, 0.12):
            starts = scenes.starts(rng, model.mean_shape, truth, noise)
            jf.appearance.search(model, images[0], starts[0], **searching)
            before = time.process_time()
            for image, start, points in zip(images, starts, truth, strict=True):
                fit = jf.appearance.search(model, image, start, **searching)
                rows.append((noise, scenes.error(fit.value, points), fit.ok))
            seconds += time.process_time() - before
    noise, errors, ok = np.array(rows, float).T
    return (
        f"near: mean {errors[noise < 0.1].mean():.4f}  "
        f"far: {np.mean(errors[noise > 0.1] < 0.05):.1%} under 0.05  "
        f"good fits ok: {ok[errors < 0.05].mean():.1%}  {1e3 * seconds / len(rows):.1f} ms of CPU"
    )


def main(names):
    data = scenes.faces(data_folder())
    data = {key: data[key][data["train"]] for key in ("images", "landmarks", "subject")}
    trials = [("defaults", {}, {})]
    trials += [(name, {}, each) for name, options in SEARCHING.items() for each in options]
    trials += [(name, {name: each}, {}) for name, values in TRAINING.items() for each in values]
    for name, training, searching in trials:
        if name in names or not names:
            label = ", ".join(f"{key}={value}" for key, value in (training | searching).items())
            print(f"{label or name:38}{score(data, training, searching)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
