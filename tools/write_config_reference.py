#!/usr/bin/env python
"""Write the tables of docs/config.md from the declarations in selftrain_det/config/schema."""

import reprlib
from itertools import groupby
from pathlib import Path

from selftrain_det.config.keys import KEYS, Key
from selftrain_det.config.values import describe_type

PAGE = Path(__file__).parents[1] / "docs/config.md"
MARKER = "writes the rest of this page. -->\n"


def format_row(name: str, key: Key) -> str:
    default = reprlib.Repr(maxlevel=1, maxlist=5, maxtuple=4, maxstring=40).repr(key.default)
    requirement = f" Needs {key.requires.description}." if key.requires else ""
    cells = (
        f"`{name}`",
        f"`{default}`",
        describe_type(key.annotation),
        key.description + requirement,
    )
    return f"| {' | '.join(cells)} |\n"


def format_page() -> str:
    text = PAGE.read_text().partition(MARKER)[0] + MARKER
    for section, names in groupby(
        KEYS, lambda name: name.split(".")[0] if "." in name else "General"
    ):
        text += f"\n## {section}\n\n| Key | Default | Values | Meaning |\n|---|---|---|---|\n"
        text += "".join(format_row(name, KEYS[name]) for name in names)
    return text


if __name__ == "__main__":
    PAGE.write_text(format_page())
