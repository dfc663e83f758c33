"""Predict a bound that 90% of patients' disease progression stays under, with a two-line loss."""

import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import jaxboost as jb


def pinball(pred, y):  # one row in, one number out: too low costs nine times as much as too high
    return jnp.maximum(0.9 * (y - pred), 0.1 * (pred - y))


X, y = load_diabetes(return_X_y=True)
X, X_test, y, y_test = train_test_split(X, y, test_size=0.25, random_state=0)
X, X_valid, y, y_valid = train_test_split(X, y, test_size=0.25, random_state=0)

model = jb.fit(
    pinball,
    X,
    y,
    evals={"valid": (X_valid, y_valid)},
    n_estimators=1000,
    early_stopping_rounds=50,
    max_depth=2,
)

print(model)
for name, bound in {
    "One bound for all": np.quantile(y, 0.9),
    "jaxboost": model.predict(X_test),
}.items():
    print(
        f"{name:<17}  covers {np.mean(y_test <= bound):.0%} of new patients, "
        f"mean bound {np.mean(bound):.0f}, pinball loss {pinball(bound, y_test).mean():.2f}"
    )
