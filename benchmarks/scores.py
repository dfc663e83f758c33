"""Test scores that are not a loss, computed apart from every library under test."""

import numpy as np
from sklearn.metrics import ndcg_score


def concordance(risk, rows):
    """Harrell's index: how often the row that is known to fail first has the higher risk."""
    time, event = rows.y.T
    comparable = (event[:, None] == 1) & (time[:, None] < time)
    return float((np.sign(risk[:, None] - risk)[comparable].mean() + 1) / 2)


def ndcg_at_10(raw, rows):
    """With gains of 2^grade − 1, over the queries whose order matters."""
    queries = [rows.group == query for query in np.unique(rows.group)]
    scores = [
        ndcg_score([2 ** rows.y[query] - 1], [raw[query]], k=10)
        for query in queries
        if np.ptp(rows.y[query]) > 0
    ]
    return float(np.mean(scores))
