"""Training as a JAX function: jit equals a plain call, vmap a loop, and grad finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxboost as jb

RNG = np.random.default_rng(0)
N = 200
X, X_NEW = RNG.normal(size=(2, N, 3)).astype(np.float32)
Y, Y_NEW = (np.sin(2 * x[:, 0]) + x[:, 1] + 0.3 * RNG.normal(size=N) for x in (X, X_NEW))
WEIGHT = RNG.uniform(0.5, 2, N)
SMALL = {"n_estimators": 5, "max_depth": 2, "verbose": 0}


def squared(pred, y):
    return (pred - y) ** 2 / 2


@pytest.mark.parametrize("traced", [False, True])
def test_jit_equals_a_plain_call(traced):
    def run(X_train, y, X_new):
        options = {"n_estimators": 40, "learning_rate": 0.7, "early_stopping_rounds": 2}
        evals = {"valid": (X_new, Y_NEW)}
        model = jb.fit(squared, X_train if traced else X, y, evals=evals, **SMALL | options)
        return model, model.predict(X_new)

    plain, expected = run(X, Y, X_NEW)
    jitted, found = jax.jit(run)(X, Y, X_NEW)
    assert jitted.best_iteration == plain.best_iteration < plain.n_rounds - 1 < 39
    assert_allclose(found, expected, atol=1e-5)
    assert_allclose(jitted.predict(X_NEW), expected, atol=1e-5)
    assert_allclose(jax.jit(jb.Model.predict)(plain, X_NEW), expected, atol=1e-5)
    history = jitted.history["valid"]["loss"]
    assert_allclose(history[: plain.n_rounds], plain.history["valid"]["loss"], rtol=1e-5)
    assert np.isnan(history[plain.n_rounds :]).all()


@pytest.mark.parametrize("axis", [0, 2])
def test_vmap_over_tables_equals_a_loop(axis):
    def run(table, y):
        return jb.fit(squared, table, y, evals={"valid": (table, Y)}, **SMALL).predict(X_NEW)

    tables, targets = [X, -(X**3)], [Y, Y_NEW]
    found = jax.vmap(run, (axis, 1))(jnp.stack(tables, axis), jnp.stack(targets, 1))
    assert_allclose(found, list(map(run, tables, targets)), atol=1e-4)


def test_the_linear_booster_needs_no_jit_around_grad_or_vmap():
    def run(weight):
        # To convergence, as traced weights condition the problem in another way.
        options = {"booster": "gblinear", "learning_rate": 0.5, "verbose": 0}
        return jb.fit(squared, X, Y, weight=weight, **options).predict(X_NEW).sum()

    weights = jnp.array([WEIGHT, 1 / WEIGHT])
    assert_allclose(jax.vmap(run)(weights), list(map(run, weights)), rtol=1e-3)
    assert_allclose(jax.grad(run)(weights[0]), jax.jit(jax.grad(run))(weights[0]), atol=1e-4)


def test_uneven_models_of_one_shape_can_be_stacked():
    options = SMALL | {"max_depth": 5, "subsample": 0.8}
    models = [jb.fit(squared, X, Y, random_state=seed, **options) for seed in range(30)]
    by_shape = {}
    for model in models:
        by_shape.setdefault(len(model.forest.nodes.left), []).append(model)
    alike = max(by_shape.values(), key=lambda some: len({m.forest.size.max() for m in some}))
    assert len({model.forest.size.max() for model in alike}) > 1
    stacked = jax.tree.map(lambda *parts: np.stack(parts), *alike)
    found = jax.vmap(lambda model: model.predict(X_NEW))(stacked)
    assert_allclose(found, [model.predict(X_NEW) for model in alike], atol=1e-5)


def test_vmap_equals_a_loop():
    def run(seed, weight, y, rate, penalty, share, width):
        def loss(pred, y):
            return jnp.sqrt(width**2 + (pred - y) ** 2)

        options = {"learning_rate": rate, "reg_lambda": penalty, "subsample": share}
        return jb.fit(loss, X, y, weight=weight, random_state=seed, **options, **SMALL)

    counts = RNG.poisson(1, (3, N))
    settings = [0, 1, 2], 1 + counts, [Y, -Y, Y**2], [0.1, 0.3, 1], [0, 1, 5], [0.5, 0.7, 0.9]
    batch = [*map(jnp.array, settings), jnp.array([0.1, 1, 3])]
    models = jax.vmap(run)(*batch)
    expected = [run(*one).predict(X_NEW) for one in zip(*batch, strict=True)]
    assert_allclose(jax.vmap(lambda model: model.predict(X_NEW))(models), expected, atol=1e-4)
    assert_allclose(jax.tree.map(lambda a: a[1], models).predict(X_NEW), expected[1], atol=1e-4)
    with pytest.raises(ValueError, match="batch of models"):
        models.predict(X_NEW)
    # A plain call keeps rows of weight zero out of the bins, which no traced weight can do.
    batch[1] = jnp.array(counts)
    predict = jax.jit(lambda *one: run(*one).predict(X_NEW))
    expected = [predict(*one) for one in zip(*batch, strict=True)]
    found = jax.vmap(lambda model: model.predict(X_NEW))(jax.vmap(run)(*batch))
    assert_allclose(found, expected, atol=1e-4)


def pseudo_huber(width):
    return lambda pred, y: jnp.sqrt(width**2 + (pred - y) ** 2)


def poisson(power):
    return lambda pred, y: jnp.exp(pred) - jnp.exp(power * y) * pred


def normal(power):
    return jb.Loss(lambda pred, y: power * pred[1] + ((y - pred[0]) / jnp.exp(pred[1])) ** 2, 2)


@pytest.mark.parametrize(
    ("make_loss", "penalties", "options"),
    [
        (poisson, {}, {}),
        (poisson, {"reg_lambda": 2.0, "reg_alpha": 0.3}, {"step": "newton", "subsample": 0.8}),
        (pseudo_huber, {"reg_lambda": 2.0}, {"step": "gradient"}),
        (normal, {}, {}),
    ],
)
def test_gradients_equal_finite_differences(make_loss, penalties, options):
    with jax.enable_x64(True):
        shape = (N, 2) if make_loss is normal else (N,)
        point = {"weight": WEIGHT, "y": Y, "base_margin": 0.1 * RNG.normal(size=shape)}
        point = jax.tree.map(jnp.asarray, point | penalties | {"learning_rate": 0.4, "own": 1.1})

        def score(point):
            loss = make_loss(point["own"])
            arguments = {name: value for name, value in point.items() if name != "own"}
            model = jb.fit(loss, X, **arguments, **SMALL, **options)
            return jnp.sin(model.predict_raw(X_NEW, base_margin=np.zeros(shape))).sum()

        gradient = jax.grad(score)(point)
        for name, value in point.items():
            step = 1e-5 * RNG.normal(size=value.shape)
            rise = score(point | {name: value + step}) - score(point | {name: value - step})
            assert_allclose((gradient[name] * step).sum(), rise / 2, rtol=5e-3, err_msg=name)


@pytest.mark.parametrize("level", [0.5, 0.9])
def test_a_quantile_moves_with_a_common_shift_of_the_targets(level):
    def predict(shift):
        def pinball(pred, y):
            return jnp.maximum(level * (y - pred), (level - 1) * (y - pred))

        return jb.fit(pinball, X, Y + shift, **SMALL).predict(X_NEW[:5])

    assert_allclose(jax.jacrev(predict)(0.0), 1, atol=1e-3)


def test_a_leaf_median_moves_with_its_own_targets():
    side = X[:, :1] > 0

    def predict(shift):
        y = Y + 20 * side[:, 0] + shift * side[:, 0]
        options = {"n_estimators": 1, "learning_rate": 1, "reg_lambda": 0, "base_score": 10}
        model = jb.fit(lambda pred, y: abs(pred - y), side, y, **SMALL | options)
        return model.predict(np.array([[False], [True]]))

    assert_allclose(jax.jacfwd(predict)(0.0), [0, 1], atol=1e-3)


def test_targets_far_from_zero_allow_traced_weights_and_settings():
    def start(weight, scale):
        def loss(pred, y):
            return scale * squared(pred, y)

        return jb.init(loss, X, 1e4 + Y, weight=weight, **SMALL).scores[0] - 1e4

    expected = np.average(Y, weights=WEIGHT)
    assert_allclose(jax.jit(lambda w: start(w, 1))(WEIGHT), expected, atol=2e-3)
    assert_allclose(jax.jit(lambda s: start(WEIGHT, s))(2.0), expected, atol=2e-3)


@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
def test_a_mean_count_has_a_derivative_in_targets_of_zero(loss):
    def mean(counts):
        return jnp.exp(jb.init(loss, X, counts, **SMALL).scores[0])

    assert_allclose(jax.grad(mean)(np.maximum(Y, 0).round()), 1 / N, rtol=1e-3)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda a: jb.fit(squared, X, Y, max_depth=a), "max_depth cannot be traced"),
        (lambda a: jb.fit(squared, X, Y, n_estimators=a), "n_estimators cannot be traced"),
        (lambda a: jb.fit(squared, X, Y, group=a * np.ones(N, int)), "group cannot be traced"),
        (
            lambda a: jb.fit(squared, X, Y, init_model=jb.fit(squared, X, a * Y, **SMALL)),
            "init_model cannot be traced",
        ),
        (lambda a: jb.fit("softmax", X, a * (Y > 0)), "counts its outputs from y"),
        (lambda a: jb.fit(squared, X, a * Y, callbacks=[print]), "callbacks cannot run"),
        (lambda a: jb.fit(squared, X, Y, monotone_constraints=[a, 0, 0]), "cannot be traced"),
    ],
)
def test_what_cannot_be_traced_says_so(run, message):
    with pytest.raises(TypeError, match=message):
        jax.jit(run)(2)
