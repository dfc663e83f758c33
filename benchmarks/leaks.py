"""Do many fits in one process grow its memory? Each has new data and a loss defined anew.

    python benchmarks/leaks.py [FITS]

It reads /proc, so it needs Linux. It fails if a fit keeps over 8 KiB, after the first fifth.
"""

import gc
import re
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxboost as jb

MOST_KIB_PER_FIT = 8


def fit_and_predict(seed):
    rng = np.random.default_rng(seed)
    X, width = rng.normal(size=(2000, 4)), rng.uniform(0.5, 2, 1)
    y = X[:, 0] + rng.normal(size=2000)

    def loss(pred, y):
        return jnp.hypot(pred - y, width)

    loss = jb.Loss(loss, link=lambda raw: 2 * raw)
    evals = {"valid": (X[:500], y[:500])}
    jb.fit(loss, X, y, evals=evals, n_estimators=5, random_state=seed, verbose=0).predict(X)


def usage():
    gc.collect()
    return {
        "resident KiB": int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]),
        "maps": Path("/proc/self/maps").read_text().count("\n"),
        "threads": threading.active_count(),
        "objects": len(gc.get_objects()),
        "JAX arrays": len(jax.live_arrays()),
    }


def main(n_fits):
    readings = []
    for seed in range(n_fits):
        fit_and_predict(seed)
        if (seed + 1) % (n_fits // 5) == 0:
            readings.append(usage())
            print(seed + 1, readings[-1], flush=True)
    growth = (readings[-1]["resident KiB"] - readings[0]["resident KiB"]) / (0.8 * n_fits)
    print(f"{growth:.1f} KiB a fit")
    return growth <= MOST_KIB_PER_FIT


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000))
