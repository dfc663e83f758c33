"""The profit lost by ordering q units when demand is y, at each row's own price and cost.

    loss = (price − cost) max(y − q, 0) + cost max(q − y, 0)

The best order is the (price − cost) / price quantile of demand, so put that ratio among the
features as well: the trees do not see extras. `predict` gives the order.

Source: CriticalRatio in the R package inventorize, with no salvage value and no penalty,
https://rdrr.io/cran/inventorize/src/R/CriticalRatio.R
"""

import jax.numpy as jnp


def newsvendor(order, demand, price, cost):
    return jnp.maximum((price - cost) * (demand - order), cost * (order - demand))
