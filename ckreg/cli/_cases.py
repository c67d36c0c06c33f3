"""The problems that a command's files and `field=value` words describe."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
import typer
import yaml

from ckreg._errors import ArgumentError, FileError
from ckreg.cli._output import complain
from ckreg.contracts._problem import Problem, build_problem, read_fields, schema_of
from ckreg.dispatch._factory import Factory
from ckreg.files._documents import Document, read_bytes
from ckreg.files._reader import MOST_BYTES, Mistake, clip
from ckreg.files._settings import Setting, path_of, read_setting
from ckreg.files._tables import read_table

PROBLEM = typer.Argument(
    metavar="PROBLEM",
    show_default=False,
    help="Files in YAML or JSON, a CSV with a problem in each row, or - for standard input; "
    "and words such as k=4096, which set a field in all of them.",
)
Words = Annotated[list[str], PROBLEM]

_COMMAND_LINE, _INPUT = "the command line", "standard input"
_TABLES = ".csv", ".tsv"
_SUFFIXES = ".yaml", ".yml", ".json", *_TABLES
_FIELD = re.compile(r"[A-Za-z_][\w.-]*=")
_HEADER = re.compile(rb"(\xef\xbb\xbf)?\s*+[\w\",;][^:=\r\n]*+[\r\n]")  # YAML would have a colon

Operations = Mapping[str, type[Problem]]


@dataclass
class Case:
    """One problem, and where it was given."""

    file: str
    document: Document
    schema: type[Problem]
    fields: dict[str, Any]
    line: int | None = None  # of a table's row
    columns: dict[str, Any] = field(default_factory=dict)  # and its values

    @property
    def place(self) -> str:
        return self.document.source

    @property
    def cells(self) -> str:
        """A row's values as words."""
        given = [(name, value) for name, value in self.columns.items() if value not in (None, "")]
        text = " ".join(f"{name}={spelt(value)}" for name, value in given)
        return "".join(c if c.isprintable() else " " for c in text)

    @property
    def title(self) -> str:
        return f"{self.place}: {self.cells}" if self.columns else self.place

    def problem(self) -> Problem:
        return build_problem(self.document, self.schema, self.fields)


def spelt(value: Any) -> Any:
    """A list or a mapping in a description's syntax."""
    if not isinstance(value, list | dict):
        return value
    text = yaml.safe_dump(value, default_flow_style=True, sort_keys=False, width=2**30)
    return re.sub(r"(?<=\d), (?=\d)", ",", text.strip())


def is_sweep(cases: Sequence[Case]) -> bool:
    """A table of one row is a sweep too, so that its results have the form of any table's."""
    return len(cases) > 1 or cases[0].line is not None


def read_cases(factory: Factory, words: Sequence[str]) -> list[Case]:
    files = [word for word in words if _is_file(word)]
    settings = _read_words([word for word in words if word not in files])
    for word in files:
        if "=" in word[:1] or (word.startswith(("[", "{")) and not os.path.exists(word)):
            raise ArgumentError(f"{_COMMAND_LINE}: write field=value as one word, with no spaces")
    if files.count("-") > 1:
        raise ArgumentError("- is given twice, but standard input can be read only once")
    operations = factory.registry.operations
    if not files:
        return [_case(_COMMAND_LINE, Document(_COMMAND_LINE), operations, settings)]
    return [case for file in files for case in _read_file(file, operations, settings)]


def _is_file(word: str) -> bool:
    return not _FIELD.match(word) or word.lower().endswith(_SUFFIXES) or os.path.isfile(word)


def _read_words(words: Sequence[str]) -> list[Setting]:
    settings: dict[tuple[str, ...], Setting] = {}
    for word in words:
        name, _, text = word.partition("=")
        try:
            if slip := _shell_slip(name, text, repeated=path_of(name) in settings):
                raise Mistake(None, f"{clip(word)}: {slip}")
            settings[path_of(name)] = read_setting(name, text)
        except Mistake as mistake:
            raise ArgumentError(mistake.within(_COMMAND_LINE)) from None
    return list(settings.values())


def _shell_slip(name: str, text: str, repeated: bool) -> str | None:
    if not text:
        return "there is no value after the ="
    if sum(map(text.count, "[{")) > sum(map(text.count, "]}")):
        return "a bracket is not closed. The shell splits at spaces, so quote the whole word"
    if text.endswith("-"):
        return "the shell took the > of -> to name a file for the output; quote the whole word"
    if repeated:
        return f"{name} is given twice. If the shell expanded braces, quote the whole word"
    return None


def _read_file(word: str, operations: Operations, settings: list[Setting]) -> Iterator[Case]:
    if word == "-":
        if sys.stdin is None:
            raise FileError(f"{_INPUT} is closed")
        file, data = _INPUT, sys.stdin.buffer.read(MOST_BYTES + 1)
        is_table = bool(_HEADER.match(data))
    else:
        file = str(Path(word))
        if file.lower().endswith((".xlsx", ".xls", ".ods")):
            raise FileError(f"{file}: save the sheet as CSV, and give that file")
        data, is_table = read_bytes(file), file.lower().endswith(_TABLES)
    if not is_table:
        yield _case(file, Document(file, data), operations, settings)
        return

    fields = ["operation", *(f for each in operations.values() for f in each.__struct_fields__)]
    table = read_table(file, data, dict.fromkeys(fields))
    for row in table.rows:
        document = Document(f"{file}, line {row.line}")
        schema = _apply(document, operations, row.settings, settings)
        columns = {
            name: row.labels.get(name, "") if name in table.labels else _at(document, schema, name)
            for name in table.columns
        }
        yield Case(file, document, *read_fields(document, operations), row.line, columns)
    if table.labels:
        complain(f"{file}: not a field, so only a label: {', '.join(map(repr, table.labels))}")


def _at(document: Document, schema: type[Problem], column: str) -> Any:
    path = path_of(column)
    value = document.get(path, exact=path[0] in schema.case_sensitive)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return msgspec.to_builtins(value)  # a copy, since the document's goes into lower case


def _case(file: str, document: Document, operations: Operations, words: list[Setting]) -> Case:
    _apply(document, operations, [], words)
    return Case(file, document, *read_fields(document, operations))


def _apply(
    document: Document, operations: Operations, cells: list[Setting], words: list[Setting]
) -> type[Problem]:
    """Words go over cells, and a part such as dtype.b over the whole."""
    of_words = f"{document.source}, with {_COMMAND_LINE}" if cells else _COMMAND_LINE
    changes = [
        (*setting, origin)
        for settings, origin in ((cells, document.source), (words, of_words))
        for setting in sorted(settings, key=lambda setting: len(setting.path))
    ]
    for path, value, origin in changes:
        if path == ("operation",):
            document.set(path, value, origin)
    if cells and document.get(["operation"]) is None:
        raise document.error(
            (), "missing field operation; add that column, or a word such as operation=grouped_gemm"
        )
    schema = schema_of(document, operations)
    for path, value, origin in changes:
        whole = document.get(path[:1])
        if path[1:] and isinstance(whole, str) and (part := _main_part(schema, path[0])):
            document.set((path[0], part), whole, origin)
        document.set(path, value, origin, exact=path[0] in schema.case_sensitive)
    return schema


def _main_part(schema: type[Problem], name: str) -> str | None:
    """The part that a field's short form gives: `dtype: bf16` is `dtype: {a: bf16}`."""
    for each in msgspec.structs.fields(schema):
        for form in get_args(each.type) if each.name == name else ():
            if isinstance(form, type) and issubclass(form, msgspec.Struct):
                return form.__struct_fields__[0]
    return None
