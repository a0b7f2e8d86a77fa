import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from scipy.spatial.transform import Rotation

import jaxfit as jf
from tests.nonlinear.bundles import Bundle


def climb(low, high, measured):
    return high - low - measured


def survey(edges, measured, count, **options):
    """Heights from their differences, with the first held at zero."""
    term = jf.Residuals(climb, [("h", edges[0]), ("h", edges[1])], args=(measured,), **options)
    return jf.sparse_least_squares(term, {"h": np.zeros(count)}, fixed={"h": np.arange(count) == 0})


def test_a_long_loop_converges_though_its_modes_are_weak():
    count, rng = 2000, np.random.default_rng(0)
    edges = np.stack([np.arange(count), np.roll(np.arange(count), -1)])
    measured = np.r_[rng.normal(size=count - 1), 30]
    fit = survey(edges, measured, count).check()
    exact = np.r_[0, np.cumsum(measured - measured.mean())[:-1]]
    np.testing.assert_allclose(fit.value["h"], exact, atol=1e-3 * np.ptp(exact))
    np.testing.assert_allclose(fit.cost, 0.5 * count * measured.mean() ** 2, rtol=1e-4)


def random_graph(seed):
    rng = np.random.default_rng(seed)
    ends = np.r_[np.arange(1, 12), rng.integers(1, 12, 19)]
    return np.stack([rng.integers(0, ends), ends]), rng.normal(size=30), rng.random(30) + 0.1


@pytest.mark.parametrize("unit", [1, 1e-18, 1e18])
@pytest.mark.parametrize("seed", range(3))
def test_random_graphs_match_a_direct_solve_in_any_units(seed, unit):
    edges, measured, weights = random_graph(seed)
    matrix = (np.eye(12)[edges[1]] - np.eye(12)[edges[0]])[:, 1:] * weights[:, None] ** 0.5
    exact = np.linalg.lstsq(matrix, measured * weights**0.5)[0]
    fit = survey(edges, unit * measured, 12, weights=weights).check()
    np.testing.assert_allclose(fit.value["h"][1:] / unit, exact, atol=2e-3)


def test_statuses_are_truthful():
    edges, measured, weights = random_graph(0)
    unread = weights * (edges != 11).all(0)
    assert survey(edges, measured, 12, weights=unread).status == jf.Status.DEGENERATE
    beyond = np.where(np.arange(30) == 29, 99, edges)
    with pytest.raises(ValueError, match=r"\[0, 12\)"):
        survey(beyond, measured, 12, weights=weights)
    traced = jax.jit(lambda edges, weights: survey(edges, measured, 12, weights=weights))
    assert traced(beyond, weights).status == jf.Status.INVALID
    padded = traced(beyond, weights * (np.arange(30) < 29)).check()
    assert np.isnan(padded.residuals[0][:, 0]).tolist() == [False] * 29 + [True]


def test_a_bundle_reaches_scipys_minimum_with_or_without_elimination():
    bundle = Bundle.made(8, 60)

    def errors(x):
        cameras = bundle.cameras.copy()
        cameras[2:, :6] = x[:36].reshape(6, 6)
        return bundle._replace(cameras=cameras, points=x[36:].reshape(-1, 3)).errors().ravel()

    start = np.r_[bundle.cameras[2:, :6].ravel(), bundle.points.ravel()]
    exact = scipy.optimize.least_squares(errors, start, x_scale="jac", max_nfev=20)
    first_two = np.arange(8) < 2
    for eliminate in ("auto", None):
        fit = jf.sparse_least_squares(
            *bundle.problem(np.float32),
            fixed={"cameras": (first_two, first_two, True)},
            eliminate=eliminate,
        ).check()
        np.testing.assert_allclose([fit.cost, bundle.at(fit.value).cost()], exact.cost, rtol=1e-3)
        np.testing.assert_array_equal(fit.value["cameras"][2], np.float32(bundle.cameras[:, 6:]))


def relative_pose(a, b, turn, shift):
    back = a["rotation"].inverse()
    twist = (turn.inverse() @ back @ b["rotation"]).as_rotvec()
    return twist, back.apply(b["position"] - a["position"]) - shift


