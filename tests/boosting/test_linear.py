"""The linear booster against the optima that other solvers find."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, special
from sklearn import linear_model

import jaxboost as jb

N, F = 400, 8
rng = np.random.default_rng(0)
Z = 0.95 * rng.normal(size=(N, 1)) + 0.3 * rng.normal(size=(N, F))  # correlations of 0.9
SCALES = np.logspace(-1, 2, F)
X = (Z + 3) * SCALES
SIGNAL = Z @ [2, -1, 0, 0, 1, 0, -1.5, 0]
Y = SIGNAL + 0.5 * rng.normal(size=N)
WEIGHT = rng.uniform(0.2, 3, N)


def squared(pred, y):
    return (pred - y) ** 2 / 2


def fit(*args, **params):
    return jb.fit(*args, **{"booster": "gblinear", "learning_rate": 0.5, "verbose": 0} | params)


def assert_same_coef(model, rival, atol=1e-3):
    assert_allclose(model.coef * SCALES, np.squeeze(rival.coef_) * SCALES, atol=atol)


def test_defaults_reach_least_squares():
    model = jb.fit(squared, X, Y, booster="gblinear", verbose=0)
    rival = linear_model.LinearRegression().fit(X, Y)
    assert_same_coef(model, rival, atol=1e-2)
    assert_allclose(model.predict(X), rival.predict(X), atol=5e-3)
    assert_allclose(model.predict(X), model.base_score + X @ model.coef, atol=1e-9)


def test_weighted_ridge():
    rival = linear_model.Ridge(0.3 * WEIGHT.sum()).fit(X, Y, WEIGHT)
    assert_same_coef(fit(squared, X, Y, weight=WEIGHT, reg_lambda=0.3), rival)


@pytest.mark.parametrize("rate", [0.3, 1])
@pytest.mark.parametrize(("l1", "l2"), [(0.05, 0), (0.3, 0.1), (3, 0)])
def test_elastic_net_has_the_same_zeros(l1, l2, rate):
    rival = linear_model.ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), tol=1e-12, max_iter=100_000)
    model = fit(squared, X, Y, reg_alpha=l1, reg_lambda=l2, learning_rate=rate)
    assert_same_coef(model, rival.fit(X, Y))
    assert (rival.coef_ == 0).any()
    assert_array_equal(model.coef == 0, rival.coef_ == 0)


@pytest.mark.filterwarnings("ignore:.*gblinear. is deprecated")
def test_penalties_and_missing_values_mean_what_they_do_in_xgboost():
    holes = np.where(np.random.default_rng(1).random(Z.shape) < 0.2, np.nan, Z)
    penalties = {"reg_alpha": 0.05, "reg_lambda": 0.2}
    rival = xgboost.XGBRegressor(booster="gblinear", n_estimators=300, n_jobs=1, **penalties)
    rival.fit(holes, Y, sample_weight=WEIGHT)
    model = fit(squared, holes, Y, weight=WEIGHT, **penalties)
    assert_allclose(model.predict(holes), rival.predict(holes), atol=1e-3)


@pytest.mark.filterwarnings("ignore:.C. was deprecated")  # scikit-learn 1.9 has no alpha
@pytest.mark.parametrize("classes", [2, 3])
def test_logistic_regression(classes):
    y = np.digitize(Y, np.quantile(Y, np.arange(1, classes) / classes))
    model = fit("logistic" if classes == 2 else "softmax", X, y, reg_lambda=0.01, n_estimators=200)
    rival = linear_model.LogisticRegression(C=1 / (0.01 * N), solver="newton-cholesky", tol=1e-10)
    expected = rival.fit(X, y).predict_proba(X)
    assert_allclose(model.predict(X), expected[:, 1] if classes == 2 else expected, atol=1e-3)


def test_kinked_loss_reaches_the_linear_programme():
    def pinball(pred, y):
        return jnp.maximum(0.8 * (y - pred), 0.2 * (pred - y))

    rival = linear_model.QuantileRegressor(quantile=0.8, alpha=0).fit(X, Y)
    reached = pinball(fit(pinball, X, Y, n_estimators=200).predict(X), Y).mean()
    assert float(reached) == pytest.approx(float(pinball(rival.predict(X), Y).mean()), rel=2e-3)


def test_coupled_loss():
    def listwise(pred, y):
        return -(y * jax.nn.log_softmax(pred)).sum()

    def objective(coef):
        return -(target * special.log_softmax(Z @ coef)).sum() + 0.05 * coef @ coef

    target = special.softmax(Y)
    model = fit(jb.Loss(listwise, scope="all"), Z, target, reg_lambda=0.1)
    assert_allclose(model.coef, optimize.minimize(objective, np.zeros(F)).x, atol=1e-3)


def test_sparse_timestamps_and_constant_columns():
    cells = np.where(np.random.default_rng(2).random(X.shape) < 0.6, 0, X)
    cells[:, 0], cells[:, 1], cells[:, 2] = 1.7e9 + 30 * Z[:, 0], 0.1, 0
    plain = np.column_stack([Z[:, 0], cells[:, 3:]])
    expected = linear_model.LinearRegression().fit(plain, Y).predict(plain)
    for features in (cells, sparse.csc_array(cells)):
        model = fit(squared, features, Y, evals={"same": (features, Y)})
        assert_allclose(model.predict(features), expected, atol=1e-3)
        assert_array_equal(model.coef[1:3], 0)
        assert model.history["same"]["loss"][-1] == pytest.approx(squared(expected, Y).mean(), 1e-4)


def test_lasso_with_more_sparse_columns_than_rows():
    wide = sparse.random_array((N, 1000), density=0.02, rng=0, format="csr")
    y = wide[:, :50].sum(axis=1) + 0.1 * Y
    rival = linear_model.Lasso(1e-3, tol=1e-10, max_iter=100_000).fit(wide, y)
    assert_allclose(fit(squared, wide, y, reg_alpha=1e-3).coef, rival.coef_, atol=1e-3)


def test_early_stopping_callbacks_and_the_file(tmp_path):
    seen, target = [], (Y + Y.mean()) / 2  # halfway along the path
    model = fit(
        squared,
        X,
        Y,
        learning_rate=0.1,
        evals={"valid": (X, target)},
        early_stopping_rounds=5,
        callbacks=lambda progress: seen.append(progress.model.predict(X)),
    )
    losses = squared(np.array(seen), target).mean(axis=1)
    best_so_far = np.minimum.accumulate(model.history["valid"]["loss"])
    assert_allclose(best_so_far, losses, rtol=1e-4)
    assert model.best_iteration == losses.argmin() == model.n_rounds - 6
    model.save(tmp_path / "model")
    assert_array_equal(jb.load(tmp_path / "model").predict(X), seen[model.best_iteration])


def test_continuing_on_other_rows_penalises_the_whole_coefficients():
    first = fit(squared, X + SCALES, -Y, n_estimators=5)
    same = fit(squared, X, Y, init_model=first, n_estimators=0)
    assert_allclose(same.predict(X), first.predict(X), atol=1e-5)
    model = fit(squared, X, Y, init_model=first, reg_lambda=0.3)
    assert model.n_rounds == 105
    assert_allclose(model.predict(X), linear_model.Ridge(0.3 * N).fit(X, Y).predict(X), atol=1e-3)


def test_jit_vmap_and_grad_match_the_closed_form():
    def boosted(l2, weight, features):
        return fit(squared, features, Y, weight=weight, reg_lambda=l2).predict(Z[:3]).sum()

    def solved(l2, weight, features):
        design, share = jnp.column_stack([features, jnp.ones(N)]), weight / weight.sum()
        gram = design.T * share @ design + l2 * jnp.diag(jnp.arange(F + 1) < F)
        coef = jnp.linalg.solve(gram, design.T * share @ Y)
        return (Z[:3] @ coef[:-1] + coef[-1]).sum()

    got, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(fn, (0, 1, 2)), (0, None, None)))(
            jnp.array([0.02, 0.5]), WEIGHT, Z
        )
        for fn in (boosted, solved)
    )
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, atol=2e-3 * np.abs(b).max())


@pytest.mark.parametrize(
    "params", [{"max_depth": 3}, {"subsample": 0.5}, {"monotone_constraints": np.ones(F, int)}]
)
def test_tree_parameters_are_refused(params):
    with pytest.raises(ValueError, match=f"{next(iter(params))} applies only to trees"):
        fit(squared, X, Y, **params)


def test_what_a_line_cannot_do_is_refused():
    with pytest.raises(ValueError, match="'town' is categorical"):
        fit(squared, pd.DataFrame({"town": ["a", "b"]}), [0, 1])
    for form in (np.array, sparse.csr_array):
        with pytest.raises(ValueError, match="infinite in row 1, column 0"):
            fit(squared, form([[1, 0], [np.inf, 2]]), [0, 1])
    model = fit(squared, X, Y, n_estimators=2)
    with pytest.raises(ValueError, match="n_rounds needs trees"):
        model.predict(X, n_rounds=1)
    with pytest.raises(ValueError, match="apply needs trees"):
        model.apply(X)
    with pytest.raises(ValueError, match="init_model has booster='gblinear'"):
        jb.fit(squared, X, Y, init_model=model)


@pytest.mark.parametrize("coef", [np.zeros((1, F + 1)), np.full((1, F), np.nan)])
def test_damaged_coefficients_are_refused(coef, tmp_path):
    path = tmp_path / "model.npz"
    fit(squared, X, Y, n_estimators=2).save(path)
    with np.load(path) as file:
        arrays = dict(file)
    np.savez(path, **arrays | {"coef": coef})
    with pytest.raises(ValueError, match="'coef'"):
        jb.load(path)
