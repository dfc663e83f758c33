"""Constraints hold everywhere, whatever the loss and however the leaves are solved."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxboost as jb
from tests.support.naive import paths, trees

N = 500


def pinball(level):
    return lambda pred, y: jnp.maximum(level * (y - pred), (1 - level) * (pred - y))


def absolute(pred, y):
    return jnp.abs(pred - y)


def normal(pred, y):
    return pred[1] + ((y - pred[0]) * jnp.exp(-pred[1])) ** 2 / 2


def wavy(seed, trend):
    """A target that follows `trend` on the whole, and runs against it in places."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (N, 4))
    y = X @ trend + np.sin(7 * X).sum(axis=1) / 2 + X[:, 0] * X[:, 3]
    y += rng.normal(size=N) * np.exp(np.sin(4 * X[:, 0]) + X[:, 1] / 2) / 4
    X[rng.random(X.shape) < 0.05] = np.nan
    return X, y


def rises(model, X, feature):
    """The change in raw score from each point of a fine grid to the next, for some rows."""
    grid = np.repeat(X[:40, None], 300, axis=1)
    grid[:, :, feature] = np.linspace(-1.1, 1.1, 300)
    return np.diff(model.predict_raw(grid.reshape(-1, 4)).reshape(40, 300, -1), axis=1)


@pytest.mark.parametrize(
    ("loss", "params"),
    [
        pytest.param(pinball(0.9), {}, id="pinball"),
        pytest.param(absolute, {}, id="absolute"),
        pytest.param(absolute, {"step": "gradient", "subsample": 0.6}, id="gradient"),
        pytest.param(
            "squared",
            {"step": "newton", "tree_method": "exact", "gamma": 1.0, "max_delta_step": 0.5},
            id="pruned",
        ),
        pytest.param(
            lambda pred, y: jnp.log1p((pred - y) ** 2),
            {"grow_policy": "lossguide", "max_leaves": 12, "tree_method": "approx", "max_bin": 32},
            id="cauchy",
        ),
    ],
)
def test_scores_are_monotone(loss, params):
    for seed in range(5):
        signs = np.random.default_rng(seed).permutation([1, 1, -1, 0])
        X, y = wavy(seed, signs)
        model = jb.fit(
            loss,
            X,
            y,
            monotone_constraints=signs,
            learning_rate=0.3,
            n_estimators=30,
            verbose=0,
            **params,
        )
        for feature, sign in enumerate(signs):
            change = rises(model, X, feature)
            if sign:
                assert (sign * change).min() >= 0
                assert (sign * change).sum(axis=1).mean() > 0.5
            else:
                assert change.min() < 0 < change.max()


@pytest.mark.parametrize("kernels", ["numba", "xla"])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("when_missing", [-3.0, 0.5, 3.0])
def test_missing_values_are_outside_the_order(kernels, sign, when_missing):
    x = np.tile([0, 1, np.nan], 50)[:, None]
    y = np.nan_to_num(sign * x[:, 0], nan=when_missing)
    model = jb.fit(absolute, x, y, monotone_constraints=[sign], kernels=kernels, verbose=0)
    np.testing.assert_allclose(model.predict(x), y, atol=0.01)


@pytest.mark.parametrize("multi_strategy", ["multi_output_tree", "one_output_per_tree"])
def test_each_output_has_its_own_direction(multi_strategy):
    for seed in range(5):
        X, y = wavy(seed, [1, 0, -1, 0])
        model = jb.fit(
            jb.Loss(normal, n_outputs=2),
            X,
            y,
            monotone_constraints={0: [1, 0], 1: [0, 1], 2: -1},
            multi_strategy=multi_strategy,
            n_estimators=40,
            verbose=0,
        )
        first, second, third = (rises(model, X, feature) for feature in range(3))
        assert first[..., 0].min() == 0 < first[..., 0].max()
        assert second[..., 1].min() == 0 < second[..., 1].max()
        assert first[..., 1].min() < 0
        assert second[..., 0].min() < 0
        assert third.min() < 0 == third.max()


@pytest.mark.parametrize(
    ("loss", "params"),
    [
        (absolute, {}),
        (jb.Loss(normal, n_outputs=2), {"grow_policy": "lossguide", "max_leaves": 20}),
    ],
)
def test_features_meet_only_within_a_list(loss, params):
    for seed in range(5):
        X, y = wavy(seed, np.ones(4))
        a, b, c, alone = np.random.default_rng(seed).permutation(4).tolist()
        table = pd.DataFrame(X, columns=list("wxyz"))
        lists = [[a, b], list(table.columns[[b, c]])]
        model = jb.fit(
            loss, table, y, interaction_constraints=lists, n_estimators=60, verbose=0, **params
        )
        met = {frozenset(path) for tree in trees(model) for path in paths(tree)}
        assert all(group <= {a, b} or group <= {b, c} or group == {alone} for group in met)
        assert met >= {frozenset(group) for group in ([a, b], [b, c], [alone])}


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"monotone_constraints": [1]}, "each of X's 2 columns"),
        ({"monotone_constraints": {"age": 2}}, "must be 1, -1 or 0"),
        ({"monotone_constraints": {"age": [1, 0]}}, "one for each output"),
        ({"monotone_constraints": {"aeg": 1}}, "Did you mean 'age'"),
        ({"monotone_constraints": {"town": 1}}, "categorical"),
        ({"interaction_constraints": [0, 1]}, "lists of columns"),
        ({"interaction_constraints": [[0, 2]]}, "interaction_constraints: .* position 2"),
    ],
)
def test_bad_constraints_are_named(params, message):
    table = pd.DataFrame({"age": [1, 2, 3], "town": list("aba")})
    with pytest.raises(ValueError, match=message):
        jb.fit(absolute, table, [1.0, 2.0, 3.0], verbose=0, **params)
