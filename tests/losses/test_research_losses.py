"""Each research loss recovers a known truth on new rows, with one recipe for all of them."""

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import brentq
from scipy.special import expit

import jaxboost as jb
from objectives.crps import crps
from objectives.demographic_parity import demographic_parity
from objectives.label_proportions import label_proportions
from objectives.mixture_density import mixture_density
from objectives.newsvendor import newsvendor
from objectives.positive_unlabelled import positive_unlabelled
from objectives.r_learner import r_learner
from objectives.sharpe import sharpe
from objectives.von_mises import von_mises
from objectives.zero_inflated import zero_inflated

pytestmark = pytest.mark.slow


N = 8000
X = np.random.default_rng(0).uniform(-1, 1, (2 * N, 3))
A, B, C = X.T
TRAIN, NEW = slice(N), slice(N, None)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def learn(loss, y, group=None, **extras):
    """Predictions for the new rows."""
    model = jb.fit(
        loss,
        X[TRAIN],
        y[TRAIN],
        group=None if group is None else group[TRAIN],
        extras={name: values[TRAIN] for name, values in extras.items()},
        max_depth=3,
        verbose=0,
    )
    return model.predict(X[NEW])


def unexplained(estimate, truth):
    """The share of the truth's variance that the estimate misses. A constant scores 1 or more."""
    return np.mean((estimate - truth[NEW]) ** 2) / truth[NEW].var()


@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (5000, 1000), (0, 1e-3)])
def test_mixture_density_finds_both_modes_and_their_weights(rng, shift, scale):
    upper_share, lower, upper = expit(1.5 * A), B - 2, C + 2
    y = np.where(rng.random(2 * N) < upper_share, upper, lower) + rng.normal(0, 0.3, 2 * N)
    found = learn(mixture_density(2), shift + scale * y)
    weight, mean, deviation = np.take_along_axis(found, found[:, 1:2].argsort(), 2).swapaxes(0, 1)
    assert unexplained((mean[:, 0] - shift) / scale, lower) < 0.05
    assert unexplained((mean[:, 1] - shift) / scale, upper) < 0.05
    assert unexplained(weight[:, 1], upper_share) < 0.1
    assert np.median(deviation, axis=0) / scale == pytest.approx(0.3, rel=0.15)


def test_mixture_density_starts_from_both_modes_whatever_the_seed(rng):
    y = rng.choice([-2, 2], N) + B[TRAIN] + rng.normal(0, 0.3, N)
    for seed in range(0, 40, 4):
        params = {"n_estimators": 0, "max_depth": 3, "random_state": seed, "verbose": 0}
        start = jb.fit(mixture_density(2), X[TRAIN], y, **params).predict(X[:1])[0]
        assert np.sort(start[1]) == pytest.approx([-2, 2], abs=0.1)


def test_zero_inflated_tells_excess_zeros_from_a_low_rate(rng):
    excess, rate = expit(2 * A - 0.5), np.exp(1 + B)
    found = learn(zero_inflated, rng.poisson(rate) * (rng.random(2 * N) > excess))
    assert unexplained(found[:, 0], excess) < 0.1
    assert unexplained(found[:, 1], rate) < 0.05


@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (5000, 1000), (0, 1e-3)])
def test_crps_finds_the_mean_and_the_spread(rng, shift, scale):
    mean, deviation = shift + scale * 2 * np.sin(3 * A), scale * 0.5 * np.exp(B)
    found = learn(crps, rng.normal(mean, deviation))
    assert unexplained(found[:, 0], mean) < 0.05
    assert unexplained(found[:, 1], deviation) < 0.1


def test_von_mises_follows_a_direction_round_the_whole_circle(rng):
    direction, concentration = np.pi * A, 3 * np.exp(B / 2)
    found = learn(von_mises, rng.vonmises(direction, concentration))
    assert np.cos(found[:, 0] - direction[NEW]).mean() > 0.98
    assert np.median(found[:, 1] / concentration[NEW]) == pytest.approx(1, rel=0.15)
    assert np.corrcoef(found[:, 1], concentration[NEW])[0, 1] > 0.7


