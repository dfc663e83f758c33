"""Losses that see a group, or all the rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from jaxboost.objective.bind import size_classes
from tests.support.plain import CONSTANT, X_NEW, N, X, fit, noise, rms

GROUP = np.random.default_rng(1).permutation(N) // 10


def correlation(pred, y):
    return -jnp.corrcoef(pred, y)[0, 1]


def sharpe(pred, y):
    returns = jnp.tanh(pred) * y
    return -returns.mean() / returns.std()


@pytest.mark.parametrize("fn", [correlation, sharpe])
def test_a_ratio_trains_without_init(fn):
    y, y_new = X[:, 0] + 0.3 * noise(1), X_NEW[:, 0] + 0.3 * noise(2)
    model = fit(jb.Loss(fn, scope="all"), X, y, evals={"valid": (X_NEW, y_new)}, n_estimators=50)
    reached = float(fn(model.predict(X_NEW), y_new))
    assert reached < 0.9 * fn(X_NEW[:, 0], y_new)
    assert model.history["valid"]["loss"][-1] == pytest.approx(reached, rel=1e-3)


def test_one_huge_group_does_not_inflate_the_small_ones():
    def within(pred, y, mask):
        residual = pred - y
        return jnp.sum((residual - jnp.mean(residual, where=mask)) ** 2, where=mask)

    rng, n = np.random.default_rng(1), 100_000
    group = rng.permutation(np.maximum(np.arange(n) - n // 2, 0) // 4)
    assert sum(rows.size for rows, *_ in size_classes(group)) < 2 * n
    features = rng.uniform(-1, 1, (n, 3))
    y = features[:, 0] + 10 * rng.normal(size=n)[group]
    model = fit(jb.Loss(within, scope="group"), features, y, group=group, n_estimators=40)
    assert np.std(model.predict(X_NEW) - X_NEW[:, 0]) < 0.05


def test_groups_of_one_size_are_not_lengthened():
    ((rows, mask, real),) = size_classes(np.arange(N) // 25)
    assert mask.all() and (rows[real].ravel() == np.arange(N)).all()


def weighted_set(pred, y, weight):
    return jnp.average((pred - y) ** 2, weights=weight)


def weighted_group(pred, y, mask, weight):
    return jnp.sum(weight * (pred - y) ** 2, where=mask)


@pytest.mark.parametrize(("fn", "scope"), [(weighted_set, "all"), (weighted_group, "group")])
def test_weights_reach_a_loss_that_names_them(fn, scope):
    y = np.arange(N) % 2
    for start in (None, 0):
        options = {"weight": 1 + 8 * y, "group": GROUP, "base_score": start}
        model = fit(jb.Loss(fn, scope=scope), CONSTANT, y, **options)
        np.testing.assert_allclose(model.predict(CONSTANT), 0.9, atol=2e-3)


@pytest.mark.parametrize("scope", ["all", "group"])
def test_weights_are_refused_by_a_loss_that_does_not(scope):
    loss = jb.Loss(lambda pred, y, mask=None: jnp.mean((pred - y) ** 2), scope=scope)
    with pytest.raises(ValueError, match="Add a `weight` argument"):
        fit(loss, X, X[:, 0], weight=np.ones(N), group=GROUP)


def test_subsample_draws_whole_groups():
    # Each group's targets cancel, so only a part of a group could move the score.
    y = 100 * noise()
    y -= np.bincount(GROUP, y)[GROUP] / 10
    options = {"subsample": 0.3, "n_estimators": 10, "learning_rate": 1}
    assert rms(fit("squared", CONSTANT, y, group=GROUP, **options).predict(X)) < 1e-3
    shifted = y + 100 * noise(2)[GROUP]
    drawn = fit("squared", CONSTANT, shifted, group=GROUP, **options).predict(X)
    assert rms(drawn - shifted.mean()) > 0.1


def test_a_group_loss_with_several_outputs():
    def centred(pred, y, mask):
        residual = pred - y
        mean = jnp.mean(residual, axis=0, where=mask[:, None])
        return jnp.sum(jax.nn.softplus(residual - mean), where=mask[:, None])

    y = X[:, :2] + 10 * noise(1, 2)[GROUP]
    model = fit(jb.Loss(centred, 2, scope="group"), X, y, group=GROUP)
    assert np.std(model.predict(X_NEW) - X_NEW[:, :2], axis=0).max() < 0.1
