"""The Sharpe ratio of holding the position `pred` in an asset whose next return is y.

    loss = −mean(pred · y) / std(pred · y)

`predict` gives the position. Its scale is arbitrary, as the ratio does not depend on it.

Source: SharpeLoss in mom_trans/deep_momentum_network.py of
https://github.com/kieranjwood/trading-momentum-transformer, which also annualises it
"""

import jaxboost as jb


def loss(position, returns):
    profit = position * returns
    return -profit.mean() / profit.std()


sharpe = jb.Loss(loss, scope="all")
