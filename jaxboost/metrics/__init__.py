"""Scores for evaluation sets."""

from jaxboost.metrics.metric import Metric
from jaxboost.metrics.names import as_metric

__all__ = ["Metric", "as_metric"]
