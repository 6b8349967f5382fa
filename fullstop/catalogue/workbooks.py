"""Reading an xlsx workbook, with each cell as its sheet shows it."""

import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, BinaryIO

import openpyxl
from openpyxl.utils.escape import unescape
from openpyxl.worksheet.cell_range import CellRange

from fullstop.catalogue.number_formats import show_number, show_time
from fullstop.catalogue.table import (
    LINES_BEFORE_HEADER,
    CatalogueError,
    SheetNeeded,
    SheetValue,
    Table,
    Unreadable,
    header_rank,
    widest,
)
from fullstop.common import jsontext, sizes

Lines = Iterator[tuple[int, list[Any]]]
_MERGED_RANGE = re.compile(rb'mergeCell ref="([A-Z]{1,3}\d{1,7}:[A-Z]{1,3}\d{1,7})"')
_UNCALCULATED = Unreadable("is a formula with no saved value. Open the workbook in a spreadsheet and save it")
_SAVE_AS_CSV = "Save the sheet as CSV, which has no limit."


def read_workbook(file: BinaryIO, name: str, key_names: Collection[str], sheet: str | None) -> Table:
    with _reading(name):
        _check_size(file, name)
        book = openpyxl.load_workbook(file, read_only=True, keep_links=False)
        titles = [found.title for found in book.worksheets if found.sheet_state == "visible"]
        if sheet is None:
            sheet = _only_sheet_with_key(book, file, name, titles, key_names)
        elif not (named := [s.title for s in book.worksheets if s.title.casefold() == sheet.casefold()]):
            raise CatalogueError(f"{name} has no sheet {sheet!r}. Its sheets are {_listed(titles)}.")
        else:
            sheet = named[0]
        lines = _lines(book[sheet], file, name)
        head = [cells for _, cells in islice(lines, LINES_BEFORE_HEADER)]
        if not any(map(any, head)):
            raise CatalogueError(f"{name}: sheet {sheet!r} is empty.")
        start = next((i for i, cells in enumerate(head) if header_rank(cells, key_names)), widest(head))
        body = _with_merged_cells(chain(enumerate(head[start + 1 :], start + 2), lines), _merged(book[sheet]))
    others = [title for title in titles if title != sheet]
    return Table(
        name, [str(cell) for cell in head[start]], body, start + 1, sheet, others, may_group_with_points=True
    )


@contextmanager
def _reading(name: str) -> Iterator[None]:
    warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions, which are not read.
    try:
        yield
    except CatalogueError:
        raise
    except Exception as error:
        # openpyxl has no error of its own for a damaged file: it raises whatever its parsing runs into.
        reason = str(error).strip("'\"").partition("\n")[0][:100]
        raise CatalogueError(
            f"{name} cannot be read as a workbook ({reason}). Save it as .xlsx or CSV."
        ) from None


def _check_size(file: BinaryIO, name: str) -> None:
    """A zip file lists its sizes, so nothing is unpacked for this. Pictures are never read, and do not count."""
    size = sum(part.file_size for part in zipfile.ZipFile(file).infolist() if "/media/" not in part.filename)
    if size > sizes.WORKBOOK_BYTES:
        limit = f"{size // 2**20:,} MB, and the limit is {sizes.WORKBOOK_BYTES // 2**20} MB"
        raise CatalogueError(f"{name} unpacks to {limit}. {_SAVE_AS_CSV}")


def _only_sheet_with_key(
    book: Any, file: BinaryIO, name: str, titles: list[str], key_names: Collection[str]
) -> str:
    def has_key(title: str) -> bool:
        head = islice(_lines(book[title], file, name), LINES_BEFORE_HEADER)
        return any(header_rank(cells, key_names) for _, cells in head)

    found = list(filter(has_key, titles)) if len(titles) > 1 else titles
    if len(found) > 1:
        raise SheetNeeded(name, found)
    return (found or titles)[0]


def _listed(titles: list[str]) -> str:
    return ", ".join(map(repr, titles))


def _rows(sheet: Any, first: int = 1) -> Iterator[tuple[int, tuple[Any, ...]]]:
    sheet.reset_dimensions()  # Many exporters declare a wrong size, which would cut the sheet short.
    return enumerate(sheet.iter_rows(min_row=first), first)


def _lines(sheet: Any, file: BinaryIO, name: str) -> Lines:
    """openpyxl gives either formulas or their values, and only both tell a missing value from an empty cell.
    The second reading starts at the first formula, so that most exports are read once."""
    with _reading(name):
        values = None
        for number, row in _rows(sheet):
            if number > sizes.SHEET_ROWS:
                raise CatalogueError(f"{name} has over {sizes.SHEET_ROWS:,} rows. {_SAVE_AS_CSV}")
            if values is None and any(cell.data_type == "f" for cell in row):
                book = openpyxl.load_workbook(file, read_only=True, keep_links=False, data_only=True)
                values = _rows(book[sheet.title], number)
            calculated = next(values)[1] if values else row
            yield number, list(map(_shown, row, calculated))


def _shown(written: Any, cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        return (
            (jsontext.whole_characters(unescape(value)) if "_x" in value else value)
            .replace("\r\n", "\n")
            .strip()
        )
    if value is None:
        return _UNCALCULATED if written.data_type == "f" and cell.data_type == "n" else ""
    number_format = cell.number_format or "General"
    if isinstance(value, bool):
        return SheetValue(str(value).upper(), value, number_format)
    if isinstance(value, int | float):
        return SheetValue(show_number(value, number_format), value, number_format)
    return SheetValue(show_time(value, number_format), value, number_format)


def _merged(sheet: Any) -> list[CellRange]:
    """The ranges merged down several rows. They follow the rows in the file, so openpyxl's stream omits them."""
    found: set[bytes] = set()
    with sheet._get_source() as source:
        tail = b""
        while chunk := source.read(2**20):
            found.update(_MERGED_RANGE.findall(tail + chunk))
            tail = chunk[-64:]
    ranges = (CellRange(text.decode()) for text in found)
    return [merged for merged in ranges if merged.max_row > merged.min_row]


def _with_merged_cells(lines: Lines, ranges: list[CellRange]) -> Lines:
    """A cell merged down several rows belongs to each of them, though only the first stores it."""
    waiting = sorted(ranges, key=lambda merged: merged.min_row, reverse=True)
    open_cells: dict[int, tuple[int, Any]] = {}
    for number, cells in lines:
        for column, (last_row, value) in list(open_cells.items()):
            if number > last_row:
                del open_cells[column]
            else:
                cells += [""] * (column + 1 - len(cells))
                cells[column] = value
        while waiting and waiting[-1].min_row <= number:
            merged = waiting.pop()
            if merged.min_row == number and merged.min_col <= len(cells):
                open_cells[merged.min_col - 1] = merged.max_row, cells[merged.min_col - 1]
        yield number, cells
