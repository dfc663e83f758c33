"""A fitted model: prediction, explanation and its file."""
