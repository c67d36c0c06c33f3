"""The store's entries as JSON. Every later release must read version 1."""

import collections
import json
import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from ckreg._errors import FileError
from ckreg.files._reader import Mistake, clip, decoded
from ckreg.files._schemas import Misfit, about, convert
from ckreg.tuning._store import VERSION, Entry

_MOST_BYTES = 256 * 2**20
_NOT_TEXT = re.compile(r"[\x00-\x1f\ud800-\udfff]")
_SLIPS = {
    r"\A\s*+\Z": "the file is empty",
    r"(?m)^```": "remove the ``` lines",
    r"(?m)^[ \t]*+(/[/*]|#)": "remove the comments",
    r",\s*+[]}]": "remove the comma after the last item",
}


class _Export(msgspec.Struct, forbid_unknown_fields=True):
    format: Literal["ckreg-tuning"]
    version: Annotated[int, msgspec.Meta(ge=VERSION, le=VERSION)]
    entries: list[Entry]


def export_text(entries: list[Entry]) -> str:
    export = _Export("ckreg-tuning", VERSION, entries)
    return json.dumps(msgspec.to_builtins(export), indent=2) + "\n"


def read_export(path: Path) -> list[Entry]:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise FileError(f"{path}: larger than the limit of {_MOST_BYTES // 2**20} MiB")
    try:
        return _entries(decoded(data))
    except Mistake as mistake:
        raise FileError(mistake.within(str(path))) from None
    except Misfit as misfit:
        cause = about(misfit.location, str(misfit))
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise FileError(f"{path}: cannot be imported as tuning: {cause}")


def _entries(text: str) -> list[Entry]:
    try:
        value = json.loads(text, object_pairs_hook=_fields)
    except json.JSONDecodeError as error:
        hint = next((f"; {fix}" for slip, fix in _SLIPS.items() if re.search(slip, text)), "")
        raise Mistake(error.lineno, f"not valid JSON: {error.msg}{hint}") from None
    version = value.get("version") if isinstance(value, dict) else None
    if isinstance(version, int) and version != VERSION:  # whose fields may be others
        raise ValueError(f"its version is {version}, and this ckreg reads version {VERSION}")
    entries: list[Entry] = convert(value, _Export).entries
    for index, entry in enumerate(entries):
        for field in "seconds", "untuned_seconds":
            if math.isinf(getattr(entry, field) or 0):
                raise Misfit(("entries", index, field), "expected a finite number")
    return entries


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Keys are matched exactly, so an entry with a stray character would never serve."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((name, _),) = collections.Counter(name for name, _ in pairs).most_common(1)
        raise Misfit((name,), "repeated field")
    for name, value in pairs:
        if isinstance(value, str):
            fields[name] = value = value.replace("\N{NO-BREAK SPACE}", " ").strip()
            if stray := _NOT_TEXT.search(value):
                raise Misfit((name,), f"{clip(value)!r} holds the stray character {stray[0]!r}")
    return fields
