"""The levels of a categorical column, and how later rows are matched to them."""

import re
import warnings
from collections.abc import Sequence

import numpy as np

from jaxboost.data.floats import Source
from jaxboost.data.objects import Column, listed
from jaxboost.data.schema import MAX_LEVELS, Level

# Digits amid the marks of amounts, dates and times: 1.5e3, "1 234,5", $12, 40%, 2020-01-31T10:00Z.
_QUANTITY = re.compile(r"[\s$€£(+.-]*\d[\d\s.,'/:eET+-]*[\s$€£%)Z]*")
_MANY_LEVELS = 32


def sorted_levels(column: Column, name: str) -> tuple[Level, ...]:
    levels = set(column.present_levels)
    if len(levels) > MAX_LEVELS:
        raise ValueError(
            f"Column {name!r} of X has {len(levels):,} levels, and the limit is {MAX_LEVELS:,}. "
            "Convert it if it holds numbers or dates; otherwise merge its rare levels or drop it."
        )
    return tuple(sorted(levels))


def warn_of_quantities(levels: Sequence[Level], name: str) -> None:
    """One "?" makes a CSV reader load numbers as text. Digits alone pass, as ids are often text."""
    texts = [level for level in levels if isinstance(level, str)]
    if len(texts) < _MANY_LEVELS or all(map(str.isdigit, texts)):
        return
    others = [text for text in texts if not _QUANTITY.fullmatch(text)]
    if len(others) <= len(texts) // 10:
        example = next(text for text in reversed(texts) if _QUANTITY.fullmatch(text))
        besides = f" It also holds {listed(others)}." if others else ""
        warnings.warn(
            f"Column {name!r} of X is text, so its {len(texts):,} values are categories with no "
            f"order, but they look like numbers or dates, such as {example!r}.{besides} Convert "
            "it to numbers or dates, or to a category type if that is meant.",
            stacklevel=2,
        )


def level_indices(column: Column, levels: Sequence[Level], name: str) -> Source:
    """Each row's index into `levels`; NaN if its value is missing or not among them."""
    if column.kind == "number":
        if column.values.dtype == np.float32 and levels and isinstance(levels[0], float):
            levels = np.array(levels, np.float32).tolist()  # so that a float32 0.1 finds 0.1
        distinct, codes = np.unique(column.values, return_inverse=True)
        column = Column("category", codes, distinct.tolist())
    found, known = column.present_levels, levels
    if known and isinstance(found[0], str) != isinstance(known[0], str):
        # CSV readers and Polars categories turn 7 into "7" and back.
        found, known = list(map(_parse, found)), list(map(_parse, known))
        parsed = [level for level in known if level is not None]
        if None in found or not parsed or len(set(parsed)) < len(parsed):
            raise ValueError(
                f"Column {name!r} of X holds {listed(column.present_levels)}, but its levels in "
                f"training were {listed(levels)}. Give it the type that it had in training."
            )
    index = {level: i for i, level in enumerate(known)}
    _warn_of_respelling([level for level in found if level not in index], known, name)
    lookup = np.full(len(column.levels) + 1, np.nan, np.float32)
    present = [i for i, level in enumerate(column.levels) if level is not None]
    lookup[present] = [index.get(level, np.nan) for level in found]
    return Source(column.values, lookup)


def _warn_of_respelling(unseen: Sequence[Level | None], known: Sequence, name: str) -> None:
    """A space after each comma of a CSV file would otherwise turn every level into a gap."""
    spellings = {level.strip().casefold(): level for level in unseen if isinstance(level, str)}
    for level in known if spellings else ():
        if (twin := spellings.get(str(level).strip().casefold())) is not None:
            warnings.warn(
                f"Column {name!r} of X holds {twin!r}, which counts as missing because training "
                f"had {level!r}. Spell the levels alike.",
                stacklevel=2,
            )
            return


def _parse(level: Level) -> Level | None:
    """The number that a level spells, if any."""
    if not isinstance(level, str):
        return level
    for parse in (int, float):
        try:
            return parse(level)
        except ValueError:
            continue
    return {"true": True, "false": False}.get(level.lower())
