"""A loss bound to its rows: its derivatives, their safeguards, its intercept and its checks."""