def test_newsvendor_orders_each_rows_critical_quantile(rng):
    demand = stats.norm(100 + 20 * A, 20)
    cost, critical = rng.uniform(1, 5, 2 * N), 0.5 + 0.4 * B
    order = learn(newsvendor, demand.rvs(random_state=rng), price=cost / (1 - critical), cost=cost)
    assert unexplained(order, demand.ppf(critical)) < 0.05


def test_r_learner_finds_the_effect_despite_confounding(rng):
    effect, baseline, propensity = 1 + np.sin(3 * A), 5 * B, expit(2 * B)
    treatment = rng.random(2 * N) < propensity
    y = baseline + effect * treatment + rng.normal(0, 0.5, 2 * N)
    outcome = baseline + effect * propensity
    found = learn(r_learner, y, treatment=treatment, outcome=outcome, propensity=propensity)
    assert unexplained(found, effect) < 0.1


def test_label_proportions_classifies_rows_from_their_groups_shares(rng):
    probability = expit(6 * A + 3 * B)
    label = rng.random(2 * N) < probability
    group = np.concatenate([rng.permutation(N) // 8, (N + np.arange(N)) // 8])
    group[TRAIN] = np.where(group[TRAIN] < 100, group[TRAIN] // 2 * 2, group[TRAIN])  # two sizes
    share = np.bincount(group, label)[group] / np.bincount(group)[group]
    assert unexplained(learn(label_proportions, share, group), probability) < 0.1


def test_demographic_parity_finds_the_best_trade_of_accuracy_for_parity(rng):
    probability, protected_share, strength = expit(2 * A + 3 * B), stats.norm.cdf(A / 0.3), 20.0
    y, protected = rng.random((2, 2 * N)) < [probability, protected_share]
    contrast = 4 * protected_share - 2  # half are protected, so the gap is the mean of p · contrast

    def optimum(gap):
        """Solve p − probability + pull · p (1 − p) = 0, where the population loss is level."""
        pull = 2 * strength * gap * contrast
        return 2 * probability / (1 + pull + np.sqrt((1 + pull) ** 2 - 4 * pull * probability))

    gap = brentq(lambda gap: np.mean(optimum(gap) * contrast) - gap, 0, 1)
    found = learn(demographic_parity(strength), y, protected=protected)
    assert np.mean(found * contrast[NEW]) == pytest.approx(gap, abs=0.015)
    assert unexplained(found, optimum(gap)) < 0.05 < unexplained(probability[NEW], optimum(gap))


def test_positive_unlabelled_finds_the_probability_with_no_negative_label(rng):
    probability = expit(5 * A + 2 * B - 1)
    # The labelled rows are drawn from the positives, and the others from the whole population.
    rows = np.concatenate(
        [
            rng.choice(N, N // 4, p=probability[TRAIN] / probability[TRAIN].sum()),
            np.arange(N // 4, N),
        ]
    )
    loss = positive_unlabelled(probability.mean())
    model = jb.fit(loss, X[rows], np.arange(N) < N // 4, max_depth=3, verbose=0)
    assert unexplained(model.predict(X[NEW]), probability) < 0.1


@pytest.mark.parametrize("drift", [0, 0.003])
def test_sharpe_sizes_positions_by_both_return_and_risk(rng, drift):
    mean, risk = drift + 0.01 * A, 0.02 * np.exp(1.5 * B)

    def ratio(position):
        """The Sharpe ratio in expectation, which has no sampling noise."""
        profit = np.mean(position * mean[NEW])
        return profit / np.sqrt(np.mean(position**2 * (mean**2 + risk**2)[NEW]) - profit**2)

    best = ratio((mean / (mean**2 + risk**2))[NEW])
    found = ratio(learn(sharpe, rng.normal(mean, risk)))
    assert found > 0.9 * best > ratio(mean[NEW])
