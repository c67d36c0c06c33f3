"""Reads YAML or JSON into plain values, in linear time and within fixed limits.

A plugin's build and ckreg, where this file is `_reader`, must read a catalog alike. The build may
run without ckreg, so nothing of it is imported.
"""

import contextlib
import json
import re
from itertools import repeat
from typing import Any

import yaml

MOST_BYTES = 4 * 2**20
MOST_DEPTH = 32
MOST_VALUES = 1_000_000
MOST_CHARACTERS = 16 * 2**20

_Loader: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_TOO_DEEP = f"nested deeper than the limit of {MOST_DEPTH}"
_NO_TAGS = "YAML tags are not allowed; write plain values"
_WORDS = {
    **dict.fromkeys(("true", "True", "TRUE", "yes", "Yes", "YES", "on", "On", "ON"), True),
    **dict.fromkeys(("false", "False", "FALSE", "no", "No", "NO", "off", "Off", "OFF"), False),
    **dict.fromkeys(("null", "Null", "NULL", "~", ""), None),
}
_INTEGER = re.compile(r"[-+]?[0-9](_?[0-9]){0,29}")
_DECIMAL = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_TAG_DIRECTIVE = re.compile(r"(?<![^\n\r\x85\u2028\u2029])%TAG[ \t]")
_AWKWARD_JSON = re.compile(r'[^\n -\[\]-~]|\s:|"[^"]{1000}')
_JSON_STRING = re.compile(r'("(?:[^"\\]++|\\.)*+")(?=(\s*+:)?)')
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


class Reader(_Loader):  # type: ignore[misc]
    """`value` is the file's mapping. `lines` has, by the id of each list and mapping, the line of
    each item. The base is PyYAML's plainest loader, since its safe one keeps the last of two equal
    keys, and reads 010 as 8, 1:30 as 90 and 1e-3 as text."""

    def __init__(self, data: bytes) -> None:
        if len(data) > MOST_BYTES:
            raise Mistake(None, f"larger than the limit of {MOST_BYTES // 2**20} MiB")
        self.value: Any = None
        self.lines: dict[int, dict[str | int, int]] = {}
        self._depth = self._values = 0
        text = _as_yaml(decoded(data))
        try:
            super().__init__(text)
            while node := self.check_node() and self.get_node():
                _size(node, {})
                if (value := self.construct_object(node)) is not None and self.value is not None:
                    line = _line_at(text, text.rfind("---", 0, node.start_mark.index))
                    raise Mistake(line, "a second document; a file holds only one")
                self.value = self.value if value is None else value
        except yaml.MarkedYAMLError as error:
            raise _syntax_mistake(error, text) from None
        except yaml.reader.ReaderError as error:
            line = _line_at(text, text.find(chr(error.character)))
            raise Mistake(line, f"remove the control character U+{error.character:04X}") from None
        if not isinstance(self.value, dict):
            found = "the file is empty" if self.value is None else "no fields found"
            raise Mistake(None, f"{found}; expected lines such as 'name: value'")

    def descend_resolver(self, parent: Any, index: Any) -> None:
        """PyYAML calls it before it parses each node, so a file past a limit is not read on."""
        self._values += index is not None
        _check_limits(parent, self._values, 0, self._depth)
        self._depth += 1

    def ascend_resolver(self) -> None:
        self._depth -= 1

    def resolve(self, *_: Any) -> None:
        """No node gets a tag but from the file."""

    def construct_scalar(self, node: Any) -> Any:
        text = node.value
        if node.style or len(text) >= 64:
            return text
        if _INTEGER.fullmatch(text):
            if re.match(r"[-+]?0.", text):  # [1,024] would be read as 1 and 24
                fix = "write a number with no leading zero or comma in it"
                raise Mistake(_line(node), f"{text} is ambiguous; {fix}")
            return int(text)
        return float(text) if _DECIMAL.fullmatch(text) else _WORDS.get(text, text)

    def construct_sequence(self, node: Any) -> list[Any]:
        items: list[Any] = super().construct_sequence(node)
        self.lines[id(items)] = dict(enumerate(map(_line, node.value)))
        return items

    def construct_mapping(self, node: Any) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        lines = self.lines[id(fields)] = {}
        for key, value in node.value:
            if key.value in lines:
                raise repeated(key.value, _line(key), lines[key.value])
            fields[key.value], lines[key.value] = self.construct_object(value), _line(key)
        merged = fields.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise Mistake(lines["<<"], "<< must name a mapping")
            for key in [key for key in other if key not in fields]:
                fields[key], lines[key] = other[key], self.lines[id(other)][key]
        return fields


