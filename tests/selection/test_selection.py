import functools

import jax
import numpy as np
import pytest
import scipy.stats

import jaxfit as jf

selection = jf.selection
ROWS = 20
RNG = np.random.default_rng(0)
A = RNG.normal(size=(ROWS, 3)).astype("f")
B = (A @ [2, -1, 0] + 1 + 0.5 * RNG.normal(size=ROWS)).astype("f")
ridge = functools.partial(jf.linear.ridge, strength=2.0, intercept=True)


def smoother(weights=1.0, strength=2.0):
    """The matrix that takes B to the predictions of `ridge`."""
    X = np.c_[A, np.ones(ROWS)]
    return X @ np.linalg.solve(X.T * weights @ X + strength * np.diag([1, 1, 1, 0]), X.T * weights)


def held_out_errors(held, weights=1.0, strength=2.0):
    return sum(out * (smoother(weights * ~out, strength) @ B - B) ** 2 for out in held)


def test_folds_hold_out_each_row_once():
    held = np.asarray(selection.k_fold(jax.random.key(0), 7, folds=3))
    assert held.sum(0).tolist() == [1] * 7
    assert sorted(held.sum(1)) == [2, 2, 3]


@pytest.mark.smoke
def test_cross_validation_against_a_loop_with_groups_weights_and_a_dead_row():
    groups, weights = np.arange(ROWS) % 5, np.arange(ROWS) % 3
    errors = held_out_errors(groups == np.arange(5)[:, None], weights)
    spoiled = np.where(weights[:, None] == 0, np.nan, A)
    score = selection.cross_validate(ridge, spoiled, B, folds=groups, weights=weights)
    assert score.ok
    repeated = np.repeat(errors, weights)
    np.testing.assert_allclose(score.value, repeated.mean(), rtol=1e-4)
    np.testing.assert_allclose(score.stderr, scipy.stats.sem(repeated), rtol=1e-4)


def test_a_fold_that_fails_is_not_ok():
    alone = np.arange(ROWS) == 0
    assert not selection.cross_validate(ridge, A, B, weights=alone).ok


def test_cross_validation_differentiates_in_the_strength():
    held = np.arange(ROWS) < 5

    def score(strength):
        fit = functools.partial(jf.linear.ridge, strength=strength, intercept=True)
        return selection.cross_validate(fit, A, B, folds=held).value

    errors = [held_out_errors([held], strength=s).sum() / 5 for s in (2, 2 + 1e-6)]
    value, slope = jax.jit(jax.value_and_grad(score))(2.0)
    np.testing.assert_allclose([value, slope], [errors[0], np.diff(errors)[0] / 1e-6], rtol=1e-3)


def test_leave_one_out_equals_refitting_even_for_a_plain_function():
    expected = held_out_errors(np.eye(ROWS, dtype=bool)).mean()
    np.testing.assert_allclose(selection.leave_one_out(ridge, A, B).value, expected, rtol=1e-4)
    hat = smoother().astype("f")
    plain = selection.leave_one_out(lambda x, y: hat @ y, A, B, predict=lambda fitted, x: fitted)
    np.testing.assert_allclose(plain.value, expected, rtol=1e-4)


def test_gcv_aic_and_bic_follow_their_definitions():
    residuals, size = smoother() @ B - B, np.trace(smoother())
    variance = np.mean(residuals**2)
    deviance = -2 * scipy.stats.norm(scale=variance**0.5).logpdf(residuals).sum()
    expected = (
        variance / (1 - size / ROWS) ** 2,
        deviance + 2 * size,
        deviance + np.log(ROWS) * size,
    )
    found = [score(ridge, A, B).value for score in (selection.gcv, selection.aic, selection.bic)]
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert not selection.bic(ridge, A, B, parameters=ROWS).ok


def test_select_finds_the_least_score_and_passes_over_failures():
    strengths = [0.01, 0.3, 10, 300]
    errors = [held_out_errors(np.eye(ROWS, dtype=bool), strength=s).mean() for s in strengths]
    chosen = selection.select(ridge, A, B, criterion="loo", strength=strengths)
    np.testing.assert_allclose(chosen.scores.value, errors, rtol=1e-4)
    assert chosen.index == np.argmin(errors)
    np.testing.assert_allclose(chosen.value, strengths[np.argmin(errors)])

    def failing(x, y, strength):
        fit = ridge(x, y, strength=strength)
        return fit.replace(status=np.int32(jf.Status.STALLED)) if strength < 100 else fit

    assert selection.select(failing, A, B, criterion="loo", strength=strengths).index == 3


def test_bias_and_variance_of_a_linear_smoother():
    hat, noise = smoother(strength=20.0).astype("f"), 0.5

    def sample(key):
        return A, B + noise * jax.random.normal(key, B.shape)

    decompose = functools.partial(selection.bias_variance, trials=4000, predict=lambda r, x: r)
    split = jax.jit(lambda key: decompose(key, lambda x, y: hat @ y, sample, A, B))(
        jax.random.key(0)
    )
    expected = np.mean((hat @ B - B) ** 2), noise**2 * np.sum(hat**2) / ROWS
    np.testing.assert_allclose([split.squared_bias, split.variance], expected, rtol=0.05)
    assert split.trials == 4000


def test_the_trade_off_of_ridge_has_its_corner_at_the_noise():
    gains = np.geomspace(1, 1e-4, 12)
    b, strengths = gains + 1e-2 * np.cos(np.arange(12) * 2), np.geomspace(1e-7, 1, 15)

    def fit(strength):
        cost = 0.5 * (strength * b**2 / (gains**2 + strength)).sum()
        return jf.Result(None, cost, np.int32(0), np.int32(0))

    curve = jax.jit(lambda s: selection.trade_off(fit, s))(strengths)
    x = gains * b / (gains**2 + strengths[:, None])
    np.testing.assert_allclose(curve.penalty, 0.5 * np.sum(x**2, 1), rtol=1e-3)
    np.testing.assert_allclose(curve.data, 0.5 * np.sum((gains * x - b) ** 2, 1), rtol=1e-3)
    assert 1e-5 < strengths[curve.corner] < 1e-2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: selection.cross_validate(ridge, A, B, folds=1), "`folds`"),
        (lambda: selection.cross_validate(ridge, A, B, folds=21), "`folds`"),
        (lambda: selection.cross_validate(ridge, A, B, folds=np.ones(3, bool)), "`folds`"),
        (lambda: selection.cross_validate(None, A, B), "`fit`"),
        (lambda: selection.gcv(lambda x, y: {"a": 1}, A, B), "predict="),
        (lambda: selection.gcv(ridge, A, B, predict=lambda fit, x: x), "`predict`"),
        (lambda: selection.select(ridge, A, B), "one option"),
        (lambda: selection.select(ridge, A, B, strength=1), "`strength`"),
        (lambda: selection.select(ridge, A, B, criterion="r2", strength=[1]), "`criterion`"),
        (lambda: selection.hold_out(jax.random.key(0), 9, fraction=1), "`fraction`"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_predictions_that_cannot_fit_are_refused():
    A, b = np.ones((10**5, 1)), np.ones(10**5)
    for folds in len(b), np.arange(len(b)):
        with pytest.raises(ValueError, match=r"above the limit of .*`leave_one_out`"):
            jf.selection.cross_validate(jf.linear.lstsq, A, b, folds=folds)
    with pytest.raises(ValueError, match="`trials` of 100,000 rows"):
        jf.selection.bias_variance(
            jax.random.key(0), jf.linear.lstsq, lambda _: (A, b), A, b, trials=10**6
        )
