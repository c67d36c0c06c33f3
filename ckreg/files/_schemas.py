"""Converts plain values to a schema, and says in plain words where they do not fit it."""

import difflib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import msgspec.inspect as schemas

from ckreg.files._reader import clip

Location = tuple[str | int, ...]


class Misfit(Exception):
    def __init__(self, location: Location, message: str) -> None:
        super().__init__(message)
        self.location = location


def convert(value: Any, schema: Any) -> Any:
    try:
        return msgspec.convert(value, schema, strict=False)
    except msgspec.ValidationError as error:
        raise Misfit(*_explain(error, value, schema)) from None


def about(location: Location, message: str) -> str:
    """The message, after the name of the field unless it starts with that."""
    field = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in location)[1:]
    named = message.startswith(field) and not re.match(r"\w", message[len(field) :])
    return message if named or not field else f"{clip(field)}: {message}"


def not_one_of(what: str, name: Any, allowed: Iterable[Any]) -> str:
    """The message for a name that is not known, with the likeliest one that is."""
    name, names = clip(str(name)), list(dict.fromkeys(map(str, allowed)))
    close = difflib.get_close_matches(name, names, 1)
    guess = f" (did you mean {close[0]!r}?)" if close else ""
    return f"unknown {what} {name!r}{guess}; allowed: {', '.join(names) or 'none'}"


def _explain(error: Exception, value: Any, schema: Any) -> tuple[Location, str]:
    """Where msgspec's error is, and its message with what is allowed there."""
    message, _, path = str(error).partition(" - at `$")
    steps = [name or index for name, index in re.findall(r"\.([^.[`]+)|\[([^]]+)\]", path)]
    location: list[str | int] = []
    types = _options([schemas.type_info(schema)])
    for step in steps:
        key = _failing_key(value, types) if step == "..." else int(step) if step.isdigit() else step
        location.append(key)
        value, types = value[key], _options(_members(_tagged(types, value), key))

    types = _tagged(types, value)
    structs = [t for t in types if isinstance(t, schemas.StructType)]
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", message, re.DOTALL):
        names = [field.encode_name for struct in structs for field in struct.fields]
        return (*location, unknown[1]), not_one_of("field", unknown[1], names)
    literals = [v for t in types if isinstance(t, schemas.LiteralType) for v in t.values]
    if literals and message.startswith("Invalid"):
        return tuple(location), not_one_of("value", value, literals)
    for old, new in _PLAIN_WORDS.items():
        message = re.sub(old, new, message)
    message = message.replace("`", "")
    if message.startswith("expected") and isinstance(value, str | int | float):
        message += f" ({clip(repr(value))})"
    if message.startswith("expected text") and isinstance(value, bool):
        message += "; quote text such as 'on' or 'no'"
    return tuple(location), message


_PLAIN_WORDS = {
    r"^Object missing required": "missing",
    r"^Expected": "expected",
    r"\bint\b(?=`| \|)": "a whole number",
    r"\bfloat\b(?=`| \|)": "a decimal number",
    r"\bstr\b(?=`| \|)": "text",
    r"\bbool\b(?=`| \|)": "true or false",
    r"\barray\b(?=`| \|)": "a list",
    r"\bobject\b(?=`| \|)": "a mapping",
    r"\bnull`": "nothing`",
    r" \| ": " or ",
}


def _options(types: Iterable[schemas.Type]) -> list[schemas.Type]:
    found: list[schemas.Type] = []
    for each in types:
        if isinstance(each, schemas.Metadata):
            found += _options([each.type])
        elif isinstance(each, schemas.UnionType):
            found += _options(each.types)
        else:
            found.append(each)
    return found


def _tagged(types: list[schemas.Type], value: Any) -> list[schemas.Type]:
    """The member of a tagged union that `value` names, or else all of `types`."""
    fields = value if isinstance(value, dict) else {}
    return [
        t
        for t in types
        if isinstance(t, schemas.StructType) and t.tag_field and fields.get(t.tag_field) == t.tag
    ] or types


def _members(types: Sequence[schemas.Type], key: str | int) -> Iterator[schemas.Type]:
    for each in types:
        if isinstance(each, schemas.StructType):
            yield from (field.type for field in each.fields if field.encode_name == key)
            if each.tag_field == key and each.tag is not None:
                yield schemas.LiteralType((str(each.tag),))
        elif isinstance(each, schemas.DictType):
            yield each.value_type
        elif isinstance(each, schemas.CollectionType):
            yield each.item_type


def _failing_key(value: dict[str, Any], types: list[schemas.Type]) -> str:
    """msgspec writes [...] for the key of a mapping, so find the entry that it refused."""
    mappings = [t.value_type for t in types if isinstance(t, schemas.DictType)]
    for key, schema in itertools.product(value, _options(mappings)):
        try:
            msgspec.convert(value[key], _python_type(schema), strict=False)
        except msgspec.ValidationError:
            return str(key)
    return next(iter(value))


def _python_type(schema: schemas.Type) -> Any:
    if isinstance(schema, schemas.StructType):
        return schema.cls
    return int if isinstance(schema, schemas.IntType) else Any