def _size(node: Any, known: dict[yaml.Node, tuple[int, int, int]]) -> tuple[int, int, int]:
    """Its values, characters and height. An alias counts in full, without being expanded."""
    if node.tag:
        raise Mistake(_line(node), _NO_TAGS)
    if node.id == "scalar":
        return 1, len(node.value), 0
    if node not in known:
        known[node] = values, characters, height = 1, 0, 1  # PyYAML refuses a cycle later
        for key, child in node.value if node.id == "mapping" else zip(repeat(None), node.value):
            if key and key.id != "scalar":
                message = "a field's name must be text; quote a value that starts with {"
                raise Mistake(_line(key), message)
            more, text, below = _size(child, known)
            characters += text + (len(key.value) if key else 0)
            values, height = values + more, max(height, below + 1)
            _check_limits(key or child, values, characters, height)
        known[node] = values, characters, height
    return known[node]


def _check_limits(node: Any, values: int, characters: int, depth: int) -> None:
    if depth > MOST_DEPTH:
        raise Mistake(_line(node), _TOO_DEEP)
    if values > MOST_VALUES:
        raise Mistake(_line(node), f"expands past the limit of {MOST_VALUES:,} values")
    if characters > MOST_CHARACTERS:
        raise Mistake(_line(node), f"expands past the limit of {MOST_CHARACTERS:,} characters")


def _as_yaml(text: str) -> str:
    """libyaml refuses or alters some valid JSON, such as an escaped emoji or a leading tab."""

    def respelt(string: re.Match[str]) -> str:
        if re.search(r"[\ud800-\udfff]", value := json.loads(string[1])):
            line = _line_at(text, string.start())
            raise Mistake(line, f"{clip(string[1])} escapes half of a character")
        escaped = value.encode("unicode_escape").decode().replace('"', r"\"")
        return f'? "{escaped}"' if string[2] else f'"{escaped}"'  # ? allows a key of any length

    with contextlib.suppress(ValueError, RecursionError):  # from text that is not JSON
        if _AWKWARD_JSON.search(text) and isinstance(json.loads(text), dict):
            return _JSON_STRING.sub(respelt, text.replace("\t", " "))
    if directive := _TAG_DIRECTIVE.search(text):  # libyaml compares each with all before it
        raise Mistake(_line_at(text, directive.start()), _NO_TAGS)
    return text


def _syntax_mistake(error: yaml.MarkedYAMLError, text: str) -> Mistake:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    problem = f"{error.context} {error.problem}"
    if "nesting depth" in problem:  # the scanner's own limit; it reads ahead
        return Mistake(line, _TOO_DEEP)
    if error.problem_mark and re.search("undefined alias|recursive node|anchor;", problem):
        name = clip(re.split(r"[^\w-]", text[error.problem_mark.index + 1 :], maxsplit=1)[0])
        if error.context_mark:
            return Mistake(line, f"&{name} is repeated; give each anchor a name of its own")
        return Mistake(line, f"*{name} names no anchor; quote text that starts with *")
    start = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
    context = f" {error.context}{start}" if error.context else ""
    hint = next((f"; {fix}" for slip, fix in _SLIPS.items() if re.search(slip, text)), "")
    return Mistake(line, f"not valid YAML or JSON: {error.problem}{context}{hint}")


def _line(node: Any) -> int:
    return int(node.start_mark.line) + 1


def _line_at(text: str, position: int) -> int:
    return len(re.findall(r"\r\n?|\n", text[:position])) + 1
