"""A YAML or JSON file, whose mistakes are named with their line and field."""

import copy
import os
from collections.abc import Collection, Sequence
from typing import Any, Self

from ckreg._errors import FileError
from ckreg.files._reader import MOST_BYTES, Mistake, Reader, repeated
from ckreg.files._schemas import Location, Misfit, about, convert

_LONGEST_MESSAGE = 1000


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """Enough of a file to tell that it is past the limit."""
    try:
        with open(path, "rb") as file:
            return file.read(MOST_BYTES + 1)
    except OSError as error:
        raise FileError(f"{os.fspath(path)}: {error.strerror}") from None


class Document:
    """The plain values of one file, and the line that each stands on."""

    def __init__(self, source: str, text: bytes = b"{}") -> None:
        self.source = source
        try:
            reader = Reader(text)
        except Mistake as mistake:
            raise FileError(mistake.within(source)) from None
        self.value: Any = reader.value
        self._lines = reader.lines
        self._origins: dict[Location, str] = {}  # of the values that were set

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        return cls(os.fspath(path), read_bytes(path))

    def get(self, path: Sequence[str], exact: bool = False) -> Any:
        """The value at `path`, or None. With `exact`, letter case matters below the top."""
        value = self.value
        for depth, name in enumerate(path):
            if not isinstance(value, dict):
                return None
            value = value.get(_key(value, name, exact and depth > 0))
        return value

    def set(self, path: Sequence[str], value: Any, origin: str, exact: bool = False) -> None:
        """Put `value` in place of what is at `path`. Its errors will name `origin`."""
        parent = self.value
        for depth, name in enumerate(path[:-1]):
            key = _key(parent, name, exact and depth > 0)
            old = parent.get(key)
            parent[key] = dict(old) if isinstance(old, dict) else {}  # an alias may share `old`
            self._lines[id(parent[key])] = self._lines.get(id(old), {})
            parent = parent[key]
        parent[_key(parent, path[-1], exact and len(path) > 1)] = copy.deepcopy(value)
        self._origins[tuple(map(str.lower, path))] = origin

    def error(self, location: Location, message: str) -> FileError:
        """An error about the value at `location`, or the nearest one above it that exists."""
        if len(message) > _LONGEST_MESSAGE:  # it quotes a long value, and ends with the remedy
            message = f"{message[:200]}...{message[-200:]}"
        folded = tuple(str(key).strip().lower() for key in location)
        for path, origin in reversed(self._origins.items()):
            if location and path[: len(folded)] == folded[: len(path)]:
                return FileError(f"{origin}: {about(location, message)}")
        line, value = None, self.value
        for key in location:
            if not self._lines.get(id(value), {}).get(key):
                break
            line, value = self._lines[id(value)][key], value[key]
        return FileError(Mistake(line, about(location, message)).within(self.source))

    def convert(self, value: Any, schema: Any, location: Location = ()) -> Any:
        """`value`, which stands at `location`, as an object of the type `schema`."""
        try:
            return convert(value, schema)
        except Misfit as misfit:
            raise self.error((*location, *misfit.location), str(misfit)) from None

    def fold_case(self, keep: Collection[str] = ()) -> None:
        """Put names and text in lower case, except what the top-level fields `keep` hold."""
        self._fold(self.value, keep)

    def _fold(self, value: Any, keep: Collection[str] = ()) -> Any:
        if isinstance(value, str):
            return value.strip().lower()
        if isinstance(value, list):
            value[:] = map(self._fold, value)
        elif isinstance(value, dict):
            items, old = list(value.items()), self._lines.get(id(value), {})
            lines: dict[str | int, int] = {}
            value.clear()
            for key, item in items:
                name = key.strip().lower()
                line = old.get(key, 0)  # a value that was set has none
                if name in lines:
                    raise FileError(repeated(key, line, lines[name] or 1).within(self.source))
                value[name], lines[name] = item if name in keep else self._fold(item), line
            self._lines[id(value)] = lines
        return value


def _key(mapping: dict[str, Any], name: str, exact: bool) -> str:
    alike = (key for key in mapping if key.strip().lower() == name.lower())
    return name if exact else next(alike, name)
