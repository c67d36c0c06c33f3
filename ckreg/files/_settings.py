"""One field and its value, as a word of a command or a cell of a table gives them."""

import re
from typing import Any, NamedTuple

from ckreg.files._reader import Mistake, Reader, clip

# 1.000 would be read as 1, and 16,128 may be one size or two.
_GROUPED = re.compile(r"[-+]?(\d[\d.]*+([,;'\u2019\s]++[\d.]++)+|[1-9]\d{0,2}(\.\d{3})+)")
_GROUPED_IN_A_LIST = re.compile(r"(?=\[[\d\s,.]*+\]$).*?(?<![\d.])[1-9]\d{0,2}\.\d{3}(?!\d)")


class Setting(NamedTuple):
    path: tuple[str, ...]
    value: Any


def path_of(name: str) -> tuple[str, ...]:
    """`Top K` is top_k, and `sizes.M` is the entry M of sizes. An einsum has the index `...`."""
    first, *rest = re.findall(r"\.\.\.$|[^.]+", name.strip()) or [""]
    return re.sub(r"[\s-]+", "_", first.strip().lower()), *map(str.strip, rest)


def read_setting(name: str, text: str) -> Setting:
    """`text` means what it would after `name: ` in a file."""

    def mistake(message: str) -> Mistake:
        return Mistake(None, f"{clip(name)}: {message}")

    shown = repr(clip(text := text.strip()))
    if _GROUPED.fullmatch(text) or _GROUPED_IN_A_LIST.match(text):
        raise mistake(
            f"{shown} is ambiguous, since a separator may mark thousands, decimals or a list; "
            "write numbers as 1024 or 0.5, and lists as [16,128]"
        )
    if text in ("-", "?"):  # a table's marks for nothing, which YAML would call bad syntax
        raise mistake(f"{shown} is no value")
    if re.match(r"\{[^}]*\w:[^\s}]", text):
        raise mistake(f"{shown} needs a space after each colon")
    try:
        line = " ".join(["value:", *text.split()])
        value = Reader(line.encode(errors="backslashreplace")).value["value"]
    except Mistake as cause:
        raise mistake(f"{shown}: {str(cause).replace(' from line 1', '')}") from None
    if value is None and text.lower() not in ("null", "~"):  # #N/A would pass for a comment
        raise mistake(f"{shown} is no value")
    return Setting(path_of(name), value)
