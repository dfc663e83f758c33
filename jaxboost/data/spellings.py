"""Matching a category to one from training that is written in another way."""

import re
import unicodedata
from collections.abc import Sequence

from jaxboost.data.schema import Category

_WHOLE_NUMBER = re.compile(r"\+?(-?)0*(\d+)(?:\.0*)?")


def _plain_digits(text: str) -> str:
    """Only of whole numbers, as "1.10" and "1.1" can be different versions."""
    match = _WHOLE_NUMBER.fullmatch(text)
    return match[1] + match[2] if match else text


_FOLDS = (lambda text: unicodedata.normalize("NFC", text), str.strip, _plain_digits, str.casefold)


def match_categories(
    found: Sequence[Category | None], known: Sequence[Category | None]
) -> list[int | None]:
    """Each found category's position among the known ones, or None.

    Text may differ in Unicode form, surrounding spaces, the way a whole number is written and
    case, but in none of these that tells two known categories apart.
    """
    index = {category: i for i, category in enumerate(known)}
    positions = [index.get(category) for category in found]
    unseen = {i: c for i, c in enumerate(found) if positions[i] is None and isinstance(c, str)}
    if not unseen:
        return positions
    spellings = {text: i for text, i in index.items() if isinstance(text, str)}
    for fold in _FOLDS:
        folded = {fold(text): i for text, i in spellings.items()}
        if len(folded) == len(spellings):
            spellings, unseen = folded, {i: fold(text) for i, text in unseen.items()}
    for i, text in unseen.items():
        positions[i] = spellings.get(text)
    return positions
