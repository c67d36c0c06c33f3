"""Prints for a person. A terminal's lines break only at spaces, so an id can always be copied.
A pipe has no width, and its lines are left whole for grep."""

import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

import msgspec

_GAP = "  "
_INDENT = "    "


def _width(stream: TextIO) -> int:
    return shutil.get_terminal_size().columns if stream.isatty() else sys.maxsize


def fitted(text: str, stream: TextIO) -> str:
    width, lines = _width(stream), []
    for line in text.split("\n"):
        indent = line[: len(line) - len(line.lstrip())] + _GAP
        lines += (
            [line]
            if len(line) <= width
            else textwrap.wrap(
                line,
                width,
                subsequent_indent=indent,
                break_long_words=False,
                break_on_hyphens=False,
            )
        )
    return "\n".join(lines)


def say(*lines: object) -> None:
    print(fitted("\n".join(map(str, lines)), sys.stdout))


def complain(message: object) -> None:
    print(fitted(f"ckreg: {message}", sys.stderr), file=sys.stderr)


def print_json(value: Any) -> None:
    """In ASCII, which any locale can print."""
    print(json.dumps(json.loads(msgspec.json.encode(value, enc_hook=str)), indent=2))


def number(value: float | None, scale: float = 1, digits: int = 4) -> str:
    return "-" if value is None else f"{value * scale:.{digits}g}"


def ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object] | str], spare: Sequence[str] = ()
) -> None:
    """A row that is a string is a title for those below it. If the terminal is too narrow, the
    `spare` columns give way, in that order. If that would not do, each row takes two lines."""
    lines = [row if isinstance(row, str) else list(map(_cell, row)) for row in (headings, *rows)]
    cells = [line for line in lines if isinstance(line, list)]
    columns = dict(zip(headings, zip(*cells, strict=True), strict=True))
    widths = {heading: max(map(len, column)) for heading, column in columns.items()}
    indent = _GAP * (len(cells) < len(lines))

    def joined(line: Sequence[str], shown: Sequence[str]) -> str:
        values = dict(zip(headings, line, strict=True))
        return _GAP.join(values[heading].ljust(widths[heading]) for heading in shown).rstrip()

    parts: list[Sequence[str]]
    for count in range(len(spare) + 1):
        left_out = spare[:count]
        parts = [[heading for heading in headings if heading not in left_out]]
        if max(len(indent + joined(line, parts[0])) for line in cells) <= _width(sys.stdout):
            break
    else:
        first = headings.index("instance") + 1 if "instance" in headings else 1
        left_out, parts = [], [headings[:first], headings[first:]]

    for line in lines:
        if isinstance(line, str):
            say(line)
        else:
            say(*(indent + _INDENT * i + joined(line, part) for i, part in enumerate(parts)))
    same = [heading for heading in left_out if len(set(columns[heading][1:])) == 1]
    if same:
        say(f"In every row: {'; '.join(f'{each}: {columns[each][1]}' for each in same)}")
    if hidden := [heading for heading in left_out if heading not in same]:
        say(f"A wider terminal, or a pipe, also shows: {', '.join(hidden)}")


def print_refusals(refusals: Iterable[tuple[str, Iterable[str]]]) -> None:
    for reason, ids in refusals:
        say(f"\nRefused: {reason}", *(f"  {id}" for id in ids))


def _cell(value: object) -> str:
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)
