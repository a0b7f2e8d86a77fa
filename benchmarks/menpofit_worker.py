"""menpofit behind a pipe, for `benchmarks.appearance`. It runs in a Python 3.8 of its own.

Each line read is `train`, or `fit` with numbers of the starts to fit; it answers in lines of JSON.
"""

import json
import sys
import warnings

import numpy as np


def main(path):
    from menpo.image import Image
    from menpo.shape import PointCloud
    from menpofit.aam import HolisticAAM, LucasKanadeAAMFitter

    warnings.simplefilter("ignore")
    data = dict(np.load(path))
    images = [Image(pixels / 255.0) for pixels in data["images"]]
    for image, points in zip(images, data["landmarks"]):  # noqa: B905
        image.landmarks["truth"] = PointCloud(points[:, ::-1])
    known, unseen = (
        [images[k] for k in np.flatnonzero(chosen)] for chosen in (data["train"], ~data["train"])
    )
    starts = data["starts"].reshape(-1, *data["starts"].shape[2:])
    answers, sys.stdout = sys.stdout, sys.stderr
    print("[]", file=answers, flush=True)
    for line in sys.stdin:
        command, *chosen = line.split()
        if command == "train":
            model = HolisticAAM(known, group="truth", diagonal=100, scales=(0.5, 1))
            fitter = LucasKanadeAAMFitter(model, n_shape=[3, 12], n_appearance=[30, 50])
        shapes = []
        for k in map(int, chosen):
            image, start = unseen[k // data["starts"].shape[1]], PointCloud(starts[k][:, ::-1])
            fit = fitter.fit_from_shape(image, start, max_iters=[20, 10])
            shapes.append(fit.final_shape.points[:, ::-1].tolist())
        print(json.dumps(shapes), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
