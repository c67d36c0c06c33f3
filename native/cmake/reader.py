"""Reads YAML or JSON into plain values, in linear time and within fixed limits.

A plugin's build and ckreg, where this file is `_reader`, must read a catalog alike. The build may
run without ckreg, so nothing of it is imported.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

MOST_BYTES = 4 * 2**20
MOST_DEPTH = 32
MOST_VALUES = 1_000_000
MOST_CHARACTERS = 16 * 2**20

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TOO_DEEP = f"nested deeper than the limit of {MOST_DEPTH}"
_NO_TAGS = "YAML tags are not allowed; write plain values"
_WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("null", "~", ""), None),
}
_INTEGER = re.compile(r"[-+]?[0-9](_?[0-9]){0,29}")
_DECIMAL = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_TAG_DIRECTIVE = re.compile(r"(?<![^\n\r\x85\u2028\u2029])%TAG[ \t]")
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[][{}]|\r\n?|\n|[-+.\w]+')
_SLIPS = {
    r"(?m)^```": "remove the ``` lines",
    r"(?m)^[ \t]*+/[/*]": "a comment starts with #",
    r"(?m)^ *+\t": "indent with spaces, not tabs",
    r"(?m)^ *+\w++(:[^ \t\r\n]| *+=)": "put a colon and a plain space after each field's name",
}


class Mistake(Exception):
    def __init__(self, line: int | None, message: str) -> None:
        super().__init__(message)
        self.line = line

    def within(self, source: str) -> str:
        return f"{source}, line {self.line}: {self}" if self.line else f"{source}: {self}"


def decoded(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Mistake(line, f"not UTF-8 text ({error.reason}); save it as UTF-8") from None


def repeated(key: str, line: int, first: int) -> Mistake:
    return Mistake(line, f"{clip(key)}: repeated field, first given on line {first}")


def clip(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:77]}..."


class Reader:
    """`value` is the file's mapping. `lines` has, by the id of each list and mapping, the line of
    each item. PyYAML's own constructor keeps the last of two equal keys, reads 010 as 8, 1:30 as 90
    and 1e-3 as text, and has no limits, so values are built from its events."""

    def __init__(self, data: bytes) -> None:
        if len(data) > MOST_BYTES:
            raise Mistake(None, f"larger than the limit of {MOST_BYTES // 2**20} MiB")
        self.value: Any = None
        self.lines: dict[int, dict[str | int, int]] = {}
        # For each: its value, its counts of values and characters, and its height.
        self._anchors: dict[str, tuple[Any, int, int, int]] = {}
        self._count = self._characters = self._deepest = 0
        text = decoded(data)
        try:
            self._parse(_json_events(text) if _is_json(text) else _yaml_events(text))
        except yaml.MarkedYAMLError as error:
            raise _syntax_mistake(error, text) from None
        except yaml.reader.ReaderError as error:
            line = _line_at(text, text.find(chr(error.character)))
            raise Mistake(line, f"remove the control character U+{error.character:04X}") from None
        if not isinstance(self.value, dict):
            found = "the file is empty" if self.value is None else "no fields found"
            raise Mistake(None, f"{found}; expected lines such as 'name: value'")

    def _parse(self, events: Iterator[Any]) -> None:
        for event in events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._node(next(events), events, 1)
                if value is not None and self.value is not None:
                    raise Mistake(_line(event), "a second document; a file holds only one")
                if value is not None:
                    self.value = value

    def _node(self, event: Any, events: Iterator[Any], depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise Mistake(
                    _line(event),
                    f"*{clip(str(event.anchor))} names no anchor; quote text that starts with *",
                )
            value, count, characters, height = self._anchors[event.anchor]
            self._spend(event, count, characters, depth + height)
            return value
        count, characters = self._count, self._characters
        outer_deepest, self._deepest = self._deepest, 0
        if event.tag:
            raise Mistake(_line(event), _NO_TAGS)
        if isinstance(event, yaml.ScalarEvent):
            self._spend(event, 1, len(event.value), depth - 1)
            value = _scalar(event)
        else:
            self._spend(event, 1, 0, depth)
            is_list = isinstance(event, yaml.SequenceStartEvent)
            value = self._list(events, depth) if is_list else self._mapping(events, depth)
        if event.anchor:
            spent = self._count - count, self._characters - characters
            self._anchors[event.anchor] = value, *spent, self._deepest - depth
        self._deepest = max(self._deepest, outer_deepest)
        return value

    def _spend(self, event: Any, count: int, characters: int, depth: int) -> None:
        self._count += count
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MOST_DEPTH:
            raise Mistake(_line(event), _TOO_DEEP)
        if self._count > MOST_VALUES:
            raise Mistake(_line(event), f"expands past the limit of {MOST_VALUES:,} values")
        if self._characters > MOST_CHARACTERS:
            raise Mistake(_line(event), f"expands past the limit of {MOST_CHARACTERS:,} characters")

    def _list(self, events: Iterator[Any], depth: int) -> list[Any]:
        items: list[Any] = []
        lines = self.lines[id(items)] = {}
        while not isinstance(event := next(events), yaml.SequenceEndEvent):
            lines[len(items)] = _line(event)
            items.append(self._node(event, events, depth + 1))
        return items

    def _mapping(self, events: Iterator[Any], depth: int) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        lines = self.lines[id(fields)] = {}
        while not isinstance(event := next(events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise Mistake(
                    _line(event), "a field's name must be text; quote a value that starts with {"
                )
            if event.value in lines:
                raise repeated(event.value, _line(event), lines[event.value])
            self._characters += len(event.value)
            lines[event.value] = _line(event)
            fields[event.value] = self._node(next(events), events, depth + 1)
        if "<<" in fields:
            merged = fields.pop("<<")
            for other in merged if isinstance(merged, list) else [merged]:
                if not isinstance(other, dict):
                    raise Mistake(lines["<<"], "<< must name a mapping")
                for key in [key for key in other if key not in fields]:
                    fields[key], lines[key] = other[key], self.lines[id(other)][key]
        return fields


def _scalar(event: Any) -> Any:
    text = event.value
    if event.style:
        return text
    if _INTEGER.fullmatch(text):
        if re.match(r"[-+]?0.", text):  # [1,024] would be read as 1 and 24
            raise Mistake(
                _line(event),
                f"{text} is ambiguous; write a number with no leading zero or comma in it",
            )
        return int(text)
    if len(text) < 64 and _DECIMAL.fullmatch(text):
        return float(text)
    word = text.lower()
    return _WORDS.get(word, text) if text in (word, word.title(), word.upper()) else text


def _yaml_events(text: str) -> Iterator[Any]:
    if directive := _TAG_DIRECTIVE.search(text):  # libyaml compares each with all before it
        raise Mistake(_line_at(text, directive.start()), _NO_TAGS)
    return iter(yaml.parse(text, _LOADER))


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _json_events(text: str) -> Iterator[Any]:
    """libyaml refuses or alters some valid JSON, such as an escaped emoji or a leading tab."""
    mark = yaml.Mark("", 0, 0, 0, None, 0)
    yield yaml.DocumentStartEvent(mark)
    for match in _JSON_TOKEN.finditer(text):
        token = match[0]
        if token.isspace():
            mark = yaml.Mark("", 0, mark.line + 1, 0, None, 0)
        elif token in ("[", "{"):
            start = yaml.SequenceStartEvent if token == "[" else yaml.MappingStartEvent
            yield start(None, None, True, mark)
        elif token in ("]", "}"):
            yield yaml.SequenceEndEvent(mark) if token == "]" else yaml.MappingEndEvent(mark)
        elif token.startswith('"'):
            if re.search(r"[\ud800-\udfff]", value := json.loads(token)):
                raise Mistake(mark.line + 1, f"{clip(token)} escapes half of a character")
            yield yaml.ScalarEvent(None, None, (False, True), value, mark, style='"')
        else:
            yield yaml.ScalarEvent(None, None, (True, False), token, mark)


def _syntax_mistake(error: yaml.MarkedYAMLError, text: str) -> Mistake:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    if "nesting depth" in str(error.problem):  # the scanner's own limit; it reads ahead
        return Mistake(line, _TOO_DEEP)
    start = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
    context = f" {error.context}{start}" if error.context else ""
    hint = next((f"; {fix}" for slip, fix in _SLIPS.items() if re.search(slip, text)), "")
    return Mistake(line, f"not valid YAML or JSON: {error.problem}{context}{hint}")


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
