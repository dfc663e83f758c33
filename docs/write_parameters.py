"""Writes parameters.md from the one definition of the parameters."""

from pathlib import Path

from jaxboost.config import PARAMETERS

PAGE = Path(__file__).with_name("parameters.md")
HEADER = """\
# Parameters

<!-- Written by write_parameters.py, from jaxboost/config.py. -->

These are the keyword arguments of `jb.fit`. Changing one that is marked *static* compiles the loop
again. [How it works](how-it-works.md) says what each `'auto'` comes to.

| Name | Default | Values | Meaning |
|---|---|---|---|
"""


def text():
    rows = []
    for name, entry in PARAMETERS.items():
        mark = " *static*" if entry.metadata["kind"] == "static" else ""
        values, meaning = entry.metadata["range"].text, entry.metadata["meaning"]
        rows.append(f"| `{name}`{mark} | `{entry.default!r}` | {values} | {meaning} |\n")
    return HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
