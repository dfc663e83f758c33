"""A stored model file, its rows, and a way to edit a copy of it."""

import json

import numpy as np
import pandas as pd

from tests.support.processes import ROOT

FORMAT_1 = ROOT / "tests/stored/format_1.npz"  # a softmax model of the rows below; never rewrite it

TABLE = pd.DataFrame(
    {"town": np.tile(["Ås", "Bath", None], 80), "time": 1.7e9 + np.tile([0, 1, 2, np.nan], 60)}
)

LABELS = np.where(TABLE.town == "Ås", 0, np.where(TABLE.time > 1.7e9, 1, 2))


def contents(path=FORMAT_1):
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    return arrays, json.loads(arrays.pop("metadata").tobytes())


def write(path, arrays, metadata):
    np.savez(path, metadata=np.frombuffer(json.dumps(metadata).encode(), np.uint8), **arrays)
