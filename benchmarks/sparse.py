"""`sparse_least_squares` against Ceres, through pycolmap, and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.sparse
from threadpoolctl import threadpool_limits

import jaxfit as jf
from benchmarks import peers
from benchmarks.harness import Contender, data_folder
from tests.nonlinear.bundles import Bundle, reproject


def ours(name, bundle, dtype=np.float32, **options):
    def run():
        with jax.enable_x64(dtype == np.float64):
            return jf.sparse_least_squares(*problem, **options)

    def quality(fit):
        status = jf.Status(int(fit.status)).name
        return f"cost {bundle.at(fit.value).cost():.2f}, {fit.steps} steps, {status}"

    problem = bundle.problem(dtype)
    return Contender(name, run, quality)


def by_step(name, bundle):
    """Compiled beforehand, to count the steps and to read the working memory."""

    def solve(indices, pixels, start):
        blocks = list(zip(start, indices, strict=True))
        return jf.sparse_least_squares(jf.Residuals(reproject, blocks, args=pixels), start)

    term, start = bundle.problem(np.float32)
    data = jax.device_put(([index for _, index in term.blocks], term.args, start))
    compiled = jax.jit(solve).lower(*data).compile()
    memory = compiled.memory_analysis().temp_size_in_bytes / 1e6
    steps = int(compiled(*data).check().steps)
    return Contender(
        name, lambda: compiled(*data), lambda _: f"{steps} steps, {memory:.0f} MB", steps
    )


def build_ceres_contenders(bundle, *solver_names):
    """COLMAP's adjuster on the same model, if it is installed. Building a problem is not timed."""

    def describe_summary(summary):
        return "cost {:.0f} to {:.2f}, {} steps".format(*summary)

    return [
        Contender(
            f"Ceres {name}", peers.prepare_call("prepare_ceres", *bundle, name), describe_summary
        )
        for name in solver_names
        if peers.is_available()
    ]


def scipy_trf(bundle):
    """With the tolerance of SciPy's cookbook for this problem, and an exact compiled Jacobian."""
    cameras = bundle.cameras.size
    columns = np.hstack(
        [
            9 * bundle.camera_index[:, None] + np.arange(9),
            cameras + 3 * bundle.point_index[:, None] + np.arange(3),
        ]
    )

    def row(z, pixel):
        return reproject((jf.Rotation.from_rotvec(z[:3]), z[3:6], z[6:9]), z[9:], pixel)

    residual, jacobian = (jax.jit(jax.vmap(f)) for f in (row, jax.jacrev(row)))
    pattern = np.repeat(columns, 2, 0).ravel(), 12 * np.arange(2 * len(columns) + 1)

    def run():
        with jax.enable_x64(True), threadpool_limits(1):  # BLAS threads slow its short sums
            pixels = jnp.asarray(bundle.observations)
            return scipy.optimize.least_squares(
                lambda x: np.ravel(residual(x[columns], pixels)),
                np.r_[bundle.cameras.ravel(), bundle.points.ravel()],
                lambda x: scipy.sparse.csr_array(
                    (np.ravel(jacobian(x[columns], pixels)), *pattern)
                ),
                x_scale="jac",
                ftol=1e-4,
            ).cost

    return Contender("SciPy trf", run, lambda cost: f"cost {cost:.2f}")


def ladybug():
    """Bundle adjustment of Ladybug-49: 49 cameras, 7,776 points, 31,843 observations."""
    bundle = Bundle.ladybug(data_folder())
    return [
        ours("jaxfit", bundle),
        ours("jaxfit, float64", bundle, np.float64),
        *build_ceres_contenders(bundle, "DENSE_SCHUR", "ITERATIVE_SCHUR"),
    ]


def ladybug_roughly():
    """The same, to the cost at which SciPy stops."""
    bundle = Bundle.ladybug(data_folder())
    return [ours("jaxfit", bundle, max_steps=8), scipy_trf(bundle)]


def growth():
    """The time of a step on Ladybug-49, and on made bundles of its size and ten times it."""
    made = {f"made, {49 * n} cameras": Bundle.made(49 * n, 7776 * n) for n in (1, 10)}
    bundles = {"Ladybug-49": Bundle.ladybug(data_folder()), **made}
    return [by_step(name, bundle) for name, bundle in bundles.items()]


def street():
    """A made chain of 200 cameras, in which only neighbours share its 8,000 points."""
    bundle = Bundle.made(200, 8000, street=True)
    baselines = build_ceres_contenders(bundle, "SPARSE_SCHUR", "ITERATIVE_SCHUR")
    return [ours("jaxfit", bundle), *baselines]


CASES = [ladybug, ladybug_roughly, growth, street]
