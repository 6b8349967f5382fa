"""Reading a catalogue: CSV as spreadsheets save it, or JSON Lines."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from fullstop.common import sizes
from fullstop.common.files import opened
from fullstop.errors import ConfigError

Rows = Iterator[tuple[int, str, dict[str, Any]]]
_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 50
_NOT_A_PRODUCT = re.compile(r"(grand |sub)?totals?:?|sum|```", re.IGNORECASE)


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson")


def read_rows(path: Path, key_column: str, known: set[str]) -> Rows:
    """Each row's line number, key and inputs. A column is matched to a `known` name in any letter case."""
    with opened(path) as file:
        for line, row in (
            _json_lines(path, file) if is_json_lines(path) else _csv(path, file, key_column, known)
        ):
            key = row.get(key_column)
            if isinstance(key, bool) or not isinstance(key, str | int) or not str(key).strip():
                raise ConfigError(
                    f"{path}, line {line}: it has no {key_column}. Fill it in or remove the row."
                )
            yield line, str(key).strip(), row


def _json_lines(path: Path, file: TextIO) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, text in enumerate(file, 1):
        if text.strip():
            try:
                sizes.check_shape(row := json.loads(text))
            except (ValueError, RecursionError) as error:
                raise ConfigError(
                    f"{path}, line {line}: it is not JSON ({getattr(error, 'msg', error)})."
                ) from None
            if not isinstance(row, dict):
                raise ConfigError(f"{path}, line {line}: each line must be one JSON object.")
            yield line, row


def _plain(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def _csv(path: Path, file: TextIO, key_column: str, known: set[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    csv.field_size_limit(sizes.BODY_BYTES)
    head = list(islice(file, _LINES_BEFORE_HEADER))
    start, delimiter = _find_header(path, head, key_column)
    reader = csv.reader(chain(head[start:], file), delimiter=delimiter, skipinitialspace=True, strict=True)
    spelled = {_plain(name): name for name in (*known, key_column)}
    line = start + 1
    try:
        names = [
            cell.strip() if cell.strip() in known else spelled.get(_plain(cell), cell.strip())
            for cell in next(reader)
        ]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise ConfigError(f"{path}, line {line}: two columns are named {twice[0]!r}.")
        line = start + reader.line_num + 1
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells[len(names) :]):
                raise ConfigError(
                    f"{path}, line {line}: it has more cells than the header. Quote a cell that holds {delimiter!r}."
                )
            # An empty cell is no input at all, so the rule's default applies.
            row = {name: cell for name, cell in zip(names, cells, strict=False) if name and cell}
            is_header_again = all(_plain(cell) == _plain(name) for name, cell in row.items())
            key = row.get(key_column, "")
            if len(row) < len(names) and _NOT_A_PRODUCT.fullmatch(key):
                raise ConfigError(f"{path}, line {line}: {key!r} looks like a footer, not a row. Remove it.")
            if not is_header_again:
                yield line, row
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(f"{path}, line {line}: a quoted cell is not closed properly ({error}).") from None


def _find_header(path: Path, lines: list[str], key_column: str) -> tuple[int, str]:
    """The header is the first line that has the key column, which also tells the delimiter."""
    for number, line in enumerate(lines):
        splits = {
            d: [_plain(cell) for cell in next(csv.reader([line], delimiter=d, skipinitialspace=True), [])]
            for d in _DELIMITERS
        }
        if found := [d for d, names in splits.items() if _plain(key_column) in names]:
            return number, max(found, key=lambda d: len(splits[d]))
    first = next((line.strip()[:200] for line in lines if line.strip()), "")
    raise ConfigError(f"{path}: no header has a column named {key_column!r}. The file starts: {first!r}")
