"""Finds the blocks of code in the docs."""

import re
from typing import NamedTuple

from support import ROOT

PAGES = [
    str(path.relative_to(ROOT)) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
]


class Block(NamedTuple):
    note: str  # the comment on the line before
    language: str
    code: str
    line: int  # of the opening fence


def blocks(page, *languages):
    text = (ROOT / page).read_text("utf-8")
    found = [
        Block(*match.groups(""), text.count("\n", 0, match.start(3)))
        for match in re.finditer(r"(?ms)^(?:<!-- ([^\n]+) -->\n)?```(\w*)\n(.*?)^```$", text)
    ]
    return [block for block in found if not languages or block.language in languages]


def commands(block):
    """Each command, with the lines of output that are shown after it."""
    code = block.code.replace("\\\n", "")
    if block.language == "sh":
        return [(line, []) for line in code.splitlines() if line and not line.startswith("#")]
    parts = (part.splitlines() for part in re.split(r"(?m)^\$ ", code)[1:])
    return [(command, shown) for command, *shown in parts]
