"""From users' tables to numbers, and each feature's bin edges."""