def test_a_pose_graph_ignores_a_false_loop_and_is_differentiable(x64):
    rng, count = np.random.default_rng(0), 5
    turns, places = Rotation.random(count, rng=rng), rng.normal(size=(count, 3))
    a, b = np.triu_indices(count, 1)
    noise = Rotation.from_rotvec(rng.normal(0, 0.01, (len(a), 3)))
    turn = jf.Rotation((turns[a].inv() * turns[b] * noise).as_matrix())
    shifts = turns[a].inv().apply(places[b] - places[a])
    shifts[-1] += 5
    near = Rotation.from_rotvec(rng.normal(0, 0.1, (count, 3)) * (np.arange(count) > 0)[:, None])
    loss, first = jf.losses.Cauchy(0.2), np.arange(count) == 0

    def sparse(shifts, places):
        poses = {"rotation": jf.Rotation((near * turns).as_matrix()), "position": places}
        term = jf.Residuals(relative_pose, [("p", a), ("p", b)], args=(turn, shifts), loss=loss)
        fit = jf.sparse_least_squares(term, {"p": poses}, fixed={"p": first}, tol=1e-9)
        return fit.value["p"]["position"] + fit.value["p"]["rotation"].matrix[:, 0]

    directions = rng.normal(size=shifts.shape), rng.normal(size=places.shape)
    at = jax.jit(
        lambda h: jax.jvp(
            sparse, (shifts + h * directions[0], places + h * directions[1]), directions
        )
    )
    value, slope = at(0.0)
    np.testing.assert_allclose(value, places + turns.as_matrix()[:, 0], atol=0.05)
    np.testing.assert_allclose(slope, (at(1e-4)[0] - at(-1e-4)[0]) / 2e-4, atol=1e-4)


def test_wide_rows_and_several_terms_when_everything_is_eliminated():
    rng = np.random.default_rng(0)
    matrices, targets = rng.normal(size=(3, 20, 14)), rng.normal(size=(3, 20))
    each = [("x", np.arange(3))]
    terms = [
        jf.Residuals(lambda x, A, b: A @ x - b, each, args=(matrices, targets)),
        jf.Residuals(lambda x: x, each, weights=[2, 2, 2]),
    ]
    fit = jf.sparse_least_squares(terms, {"x": np.zeros((3, 14))}).check()
    exact = np.linalg.solve(
        matrices.mT @ matrices + 2 * np.eye(14), matrices.mT @ targets[..., None]
    )
    np.testing.assert_allclose(fit.value["x"], exact[..., 0], atol=1e-3)


def test_ladybug_reaches_the_cost_of_ceres_in_float32(data_folder):
    bundle = Bundle.ladybug(data_folder)
    fit = jf.sparse_least_squares(*bundle.problem(np.float32)).check()
    np.testing.assert_allclose([fit.cost, bundle.at(fit.value).cost()], 13344.32, rtol=1e-4)


def test_a_film_with_a_shared_lens_reaches_the_cost_of_ceres(data_folder):
    def reproject(pose, point, lens, pixel):
        x, y, z = pose[0].apply(point) + pose[1]
        square = (x * x + y * y) / (z * z)
        return (
            lens[0] * (1 + square * (lens[3] + square * lens[4])) * jnp.stack([x, y]) / z
            + lens[1:3]
            - pixel
        )

    data = np.load(data_folder / "regression" / "libmv_tears_of_steel_440_71.npz")
    blocks = [("poses", data["camera_index"]), ("points", data["point_index"]), "lens"]
    poses = jf.Rotation.from_rotvec(data["cameras"][:, :3]), data["cameras"][:, 3:6]
    start = {"poses": poses, "points": data["points"], "lens": data["intrinsics"]}
    term = jf.Residuals(reproject, blocks, args=(data["observations"],))
    fit = jf.sparse_least_squares(term, start, fixed="lens").check()
    np.testing.assert_allclose(fit.cost, 5218.898679, rtol=2e-5)
    assert jf.sparse_least_squares(term, start).check().cost < fit.cost


@pytest.mark.parametrize(
    ("blocks", "options", "message"),
    [
        ([("h", [0, 1]), ("g", [1, 2])], {}, "names 'g'"),
        ([("h", [0, 1]), ("h", [1])], {}, "same rows"),
        ([("h", [0, 1]), "h"], {}, "both whole and by index"),
        ([("h", [0, 1]), ("h", [1.0, 2.0])], {}, "integers"),
        ("h", {}, "list of names"),
        ({"h": [0, 1]}, {}, "list of names"),
        ([("h", [0, 1]), ("h", [1, 2])], {"eliminate": "h"}, "eliminate"),
        ([("h", [0, 1]), ("h", [1, 2])], {"fixed": {"h": [0]}}, "booleans"),
        ([("h", [0, 1]), ("h", [1, 2])], {"fixed": {"h": [True, False]}}, "shape"),
        ([("h", [0, 1]), ("h", [1, 2])], {"fixed": "g"}, "lack"),
    ],
)
def test_wrong_arguments_are_named(blocks, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jf.sparse_least_squares(
            jf.Residuals(climb, blocks, args=([1, 2],)), {"h": [0, 0, 0]}, **options
        )


def test_blocks_too_wide_to_hold_are_refused():
    term = jf.Residuals(lambda x, y: x[0] - y, ["x"], args=(np.zeros(10**5),))
    with pytest.raises(ValueError, match="smaller blocks"):
        jf.sparse_least_squares(term, {"x": np.zeros(1000)})
