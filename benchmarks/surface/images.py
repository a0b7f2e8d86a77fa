"""Variational methods. The error is against the made truth, unless it says otherwise."""

import cv2
import numpy as np
import scipy.interpolate
import scipy.sparse
import skimage.restoration
from scipy import ndimage

import jaxfit as jf
from benchmarks.surface.job import Job, rms, side_of, solver
from tests.variational import reference

variational = jf.variational


def texture(rng, side, blur):
    """Smooth noise from 0 to 1."""
    field = ndimage.gaussian_filter(rng.normal(size=(side, side)), blur, mode="wrap")
    return (field - field.min()) / np.ptp(field)


def patches(rng, large):
    side = side_of(large, 64, 640)
    return np.floor(5 * texture(rng, side, side / 16)) / 5


@solver("variational.solve")
def membrane(rng, large):
    import pyamg

    clean = patches(rng, large)
    weights, smoothness = rng.random(clean.shape) ** 4, variational.Membrane()
    hessian = 5 * reference.membrane(clean.shape)

    def multigrid(weights, data):
        levels = pyamg.ruge_stuben_solver((hessian + scipy.sparse.diags(weights.ravel())).tocsr())
        return levels.solve((weights * data).ravel(), tol=1e-5, accel="cg").reshape(data.shape)

    def solve(weights, data):
        return variational.solve(data, strength=5, weights=weights, smoothness=smoothness, tol=1e-5)

    return Job(
        (weights, rng.normal(clean, 0.1)), solve, lambda u: rms(u, clean), "PyAMG", multigrid
    )


@solver("variational.denoise")
def denoise(rng, large):
    """The error is the energy."""
    noisy = rng.normal(patches(rng, large), 0.1)
    return Job(
        (noisy,),
        lambda image: variational.denoise(image, strength=0.1, tol=1e-3),
        lambda u: reference.tv_energy(u, noisy, 0.1),
        "scikit-image",
        lambda image: skimage.restoration.denoise_tv_chambolle(image, 0.1, 0, 300),
        double=False,
    )


@solver("variational.inpaint")
def inpaint(rng, large):
    clean = patches(rng, large)
    holes = texture(rng, len(clean), 2) > 0.65
    return Job(
        (holes, np.where(holes, 0, clean)),
        lambda holes, image: variational.inpaint(image, holes),
        lambda u: rms(u, clean),
        "scikit-image",
        lambda holes, image: skimage.restoration.inpaint_biharmonic(image, holes),
    )


@solver("variational.deblur")
def deblur(rng, large):
    clean, kernel = np.pad(patches(rng, large)[8:-8, 8:-8], 8), np.full((5, 5), 1 / 25, np.float32)
    return Job(
        (rng.normal(ndimage.convolve(clean, kernel), 0.01),),
        lambda image: variational.deblur(image, kernel, strength=0.002),
        lambda u: rms(u, clean),
        "(scikit-image Wiener)",
        lambda image: skimage.restoration.wiener(image, kernel, 0.03),
        double=False,
    )


@solver("variational.surface")
def surface(rng, large):
    side = side_of(large, 64, 512)
    clean, grid = texture(rng, side, side / 10), tuple(np.indices((side, side))[::-1])
    corners = (side - 1) * np.indices((2, 2)).reshape(2, -1).T
    points = np.r_[corners, rng.uniform(0, side - 1, (side * side // 40, 2))]
    return Job(
        (points, ndimage.map_coordinates(clean, points.T[::-1])),
        lambda *known: variational.surface(*known, shape=clean.shape),
        lambda u: rms(u, clean),
        "(SciPy griddata)",
        lambda *known: scipy.interpolate.griddata(*known, grid, "cubic"),
    )


def _coloured(rng, large):
    regions = np.rint(5 * patches(rng, large)).astype(int)
    return rng.uniform(-30, 30, (6, 3))[regions] + 40 + 30 * regions[..., None]


@solver("variational.colorize")
def colorize(rng, large):
    colours = _coloured(rng, large)
    grey, mask = (
        rng.normal(colours @ [0.299, 0.587, 0.114], 1),
        rng.random(colours.shape[:2]) < 0.01,
    )
    return Job(
        (mask, grey, colours),
        lambda mask, *images: variational.colorize(*images, mask),
        lambda image: rms(image, colours),
        "SuperLU",
        lambda mask, *images: reference.colorized(*images, mask),
    )


@solver("variational.bilateral")
def bilateral(rng, large):
    colours = _coloured(rng, large)
    guide, clean = rng.normal(colours, 2).clip(0, 255).astype(np.uint8), colours[..., 0] / 255
    return Job(
        (guide, rng.normal(clean, 0.1)),
        lambda *given: variational.bilateral(*given, tol=1e-3),
        lambda u: rms(u, clean),
        "SciPy",
        lambda *given: reference.bilateral(*given, np.ones_like(clean), 128, 8, 4, tol=1e-3),
    )


def frames(rng, side, flow):
    second = texture(rng, side, 1.5)
    first = ndimage.map_coordinates(second, np.indices(second.shape) + flow[::-1], mode="grid-wrap")
    return tuple(np.rint(255 * frame.clip(0, 1)) for frame in (first, second))


@solver("variational.optical_flow")
def optical_flow(rng, large):
    side = side_of(large, 64, 400)
    flow = np.stack([6 * texture(rng, side, side / 6) - 3 for _ in "xy"])
    deepflow = cv2.optflow.createOptFlow_DeepFlow()
    return Job(
        frames(rng, side, flow),
        variational.optical_flow,
        lambda found: np.linalg.norm(found - np.moveaxis(flow, 0, -1), axis=-1).mean(),
        "DeepFlow",
        lambda *pair: deepflow.calc(*map(np.uint8, pair), None),
        double=False,
    )
