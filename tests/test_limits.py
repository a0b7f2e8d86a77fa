"""A working set that cannot fit is refused at once, with its size, the limit and a way out."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit as jf

KEY = np.array([0, 1], np.uint32)
mrf, variational, segmentation = jf.mrf, jf.variational, jf.segmentation

# A call, and the shapes of its arguments. They are traced, so the test needs no memory.
TOO_LARGE = {
    "least_squares": (lambda x: jf.least_squares(jnp.sin, x), [(10**5,)]),
    "curve_fit": (
        lambda x, p: jf.curve_fit(lambda x, p: x * p.sum(), x, x, {"p": p}),
        [(10**6,), (10**4,)],
    ),
    "minimize": (lambda x: jf.minimize(lambda x: jnp.outer(x, x).sum(), x), [(10**5,)]),
    "surface": (lambda *a: variational.surface(*a, shape=(10**5, 10**5)), [(9, 2), (9,)]),
    "solve": (
        lambda y: variational.solve(
            y, strength=1, operator=lambda u: u[:4, :4], shape=(10**5, 10**5)
        ),
        [(4, 4)],
    ),
    "stereo": (lambda x: mrf.stereo(x, x, disparities=4000), [(3000, 4000)]),
    "dense_crf": (mrf.dense_crf, [(2000, 2000, 2), (2000, 2000, 100)]),
    "swap": (lambda u: mrf.alpha_beta_swap(mrf.Grid(u, mrf.TruncatedLinear(1, 2))), [(4, 10**5)]),
    "mean_field": (lambda u: mrf.mean_field(mrf.Grid(u, mrf.TruncatedLinear(1, 2))), [(4, 10**5)]),
    "regions": (lambda x: segmentation.regions(KEY, x, components=10**5), [(1000, 1000, 3)]),
    "grabcut": (
        lambda x: segmentation.grabcut(KEY, x, box=(9, 9, 99, 99), components=10**7),
        [(1000, 1000, 3)],
    ),
    "motion_layers": (lambda x: segmentation.motion_layers(KEY, x, layers=10**5), [(2, 999, 999)]),
    "rbf": (jf.interpolate.rbf, [(10**6, 2), (10**6,)]),
    "ridge": (lambda *a: jf.linear.ridge(*a, strength=1), [(2 * 10**5,) * 2, (2 * 10**5,)]),
    "polynomial": (lambda x: jf.linear.polynomial(x, x[:, 0], degree=50), [(1000, 9)]),
    "gaussians": (lambda x: jf.mixture.gaussians(KEY, x, components=50), [(100, 10**5)]),
    "lines": (lambda x: jf.voting.lines(x > 0, angles=10**7), [(1000, 1000)]),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_it_is_refused_before_anything_is_compiled(name):
    call, shapes = TOO_LARGE[name]
    with pytest.raises(ValueError, match="limit") as refusal:
        jax.eval_shape(call, *(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    assert len(re.findall(r"\d[\d,*.e+]*", str(refusal.value))) >= 2
