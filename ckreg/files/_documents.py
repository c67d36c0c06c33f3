"""A YAML or JSON file, whose mistakes are named with their line and field."""

import os
from collections.abc import Collection
from typing import Any, Self

from ckreg._errors import FileError
from ckreg.files._reader import MOST_BYTES, Mistake, Reader, repeated
from ckreg.files._schemas import Location, Misfit, about, convert

_LONGEST_MESSAGE = 1000


class Document:
    """The plain values of one file, and the line that each stands on."""

    def __init__(self, source: str, text: bytes) -> None:
        self.source = source
        try:
            reader = Reader(text)
        except Mistake as mistake:
            raise FileError(mistake.within(source)) from None
        self.value: Any = reader.value
        self._lines = reader.lines

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        try:
            with open(path, "rb") as file:
                return cls(os.fspath(path), file.read(MOST_BYTES + 1))
        except OSError as error:
            raise FileError(f"{os.fspath(path)}: {error.strerror}") from None

    def error(self, location: Location, message: str) -> FileError:
        """An error about the value at `location`, or the nearest one above it that exists."""
        line, value = None, self.value
        for key in location:
            if key not in self._lines.get(id(value), ()):
                break
            line, value = self._lines[id(value)][key], value[key]
        if len(message) > _LONGEST_MESSAGE:  # it quotes a long value, and ends with the remedy
            message = f"{message[:200]}...{message[-200:]}"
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
            items, old = list(value.items()), self._lines[id(value)]
            lines: dict[str | int, int] = {}
            value.clear()
            for key, item in items:
                name = key.strip().lower()
                if name in lines:
                    raise FileError(repeated(key, old[key], lines[name]).within(self.source))
                value[name], lines[name] = item if name in keep else self._fold(item), old[key]
            self._lines[id(value)] = lines
        return value
