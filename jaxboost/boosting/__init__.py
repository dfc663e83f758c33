"""Training: `init`, `step`, and the loop that `fit` runs them in."""
