import functools

import jaxfit as jf
from tests.appearance import scenes
from tests.contract.case import Case

SIZE = 22, 22
MODEL = jf.appearance.train(
    *scenes.leaves(0, 24, SIZE), features="grey", resolution=8, texture_modes=4, perturbations=200
)


def leaf(rng):
    image, landmarks = scenes.leaf(rng, SIZE)
    return {"image": image, "start": landmarks + rng.uniform(0.5, 1, 2)}


def search(data, **options):
    return jf.appearance.search(MODEL, data["image"], data["start"], **options)


CASES = [
    Case(
        "appearance.search",
        leaf,
        search,
        options={"tol": (1e-2, 1e-3), "max_steps": (30, 40)},
        scan_steps=40,
    ),
    Case(
        "appearance.search-gauss_newton",
        leaf,
        functools.partial(search, method="gauss_newton", tol=1e-9),
        options={"strength": (0.01, 0.02)},
    ),
]
