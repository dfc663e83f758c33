"""The R-learner: the effect τ(x) of a treatment w, from data in which it was not randomised.

    loss = ((y − m) − τ (w − e))²

The extras are the `treatment` w, and out-of-fold estimates of the `outcome` m = E[y | x] and the
`propensity` e = E[w | x]. The features must hold every confounder. `predict` gives τ.

Source: RLearner in the Rust crate dml-core, which credits Nie and Wager,
https://docs.rs/dml-core/0.1.0/dml_core/cate/struct.RLearner.html
"""


def r_learner(effect, y, treatment, outcome, propensity):
    return ((y - outcome) - effect * (treatment - propensity)) ** 2
