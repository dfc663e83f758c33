"""Built-in losses against SciPy, scikit-learn and naive loops."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics as sk

from jaxboost import losses
from jaxboost.losses import BUILT_IN
from jaxboost.losses.links import LINKS

N = 12
rng = np.random.default_rng(0)
RAW = rng.normal(size=(N, 9))
PRED, REAL = RAW[:, 0], 3 * rng.normal(size=N)
COUNT, BINARY, LABEL = rng.poisson(2, N) * 1.0, np.arange(N) % 2.0, np.arange(N) % 3.0
WEIGHT = rng.uniform(0.5, 2, N) * (np.arange(N) != 4)
INTERVALS = np.array([[2, 2], [1, 3], [0, 2], [2, np.inf], [0, np.inf], [5, 5.001]] * 2)
close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def each(metric, **settings):
    return lambda p, y: [metric([b], [a], **settings) for a, b in zip(p, y, strict=True)]


def half_deviance(power):
    return lambda p, y: np.divide(each(sk.mean_tweedie_deviance, power=power)(p, y), 2)


def cross_entropy(p, y):
    return -stats.bernoulli.logpmf(y, p).reshape(N, -1).sum(axis=1)


def class_entropy(p, y):
    close(p.sum(axis=1), 1)
    return -np.log(p[np.arange(N), y.astype(int)])


def covariance(p):
    correlation = np.eye(3)
    correlation[np.tril_indices(3, -1)] = correlation.T[np.tril_indices(3, -1)] = p[6:]
    return correlation * np.outer(p[3:6], p[3:6])


def censored(family):
    def reference(p, y):
        time, (lower, upper) = family(scale=p), y.T
        return -np.log(
            np.where(lower == upper, time.pdf(upper.clip(max=9)), time.sf(lower) - time.sf(upper))
        )

    return reference


# Each reference takes the prediction, so it tests the link as well.
ROW_LOSSES = {
    "squared": (losses.squared, RAW[:, 7:], lambda p, y: ((p - y) ** 2).sum(axis=1) / 2),
    "absolute": (losses.absolute, REAL, lambda p, y: abs(p - y)),
    "huber": (losses.huber(2), REAL, lambda p, y: special.huber(2, p - y)),
    "pseudo_huber": (losses.pseudo_huber(2), REAL, lambda p, y: special.pseudo_huber(2, p - y)),
    "log_cosh": (losses.log_cosh, REAL, lambda p, y: np.log(np.cosh(p - y))),
    "quantile": (losses.quantile(0.9), REAL, each(sk.mean_pinball_loss, alpha=0.9)),
    "expectile": (losses.expectile(0.9), REAL, lambda p, y: abs(0.9 - (y < p)) * (p - y) ** 2),
    "logistic": (losses.logistic, BINARY, cross_entropy),
    "exponential": (losses.exponential, BINARY, lambda p, y: (p / (1 - p)) ** (0.5 - y)),
    "focal 0": (losses.focal(0), BINARY, cross_entropy),
    "focal": (
        losses.focal(0.5, alpha=0.25),
        BINARY,
        lambda p, y: (0.75 - y / 2) * abs(y - p) ** 0.5 * cross_entropy(p, y),
    ),
    "softmax": (losses.softmax, LABEL, class_entropy),
    "ordinal": (losses.ordinal, LABEL, class_entropy),
    "multilabel": (losses.multilabel, (RAW[:, 6:] > 0) * 1.0, cross_entropy),
    "poisson": (losses.poisson, COUNT, half_deviance(1)),
    "gamma": (losses.gamma, COUNT + 0.5, half_deviance(2)),
    "tweedie": (losses.tweedie(1.3), COUNT, half_deviance(1.3)),
    "negative_binomial": (
        losses.negative_binomial,
        COUNT,
        lambda p, y: -stats.nbinom.logpmf(y, 1 / p[:, 1], 1 / (1 + p[:, 0] * p[:, 1])),
    ),
    "normal": (losses.normal, REAL, lambda p, y: -stats.norm.logpdf(y, *p.T)),
    "student_t": (losses.student_t, REAL, lambda p, y: -stats.t.logpdf(y, p[:, 2], *p.T[:2])),
    "multivariate_normal": (
        losses.multivariate_normal,
        RAW[::-1, :3],
        each(lambda y, p: -stats.multivariate_normal.logpdf(y[0], p[0][:3], covariance(p[0]))),
    ),
    "aft normal": (losses.aft("normal", 0.5), INTERVALS, censored(partial(stats.lognorm, 0.5))),
    "aft logistic": (losses.aft("logistic", 0.5), INTERVALS, censored(partial(stats.fisk, 2))),
    "aft extreme": (losses.aft("extreme", 2), INTERVALS, censored(partial(stats.weibull_min, 0.5))),
}


@pytest.mark.parametrize("name", ROW_LOSSES)
def test_value_link_and_saturation(name):
    loss, y, reference = ROW_LOSSES[name]
    assert loss.check
    loss.check(y)
    k = loss.n_outputs(y) if callable(loss.n_outputs) else loss.n_outputs
    pred = PRED if k is None else RAW[:, :k]

    @jax.jit
    @jax.vmap
    def evaluate(pred, y):
        value, gradient = jax.value_and_grad(loss.fn)(pred, y)
        hessian = jax.hessian(loss.curvature or loss.fn)(pred, y)
        return loss.link(pred) if loss.link else pred, value, gradient, hessian

    prediction, value, *_ = evaluate(pred, y)
    close(value, reference(np.asarray(prediction, float), y))
    # With two scales e^80 apart, the true Hessian is itself too large for float32.
    for scale in (0, 5) if name == "multivariate_normal" else (0, 30, 1000):
        for result in evaluate(scale * pred, y)[1:]:
            assert np.isfinite(result).all()
    with jax.enable_x64():
        for dtype in (np.float32, np.float64):
            jax.eval_shape(evaluate, pred.astype(dtype), y.astype(np.float32))


def test_derivatives_at_zero():
    for loss, y, gradient, hessian in [
        (losses.logistic, 1.0, -0.5, 0.25),
        (losses.log_cosh, 0.0, 0, 1),
        (losses.pseudo_huber(), 0.0, 0, 1),
        (losses.absolute, 0.0, 0, 0),
    ]:
        found = jax.jit(jax.value_and_grad(jax.grad(loss.fn)))(0.0, y)
        close(found, [gradient, hessian])


def test_multi_quantile_scales_and_never_crosses():
    loss, pred = losses.multi_quantile([0.1, 0.5, 0.9]), jnp.array([2.0, -1.0, 0.0])
    close(loss(1e4 * pred, 1e4), 1e4 * (0.9 * 1 + 0.5 * 2 + 0.9 * 1) / 3)
    close(LINKS["ascending"](pred), [-1, 0, 2])
    assert loss.link is LINKS["ascending"]


def expected_hessian(loss, pred, **extras):
    return jax.jit(jax.hessian(loss.curvature))(jnp.array(pred), jnp.zeros(()), **extras)


def test_expected_hessian_is_the_fisher_information():
    close(expected_hessian(losses.normal, [3.0, np.log(2)]), np.diag([1 / 4, 2]))
    for raw in (-4.0, 0.0, 2.0, 5.0):
        share = special.expit(raw - 3)
        df, slope = 1 + 99 * share, 99 * share * (1 - share)
        trigammas = special.polygamma(1, df / 2) - special.polygamma(1, (df + 1) / 2)
        of_df = trigammas / 4 - (df + 5) / (2 * df * (df + 1) * (df + 3))
        fisher = [(df + 1) / (df + 3), 2 * df / (df + 3), of_df * slope**2]
        close(np.diag(expected_hessian(losses.student_t, [0.0, 0.0, raw])), fisher, rtol=0.1)


def test_multivariate_normal_samples_and_curvature():
    loss, pred = losses.multivariate_normal, RAW[0]
    assert loss.link and loss.curvature
    prediction = np.asarray(jax.jit(loss.link)(pred))
    draws = jax.jit(lambda p: loss.sample(p, 20_000))(prediction[None])[0]
    close(np.cov(draws.T), covariance(prediction), rtol=0.05, atol=0.05)
    hessian = jax.jit(jax.hessian(loss.curvature))(pred, draws[0])
    close(hessian[:3, :3], np.linalg.inv(covariance(prediction)))
    close(hessian[3:6, 3:6], 2 * np.eye(3))


def test_quantiles():
    levels, prediction = [0.05, 0.6], np.array([[1.0, 2.0, 3.0], [5.0, 0.5, 30.0]])
    location, scale, df = prediction.T[:, :, None]
    found = losses.normal.quantile(prediction[:, :2], levels)
    assert isinstance(found, np.ndarray)
    close(found, stats.norm.ppf(levels, location, scale))
    close(losses.student_t.quantile(prediction, levels), stats.t.ppf(levels, df, location, scale))
    with pytest.raises(ValueError, match="level"):
        losses.normal.quantile(prediction, 95)


def test_likelihood_from_a_sampler_with_an_extra():
    loss = losses.likelihood(
        lambda pred, y, noise: jax.scipy.stats.norm.logpdf(y, pred, noise),
        lambda prediction, key, noise: prediction + noise * jax.random.normal(key),
    )
    assert list(inspect.signature(loss.fn).parameters) == ["pred", "y", "noise"]
    close(expected_hessian(loss, 1.0, noise=2.0), 1 / 4)
    close(loss.quantile([1.0], 0.9, noise=[2.0]), [stats.norm.ppf(0.9, 1, 2)], rtol=0.05)


def test_likelihood_from_numpyro():
    dist = pytest.importorskip("numpyro.distributions")
    loss = losses.likelihood(lambda p: dist.LogNormal(p[0], jnp.exp(p[1])), n_outputs=2)
    close(jax.jit(loss.fn)(jnp.zeros(2), 3.0), -stats.lognorm.logpdf(3, 1))
    close(expected_hessian(loss, [0.0, 0.0]), np.diag([1, 2]), atol=1e-3)
    coin = losses.likelihood(dist.BernoulliLogits)
    close(expected_hessian(coin, 0.0), 0.25)


def test_cox_matches_its_risk_sets_and_ignores_row_order():
    y, strata = np.column_stack([COUNT, LABEL > 0]), BINARY
    evaluate = jax.jit(jax.value_and_grad(losses.cox.fn))

    def naive(pred):
        at_risk = (COUNT[:, None] <= COUNT) & (strata[:, None] == strata)
        log_total = special.logsumexp(
            pred + 0 * at_risk, b=at_risk * WEIGHT / WEIGHT.mean(), axis=1
        )
        return np.average((log_total - pred)[WEIGHT > 0], weights=(WEIGHT * y[:, 1])[WEIGHT > 0])

    for pred in (PRED, 500 * PRED):
        value, gradient = evaluate(pred, y, WEIGHT, strata)
        close(value, naive(pred))
        close(gradient, [(naive(pred + e) - naive(pred - e)) / 2e-4 for e in 1e-4 * np.eye(N)])
        close(evaluate(pred[::-1], y[::-1], WEIGHT[::-1], strata[::-1])[1], gradient[::-1])
    value, gradient = evaluate(PRED, y * [1, 0], WEIGHT, strata)
    assert value == 0 and not gradient.any()


def test_survival_curves():
    y = [[1, 1], [2, 0], [3, 1], [3, 1]]
    curves = losses.survival_curves([1, 2], [0, 1, 5], train_prediction=[2, 1, 1, 1], train_y=y)
    close(curves, np.exp(-np.outer([1, 2], [0, 1 / 5, 1 / 5 + 2 / 2])))


def test_ranking_values_ignore_padding():
    mask, weight = np.arange(N) < 9, np.full(N, 2.0)
    pred, y = np.round(PRED[mask]), LABEL[mask]
    expected = {
        losses.pairwise: np.logaddexp(0, pred - pred[:, None])[y[:, None] > y].mean(),
        losses.listwise: -y @ special.log_softmax(pred) / y.sum(),
        losses.lambdarank: 1 - sk.ndcg_score([2**y - 1], [pred]),
    }
    for loss, value in expected.items():
        evaluate = jax.jit(jax.value_and_grad(loss.fn))
        found, gradient = evaluate(np.round(PRED), LABEL, mask, weight)
        close(found, 2 * value)
        assert not gradient[~mask].any()
        at_start = evaluate(0 * PRED, LABEL, mask, weight)[1][mask]
        assert at_start[y == 2].max() < 0 < at_start[y == 0].min()
        assert np.isfinite(evaluate(1000 * PRED, LABEL, mask, weight)[1]).all()
        for labels, weights in [(0 * LABEL, weight), (LABEL, 0 * weight)]:
            found, gradient = evaluate(PRED, labels, mask, weights)
            assert found == 0 and not gradient.any()


@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (16, 2), (-500, 40)])
def test_lambdarank_pulls_as_a_loop_over_pairs_does(centre, spread):
    n, own = 50, np.random.default_rng(1)
    pred = np.sort(own.normal(centre, spread, n).astype(np.float32))[::-1].astype(float)
    y, weight = own.integers(0, 4, n) * 1.0, own.uniform(0.5, 2, n)
    worth = np.where(np.arange(n) < 32, 1 / np.log2(np.arange(n) + 2), 0)
    gains = (2**y - 1) / (np.sort(2**y - 1)[::-1] @ worth)
    expected, total = np.zeros(n), 0
    for good, bad in np.argwhere(y[:, None] > y):
        swap = (gains[good] - gains[bad]) * abs(worth[good] - worth[bad])
        pull = swap / (0.01 + abs(pred[good] - pred[bad])) * special.expit(pred[bad] - pred[good])
        expected[[good, bad]] += np.array([-pull, pull]) * (weight[good] + weight[bad]) / 2
        total += 2 * pull
    order = own.permutation(n)
    found = jax.jit(jax.grad(losses.lambdarank.fn))(pred[order], y[order], y >= 0, weight[order])
    close(found, expected[order] * np.log2(1 + total) / total, atol=1e-6)


def test_lambdarank_keeps_the_faint_pull_of_a_pair_far_in_order():
    pred, y, weight = jnp.array([[20.0, 0], [1, 0], [1, 1]])
    found = jax.grad(losses.lambdarank.fn)(pred, y, weight > 0, weight)
    pull = (1 - 1 / np.log2(3)) / 20.01 * special.expit(-20) / np.log(2)
    close(found, [-pull, pull], atol=0)


@pytest.mark.parametrize("loss", [losses.pairwise, losses.lambdarank])
def test_a_large_group_needs_linear_memory(loss):
    ones = np.ones(2**15, np.float32)
    compiled = jax.jit(jax.grad(loss.fn)).lower(ones, ones, ones > 0, ones).compile()
    memory = compiled.memory_analysis()
    assert memory and memory.temp_size_in_bytes < 400 * ones.nbytes


@pytest.mark.parametrize(
    ("name", "y"),
    [
        ("squared", [0, np.nan]),
        ("logistic", [1, -1]),
        ("softmax", [0, 1.5]),
        ("poisson", [0, -1]),
        ("gamma", [1, 0]),
        ("cox", [[1, 0], [1, 2]]),
        ("aft", [[1, np.inf], [2, 1]]),
        ("lambdarank", [0, -1]),
    ],
)
def test_checks_name_the_row(name, y):
    check = losses.as_loss(name).check
    assert check
    with pytest.raises(ValueError, match="Row 1 of y"):
        check(np.array(y))


def test_names_links_and_settings():
    for name in BUILT_IN:
        assert getattr(losses, name) is BUILT_IN[name]
        assert losses.as_loss(name).link in (None, *LINKS.values())
    with pytest.raises(ValueError, match="Did you mean 'poisson'"):
        losses.as_loss("poison")
    with pytest.raises(TypeError, match="Call it"):
        losses.as_loss(losses.huber)
    settings = dict(quantile=90, huber=0, tweedie=2, focal=-1, multi_quantile=[0.9, 0.1], aft="t")
    for name, setting in settings.items():
        with pytest.raises(ValueError, match="must"):
            getattr(losses, name)(setting)


def test_pairwise_estimates_a_large_group_from_its_blocks():
    y = np.arange(1200) // 400 * 1.0
    pred, mask = y + np.sin(np.arange(1200)), np.ones(1200, bool)
    exact = np.logaddexp(0, pred - pred[:, None])[y[:, None] > y].mean()
    close(jax.jit(losses.pairwise.fn)(pred, y, mask, 1.0 * mask), exact, rtol=0.02)
