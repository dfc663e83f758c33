"""Each loss as a plain JAX function, beside the rivals' nearest built-in objectives."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
import scores
from jax.scipy.special import xlogy


@dataclass(frozen=True)
class Task:
    """One problem, as each library is told of it.

    Attributes:
        loss: A function of one row's raw score and target, or the name of a jaxboost built-in.
        params: By library, the parameters that name the objective and the validation metric.
        recode: By library, a change to the rows that its objective needs.
        start: The raw score from which XGBoost starts when `loss` is its custom objective.
    """

    loss: Callable | str
    params: dict[str, dict]
    recode: dict[str, Callable] = field(default_factory=dict)
    n_outputs: int | None = None
    start: float = 0.0

    def held_out_loss(self, raw, rows):
        if rows.group is not None:
            return 1 - scores.ndcg_at_10(raw, rows)
        return self.mean_loss(raw, rows.y)

    def mean_loss(self, raw, y):
        return float(np.mean(np.asarray(jax.vmap(self.loss)(raw, y)), dtype=float))


def _builtins(xgboost=None, lightgbm=None, catboost=None, **extra):
    """Each library validates on its objective's own loss, unless `extra` names a metric."""
    named = {
        "xgboost": ("objective", xgboost),
        "lightgbm": ("objective", lightgbm),
        "catboost": ("loss_function", catboost),
    }
    return {
        library: {key: objective} | extra.get(f"{library}_params", {})
        for library, (key, objective) in named.items()
        if objective
    }


def squared(y):
    def loss(pred, y):
        return (pred - y) ** 2 / 2

    return Task(loss, _builtins("reg:squarederror", "l2", "RMSE"), start=y.mean())


def squared_vector(y):
    def loss(pred, y):
        return jnp.sum((pred - y) ** 2) / 2

    return Task(loss, _builtins("reg:squarederror", "l2", "MultiRMSE"), n_outputs=y.shape[1])


def absolute(y):
    def loss(pred, y):
        return jnp.abs(pred - y)

    return Task(loss, _builtins("reg:absoluteerror", "l1", "MAE"), start=np.median(y))


def quantile(y):
    def loss(pred, y):
        return jnp.maximum(0.9 * (y - pred), 0.1 * (pred - y))

    params = _builtins(
        "reg:quantileerror",
        "quantile",
        "Quantile:alpha=0.9",
        xgboost_params={"quantile_alpha": 0.9},
        lightgbm_params={"alpha": 0.9},
    )
    return Task(loss, params, start=np.quantile(y, 0.9))


def relative_absolute(y):
    def loss(pred, y):
        return jnp.abs(pred - y) / y

    def weighted(rows):  # with a mean of 1, which XGBoost's default penalties assume
        return replace(rows, weight=1 / rows.y / np.mean(1 / rows.y))

    params = _builtins("reg:absoluteerror", "mape", "MAPE")
    return Task(loss, params, {"xgboost": weighted}, start=np.median(y))


def pseudo_huber(y):
    # Near the size of a good model's errors, so that both regimes of the loss matter.
    width = float(np.median(np.abs(y - np.median(y)))) / 4

    def loss(pred, y):
        return width**2 * (jnp.sqrt(1 + ((pred - y) / width) ** 2) - 1)

    params = _builtins(
        "reg:pseudohubererror",
        "huber",
        f"Huber:delta={width}",
        xgboost_params={"huber_slope": width},
        lightgbm_params={"alpha": width},
    )
    return Task(loss, params, start=np.median(y))


# The next three are deviances of a log mean. Their minimum is 0, so ratios of them mean something.


def gamma(y):
    def loss(pred, y):
        return 2 * (pred - jnp.log(y) + y * jnp.exp(-pred) - 1)

    # CatBoost has no gamma loss, which is the limit of Tweedie's at a power of 2.
    params = _builtins("reg:gamma", "gamma", "Tweedie:variance_power=1.99")
    return Task(loss, params, start=np.log(y.mean()))


def poisson(y):
    def loss(pred, y):
        return 2 * (xlogy(y, y) - y * pred - y + jnp.exp(pred))

    return Task(loss, _builtins("count:poisson", "poisson", "Poisson"), start=np.log(y.mean()))


def tweedie(y):
    def loss(pred, y):  # at a power of 1.5, the default in XGBoost and LightGBM
        return 4 * (y * jnp.exp(-pred / 2) + jnp.exp(pred / 2) - 2 * jnp.sqrt(y))

    params = _builtins("reg:tweedie", "tweedie", "Tweedie:variance_power=1.5")
    return Task(loss, params, start=np.log(y.mean()))


def logistic(y):
    def loss(pred, y):
        return jnp.logaddexp(0, pred) - y * pred

    params = _builtins("binary:logistic", "binary", "Logloss")
    return Task(loss, params, start=np.log(y.mean() / (1 - y.mean())))


def softmax(y):
    def loss(pred, y):
        return jax.nn.logsumexp(pred) - pred[y]

    classes = {"num_class": int(y.max()) + 1}
    params = _builtins(
        "multi:softprob",
        "multiclass",
        "MultiClass",
        xgboost_params=classes,
        lightgbm_params=classes,
    )
    return Task(loss, params, n_outputs=classes["num_class"])


def cox(y):
    def signed(rows):  # a negative time is censored, so no time may be 0
        time, event = rows.y.T
        return replace(rows, y=np.where(event, 1, -1) * (time + 1))

    params = _builtins(xgboost="survival:cox", catboost="Cox")
    return Task("cox", params, {"xgboost": signed, "catboost": signed})


def pairwise(y):
    return _ranking("pairwise", xgboost="rank:pairwise", catboost="PairLogit")


def lambdarank(y):
    return _ranking("lambdarank", xgboost="rank:ndcg", lightgbm="lambdarank", catboost="LambdaMart")


def listwise(y):
    return _ranking("listwise", lightgbm="rank_xendcg", catboost="QuerySoftMax")


def _ranking(name, **objectives):
    params = _builtins(
        **objectives,
        xgboost_params={"eval_metric": "ndcg@10"},
        lightgbm_params={"metric": "ndcg", "eval_at": [10]},
        catboost_params={"eval_metric": "NDCG:top=10;type=Exp"},
    )
    return Task(name, params | {"jaxboost": {"eval_metric": "ndcg@10"}})
