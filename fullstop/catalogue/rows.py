"""A catalogue: a file read and checked to its end, before any of it is paid for."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePath
from typing import Any, BinaryIO, NamedTuple

from fullstop.catalogue import text_files, values
from fullstop.catalogue.mapping import Choices, Columns, RuleInputs
from fullstop.catalogue.scratch import DiskDict, DiskList
from fullstop.catalogue.table import ABSENT, CatalogueError, Table, Unreadable, simplified
from fullstop.common import jsontext, sizes

JSON_LINES = (".jsonl", ".ndjson")
# As `reuse_seconds`: an answer to the same request is good however old it is.
ANY_AGE = 10**9
TRIAL_ROWS = 10
_REQUEST_CHARACTERS = 4 * 2**20
_OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")
_FOOTER = re.compile(r"(grand |sub)?totals?:?|sum|```", re.IGNORECASE)
_KEY_CHARACTERS = 200
# Its number, its inputs and a hash of its cells.
_FirstLine = tuple[int, dict[str, Any], int]


class Row(NamedTuple):
    """What one run is asked."""

    line: int
    key: str
    inputs: dict[str, Any]


@dataclass(frozen=True)
class Feed:
    """Where an input comes from, for the user to check."""

    name: str
    column: str | None
    # What applies with no column, or where its cell is empty. ABSENT if nothing does.
    fallback: Any
    empty_cells: int
    suggestion: str | None

    def note(self) -> str:
        """What happens where no cell gives the input. Empty if every row has one."""
        if self.fallback is ABSENT:
            otherwise = "no value"
        else:
            shown = jsontext.dumps(self.fallback)
            otherwise = f"the default {shown if len(shown) <= 60 else shown[:60] + '...'}"
        if self.column is None:
            return f"every row gets {otherwise}"
        rows = (
            "1 row leaves it empty and gets"
            if self.empty_cells == 1
            else f"{self.empty_cells:,} rows leave it empty and get"
        )
        return f"{rows} {otherwise}" if self.empty_cells else ""


def read_table(file: BinaryIO, name: str, choices: Choices) -> Table:
    suffix = PurePath(name).suffix.lower()
    if suffix in _OTHER_SPREADSHEETS:
        raise CatalogueError(f"{name}: {suffix} files cannot be read. Save it as .xlsx or CSV.")
    if suffix in (".xlsx", ".xlsm"):
        from fullstop.catalogue.workbooks import read_workbook  # Late, since openpyxl is slow to import.

        return read_workbook(file, name, choices.key_names(), choices.sheet)
    if choices.sheet:
        raise CatalogueError(f"--sheet is for .xlsx workbooks, and {name} is not one.")
    lines = text_files.decoded_lines(file, name, choices.encoding)
    if suffix in JSON_LINES:
        return text_files.read_json_lines(lines, name)
    return text_files.read_csv(lines, name, choices.key_names())


def in_requests(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """As many rows at a time as one request may carry."""
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        if (size := size + len(repr(row.inputs))) > _REQUEST_CHARACTERS or len(chunk) == sizes.BATCH_ITEMS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


class Catalogue:
    """Each key is one row, which one run answers. The file's other lines are kept, to be given back."""

    def __init__(self, table: Table, rule: RuleInputs | None, choices: Choices) -> None:
        """Raises CatalogueError for the first thing in the file that is wrong.

        With no rule only the keys are read, which is enough to put results beside them.
        """
        self.table, self._rule, self._choices = table, rule or RuleInputs([]), choices
        self.columns = Columns(table)
        self.key_index = self.columns.key(choices.key_column)
        self.key_column = choices.key_column or self.columns.labels[self.key_index]
        self._feeds = self.columns.feeds(rule, choices.columns) if rule else {}
        self._fallbacks = {**self._rule.defaults, **choices.inputs}
        self._filled = Counter[str]()
        self._rows = DiskList[tuple[int, str, dict[str, Any]]]()
        # Each line's key, whether it is the first with that key, and its cells.
        self._lines = DiskList[tuple[str, bool, list[Any]]]()
        self.width = max((i for i, name in enumerate(table.header, 1) if name), default=0)
        try:
            if rule:
                self._check_feeds()
            self._read()
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def extra_lines(self) -> int:
        """The lines that need no run of their own, such as a product's variants and further images."""
        return len(self._lines) - len(self._rows)

    def summary(self) -> str:
        sheet = f" on the sheet {self.table.sheet!r}" if self.table.other_sheets else ""
        lines = "1 more line needs" if self.extra_lines == 1 else f"{self.extra_lines:,} more lines need"
        extra = f" {lines} no run." if self.extra_lines else ""
        return f"{len(self):,} row{'s' * (len(self) > 1)}{sheet}, with {self.key_column!r} as the key.{extra}"

    def rows(self, limit: int | None = None, after: int = 0) -> Iterator[Row]:
        for line, key, inputs in islice(self._rows, after, limit):
            yield Row(line, key, {**self._choices.inputs, **inputs})

    def lines(self) -> Iterator[tuple[str, bool, list[Any]]]:
        return iter(self._lines)

    def feeds(self) -> list[Feed]:
        found = []
        for name in dict.fromkeys((*self._rule.read, *self._feeds)):
            fallback = self._fallbacks.get(name, ABSENT)
            if name in self._feeds:
                column = self.columns.labels[self._feeds[name]]
                found.append(Feed(name, column, fallback, len(self) - self._filled[name], None))
            else:
                found.append(Feed(name, None, fallback, 0, self._suggestion(name)))
        return found

    def close(self) -> None:
        self._rows.close()
        self._lines.close()

    def _suggestion(self, name: str) -> str | None:
        column = self.columns.closest(name, self._feeds.values())
        return None if column is None else self.columns.option(name, column)

    def _check_feeds(self) -> None:
        unfed = [name for name in self._rule.read if name not in self._feeds]
        missing = [name for name in unfed if name in self._rule.needed and name not in self._fallbacks]
        if self._feeds and not missing:
            return
        if not self._rule.read:
            example = "{{ inputs." + (simplified(self.table.header[self.width - 1]) or "name") + " }}"
            problem = "no column feeds the prompt, since the rule reads no input"
            raise CatalogueError(
                f"{self.table.name}: {problem}. Put a column in it, as in {example}. {self.columns.listing()}"
            )
        problem = f"no column feeds {', '.join(missing) if self._feeds else 'the prompt'}"
        suggested = next(filter(None, map(self._suggestion, missing or unfed)), None)
        option = suggested or f"--column {(missing or unfed)[0]}=HEADER"
        fix = f"The rule reads: {', '.join(self._rule.read)}. Name an input's column, as in {option}."
        raise CatalogueError(f"{self.table.name}: {problem}.", "columns", f"{self.columns.listing()} {fix}")

    def _read(self) -> None:
        header = [simplified(name) for name in self.table.header]
        with closing(DiskDict[_FirstLine]()) as firsts:
            for line, cells in self.table.lines:
                if not any(cells) and not self.table.is_json:
                    continue
                cells += [""] * (len(header) - len(cells))
                key = self._key(line, cells)
                if simplified(key) == header[self.key_index] and _is_header(cells, header):
                    continue
                inputs = self._inputs(line, cells)
                if inputs and not key:
                    fix = "Fill it in, remove the row, or choose another --key-column."
                    raise self.table.error(line, f"it has no {self.key_column}.", "key_column", fix)
                this = (line, inputs, hash(repr(cells)))
                if is_first := bool(key) and firsts.add(key, this):
                    self._rows.append((line, key, inputs))
                    self._filled.update(inputs.keys())
                elif key and self._is_copy(key, this, firsts[key]):
                    continue
                self._lines.append((key, is_first, cells))
                if any(cells[self.width :]):
                    self.width = max(i for i, cell in enumerate(cells, 1) if cell)
        if not self._rows:
            raise CatalogueError(f"{self.table.name} has no rows.")
        if self._feeds and not self._filled:
            empty = ", ".join(self.columns.labels[i] for i in self._feeds.values())
            raise CatalogueError(
                f"{self.table.name}: no column feeds the prompt, since {empty} has no values."
            )

    def _key(self, line: int, cells: list[Any]) -> str:
        cell = cells[self.key_index]
        if self.table.is_json and type(cell) not in (str, int):
            return ""
        try:
            key = values.text_of(cell).strip()
        except ValueError as error:
            raise self.table.error(line, f"{self.key_column} {error}.") from None
        if len(key) > _KEY_CHARACTERS or "\0" in key:
            raise self.table.error(
                line, f"{self.key_column} must be text of up to {_KEY_CHARACTERS} characters."
            )
        if _FOOTER.fullmatch(key) and not self.table.is_json and not all(cells):
            raise self.table.error(line, f"{key!r} looks like a footer, not a row. Remove it.")
        return key

    def _inputs(self, line: int, cells: list[Any]) -> dict[str, Any]:
        """An empty cell is no input at all, so the rule's default applies."""
        inputs = {}
        for name, column in self._feeds.items():
            cell = cells[column]
            try:
                if self.table.is_json and not isinstance(cell, Unreadable):
                    if cell is not ABSENT:
                        inputs[name] = cell
                elif text := values.text_of(cell):
                    default = self._fallbacks.get(name)
                    inputs[name] = values.typed(cell, text, default, self.table.may_group_with_points)
            except ValueError as error:
                raise self.table.error(line, f"{self.columns.labels[column]} {error}.") from None
        return inputs

    def _is_copy(self, key: str, this: _FirstLine, first: _FirstLine) -> bool:
        """Refuses a line that repeats a key and would ask the model something else."""
        (line, inputs, digest), (first_line, first_inputs, first_digest) = this, first
        for name, value in () if self._choices.keep_first else inputs.items():
            if name not in first_inputs or not jsontext.same(value, first_inputs[name]):
                raise self.table.error(
                    line,
                    f"{self.key_column} {key!r} is also on line {first_line}, with another"
                    f" {self.columns.labels[self._feeds[name]]}.",
                    "keep_first",
                    "Choose a --key-column that tells them apart, or --keep-first to read each key's first line.",
                )
        return digest == first_digest


def _is_header(cells: list[Any], header: list[str]) -> bool:
    """Joined exports and printed pages repeat it."""
    return all(simplified(str(cell)) == name for cell, name in zip(cells, header, strict=False) if cell)
