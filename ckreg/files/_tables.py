"""Reads and writes CSV, as spreadsheets save it and open it."""

import csv
import difflib
import io
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ckreg._errors import FileError
from ckreg.files._reader import MOST_BYTES, Mistake, clip, decoded
from ckreg.files._schemas import not_one_of
from ckreg.files._settings import Setting, path_of, read_setting

_MOST_COLUMNS = 256
_MOST_TITLES = 10
# A spreadsheet may split a cell again at a semicolon or a tab.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[^\S\t\r\n]*+\"*+[-=+@])")
_NUMBER_OR_DATE = re.compile(
    r"(?i)true|false|(?=.*\d)([-+\d\s.,:/%$()e]|[ap]m|"
    r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}+)++"
)
_WHOLE = re.compile(r"0|[1-9]\d{0,10}")


class TableRow(NamedTuple):
    line: int
    settings: list[Setting]  # an empty cell gives none
    labels: dict[str, str]


class Table(NamedTuple):
    columns: list[str]
    labels: list[str]  # the columns that are no fields
    rows: list[TableRow]


def read_table(source: str, data: bytes, fields: Collection[str]) -> Table:
    try:
        if len(data) > MOST_BYTES:
            raise Mistake(None, f"larger than the limit of {MOST_BYTES // 2**20} MiB")
        if not (records := _records(_without_titles(decoded(data), fields))):
            raise Mistake(None, "the file is empty; expected a header such as m,n,k")
        header, labels = _header(*records[0], fields)
        if len(records) == 1:
            raise Mistake(None, "there is no row below the header")
        rows = [_row(line, cells, header, labels) for line, cells in records[1:]]
    except Mistake as mistake:
        raise FileError(mistake.within(source)) from None
    return Table([name for name in header if name], labels, rows)


def _without_titles(text: str, fields: Collection[str]) -> str:
    """Blanks the lines above the header, unless one has numbers and so may be a problem."""
    *lines, _ = parts = re.split(r"\r\n?|\n", text + "\n", maxsplit=_MOST_TITLES + 1)
    rows = [[cell.strip('" ') for cell in re.split("[,;\t]", line)] for line in lines]
    named = [sum(path_of(cell)[0] in fields for cell in row) for row in rows]
    header = named.index(max(named))
    if any(re.fullmatch(r"\[?\d+\]?", cell) for row in rows[:header] for cell in row):
        return text
    return "\n".join([""] * header + parts[header:]) if header else text


def _records(text: str) -> list[tuple[int, list[str]]]:
    """The rows that are not empty, each with the line on which it starts."""
    header = next(iter(text.lstrip().splitlines()), "")
    lines, separator = io.StringIO(text, newline=""), max(",;\t", key=header.count)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    records, line = [], 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                records.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise Mistake(line, f"not valid CSV: {error}; check its quotes") from None
    return records


def _header(line: int, cells: list[str], fields: Collection[str]) -> tuple[list[str], list[str]]:
    header: list[str] = []
    labels = []
    if not any(path_of(cell)[0] in fields for cell in cells):
        found = clip(", ".join(filter(None, cells)))
        raise Mistake(
            line, f"{found!r} names no field; the first row must be a header such as m,n,k"
        )
    if any(cells[_MOST_COLUMNS:]):
        raise Mistake(line, f"more columns than the limit of {_MOST_COLUMNS}")
    for cell in cells:
        path = path_of(cell)
        name = ".".join(path) if path[0] in fields else cell
        if name and name in header:
            raise Mistake(line, f"the column {clip(name)} is repeated")
        if name and path[0] not in fields:
            if difflib.get_close_matches(clip(path[0]), fields, cutoff=0.7):  # likely misspelt
                raise Mistake(line, not_one_of("field", path[0], fields))
            labels.append(name)
        header.append(name)
    return header, labels


def _row(line: int, cells: list[str], header: list[str], labels: list[str]) -> TableRow:
    row = TableRow(line, [], {})
    for index, cell in enumerate(cells):
        if cell and not (index < len(header) and header[index]):
            raise Mistake(
                line,
                f"column {index + 1} has {clip(cell)!r} but no name in the header; "
                'a cell that holds the separator needs quotes, as in "[16,128]"',
            )
    for name, cell in zip(header, cells, strict=False):
        if name in labels:
            row.labels[name] = cell
        elif cell:
            try:
                row.settings.append(read_setting(name, cell))
            except Mistake as mistake:
                raise Mistake(line, str(mistake)) from None
    return row


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_kept_as_text, row) for row in rows)
    return text.getvalue()


def _kept_as_text(value: object) -> object:
    """An apostrophe goes before text that a spreadsheet would run, or turn into a date."""
    if not isinstance(value, str) or _WHOLE.fullmatch(value):
        return value
    text = _FORMULA.sub(r"\1'", value.replace("\r\n", "\n").replace("\r", "\n"))
    return f"'{text}" if _NUMBER_OR_DATE.fullmatch(text) else text
