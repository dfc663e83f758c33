"""One tree: sampling, growing and leaves. It asks any back end for the passes over rows."""
