"""Training on a mesh of devices, in one process or several."""
