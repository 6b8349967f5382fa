"""Reading CSV, as shops and spreadsheets save it, and JSON Lines."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from typing import Any, BinaryIO

from fullstop.catalogue.scratch import DiskList
from fullstop.catalogue.table import (
    ABSENT,
    LINES_BEFORE_HEADER,
    CatalogueError,
    Table,
    Unreadable,
    header_rank,
    widest,
)
from fullstop.common import sizes

_DELIMITERS = ",;\t|"
_QUOTED_CELL = r' *+"(?:[^"]++|"")*+"'
_NAME_THE_ENCODING = "Save it as UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16."


def decoded_lines(file: BinaryIO, name: str, encoding: str | None) -> Iterator[str]:
    try:
        text = io.TextIOWrapper(file, encoding or "utf-8")
    except LookupError:
        raise CatalogueError(
            f"There is no encoding named {encoding!r}.", "encoding", _NAME_THE_ENCODING
        ) from None
    try:
        for line in text:
            # Joined or edited files have their byte order mark after spaces, or on a later line.
            yield line.replace("\ufeff", "", 1) if line.lstrip().startswith("\ufeff") else line
    except UnicodeError:
        raise CatalogueError(
            f"{name} is not {encoding or 'UTF-8'} text.", "encoding", _NAME_THE_ENCODING
        ) from None


def read_csv(lines: Iterator[str], name: str, key_names: Collection[str]) -> Table:
    csv.field_size_limit(sizes.BODY_BYTES)
    head = list(islice(lines, LINES_BEFORE_HEADER))
    if not "".join(head).strip():
        raise CatalogueError(f"{name} is empty.")
    start, delimiter = _find_header(head, key_names)
    if "\0" in head[start]:
        raise CatalogueError(f"{name} is not text in this encoding.", "encoding", _NAME_THE_ENCODING)
    table = Table(name, [], iter(()), start + 1, may_group_with_points=delimiter == ";")
    table.lines = _records(table, chain(head[start:], lines), delimiter)
    table.header = next(table.lines)[1]
    return table


def _find_header(lines: list[str], key_names: Collection[str]) -> tuple[int, str]:
    """The header is the first line that has the key column, which also tells the delimiter."""
    splits: list[tuple[int, str, list[str]]] = []
    for number, line in enumerate(lines):
        ways = {d: next(csv.reader([line], delimiter=d, skipinitialspace=True), []) for d in _DELIMITERS}
        rank, _, delimiter = max((header_rank(cells, key_names), d == ",", d) for d, cells in ways.items())
        if rank:
            return number, delimiter
        splits += ((number, delimiter, cells) for delimiter, cells in ways.items())
    return splits[widest([cells for _, _, cells in splits])][:2]


def _records(table: Table, lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[Any]]]:
    """The csv module's strict mode refuses a space after a quoted cell, and its lenient mode lets an unclosed
    quote swallow the rows after it. So records are read leniently, and their quotes are checked here."""
    between = re.escape(delimiter)
    quoted = rf"{_QUOTED_CELL}[^\S{between}]*+(?={between}|\Z)"
    cell = rf'(?:{quoted}|(?! *+")[^{between}]*+)'
    well_quoted = re.compile(rf"{cell}(?:{between}{cell})*+")
    as_typed = re.compile(rf"(?:\A|{between})(?:({quoted})|([^{between}]*))")
    read: list[str] = []

    def remembered() -> Iterator[str]:
        for text in lines:
            read.append(text)
            yield text

    line = table.header_line
    unclosed = "a quoted cell is not closed properly. Write a quote inside a cell as two quotes."
    try:
        for cells in csv.reader(remembered(), delimiter=delimiter, skipinitialspace=True):
            record = "".join(read)
            if '"' in record and not well_quoted.fullmatch(record):
                # A cell such as `"Big" cup` keeps its quotes, where they leave no doubt about the other cells.
                typed = [q.strip()[1:-1].replace('""', '"') or bare for q, bare in as_typed.findall(record)]
                if len(read) > 1 or len(typed) != len(cells) or cells[-1].endswith("\n"):
                    raise table.error(line, unclosed)
                cells = typed
            cells = [text.strip() for text in cells]
            if table.header and any(cells[len(table.header) :]):
                raise table.error(
                    line, f"it has more cells than the header. Quote a cell that holds {delimiter!r}."
                )
            yield line, cells
            line += len(read)
            read.clear()
    except csv.Error:
        raise table.error(line, unclosed) from None


def read_json_lines(lines: Iterator[str], name: str) -> Table:
    """Any line may bring a new field, so the header is known only after the last."""
    table = Table(name, [], iter(()), is_json=True)
    fields: dict[str, Any] = {}
    objects = DiskList[tuple[int, dict[str, Any]]]()

    def cells() -> Iterator[tuple[int, list[Any]]]:
        with closing(objects):
            for line, row in objects:
                yield line, [row.get(field, ABSENT) for field in fields]

    for line, text in enumerate(lines, 1):
        if text.strip():
            objects.append((line, row := _json_object(table, line, text)))
            fields |= row
            if len(fields) > sizes.CATALOGUE_COLUMNS:
                raise table.error(line, f"the file has over {sizes.CATALOGUE_COLUMNS:,} different fields.")
    if not objects:
        raise CatalogueError(f"{name} is empty.")
    table.header, table.lines = list(fields), cells()
    return table


def _json_object(table: Table, line: int, text: str) -> dict[str, Any]:
    try:
        row = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise table.error(line, f"it is not JSON ({getattr(error, 'msg', error)}).") from None
    if not isinstance(row, dict):
        raise table.error(line, "each line must be one JSON object.")
    for name, value in row.items():
        try:
            sizes.check_shape(value)
        except ValueError as error:
            row[name] = Unreadable(str(error))
    return row
