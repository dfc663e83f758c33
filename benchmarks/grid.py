"""Every loss on every kind of target, at several sizes, with default settings.

    python benchmarks/grid.py
    python benchmarks/grid.py --sizes 3000 --losses hinge absolute

A cell's score is the share of the possible gain over the best constant that the fit gets on new
rows. A cell with nothing to learn is left out. One under 0.7 is fitted again with each other `step`
and with `base_score=0`: it is a *miss* if one of those reaches 0.7.
"""

import argparse
import itertools
import sys
from pathlib import Path

import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support import grid


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sizes", nargs="+", type=int, default=grid.SIZES)
    parser.add_argument("--losses", nargs="+", choices=grid.LOSSES, default=grid.LOSSES)
    parser.add_argument("--seed", type=int, default=0)
    args, lines = parser.parse_args(), []
    for size, loss, target in itertools.product(args.sizes, args.losses, grid.TARGETS):
        if (cell := grid.make_cell(loss, target, size, args.seed)).has_a_rule:
            found = cell.score()
            lines.append(
                (size, loss, target, found, found if found >= grid.PASS else grid.best_other(cell))
            )
            print(*lines[-1], sep=", ", file=sys.stderr, flush=True)

    table = pd.DataFrame(lines, columns=["rows", "loss", "target", "score", "best other"])
    table["refused"], table["under"] = table["score"].isna(), table["score"] < grid.PASS
    table["miss"] = (table["under"] | table["refused"]) & (table["best other"] >= grid.PASS)
    totals = {name: (name, "sum") for name in ("refused", "under", "miss")}
    print(table.groupby("rows").agg(cells=("loss", "size"), median=("score", "median"), **totals))
    for title, rows in {"The worst ten": table, "Misses": table[table["miss"]]}.items():
        print(
            f"\n{title}\n{rows.nsmallest(10, 'score').iloc[:, :5].round(2).to_string(index=False)}"
        )


if __name__ == "__main__":
    main()
