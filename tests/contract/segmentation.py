import numpy as np

import jaxfit as jf
from tests.contract.case import Case
from tests.contract.mixture import key

segmentation = jf.segmentation
Y, X = np.indices((6, 8))
SQUARE = (abs(X - 3.5) < 2) & (abs(Y - 2.5) < 1)


def picture(rng):
    return {"image": SQUARE + 0.05 * rng.normal(size=SQUARE.shape)}


def regions(data, **options):
    return segmentation.regions(key(), data["image"], components=2, restarts=1, **options)


def grabcut(data, strength=1.0, **options):
    options |= {"components": 1, "connectivity": 4, "strength": strength}
    return segmentation.grabcut(key(), data["image"], box=(1, 1, 7, 5), **options)


def frames(rng):
    moving = [np.sin(0.9 * (X - shift)) + np.cos(1.1 * Y + 0.2 * X) for shift in (0, 0.2)]
    return {"frames": moving + 0.01 * rng.normal(size=(2, *X.shape))}


def motion_layers(data, tol=1e-5, **options):
    return segmentation.motion_layers(key(), data["frames"], layers=1, tol=tol, **options)


def labels(result):
    return result.value.astype(result.cost.dtype)


def case(solve, make, options, **more):
    return Case(f"segmentation.{solve.__name__}", make, solve, options=options, **more)


CASES = [
    case(regions, picture, {"tol": (1e-4, 2e-4)}, answer=labels, smooth=False),
    case(grabcut, picture, {"strength": (1.0, 1.5)}, answer=labels, smooth=False),
    case(motion_layers, frames, {"strength": (2.0, 3.0)}, answer=lambda result: result.flow),
]
