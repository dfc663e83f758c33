"""Methods that are built from `init` and `step`."""
