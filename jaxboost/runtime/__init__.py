"""What the method runs on. Every private or experimental API of JAX, XLA and Numba is used here."""
