"""What every kind of file is read as: a header, and numbered lines of cells."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, time, timedelta
from typing import Any

from fullstop.errors import ConfigError

LINES_BEFORE_HEADER = 50
# The cell of a field that a JSON object lacks. It is not None, since null is a value.
ABSENT = ...
_SEPARATORS = re.compile(r"[\s_\-*().:/]+")


class CatalogueError(ConfigError):
    """A catalogue cannot be used as it is. The message names the place and the fix.

    `option` is the choice that can fix it, and `advice` says how on the command line. A form has fields instead.
    """

    def __init__(self, problem: str, option: str | None = None, advice: str = "") -> None:
        super().__init__(f"{problem} {advice}".strip())
        self.problem, self.option = problem, option


class SheetNeeded(CatalogueError):
    def __init__(self, name: str, sheets: list[str]) -> None:
        super().__init__(
            f"{name} has rows on the sheets {', '.join(map(repr, sheets))}.",
            "sheet",
            "Choose one with --sheet.",
        )
        self.sheets = sheets


@dataclass(frozen=True, slots=True)
class SheetValue:
    """A workbook's cell that is not text: what the sheet shows, and the value and format behind it."""

    text: str
    value: bool | int | float | date | time | timedelta
    number_format: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Unreadable:
    """A cell with no usable value. It stops a catalogue only if the rule reads its column."""

    reason: str

    def __str__(self) -> str:
        return ""


@dataclass
class Table:
    """A cell is text, one of the two classes above, or in JSON Lines any value."""

    name: str
    header: list[str]
    lines: Iterator[tuple[int, list[Any]]]
    header_line: int = 1
    sheet: str | None = None
    other_sheets: list[str] = field(default_factory=list)
    is_json: bool = False
    # Whether the text 1.234 may mean over a thousand: it does in the countries that separate cells with
    # semicolons, and a workbook does not say where it was typed.
    may_group_with_points: bool = False

    def error(self, line: int, problem: str, option: str | None = None, advice: str = "") -> CatalogueError:
        place = f"sheet {self.sheet!r}, row" if self.sheet else "line"
        return CatalogueError(f"{self.name}, {place} {line}: {problem}", option, advice)


def simplified(name: str) -> str:
    """The same for `Body (HTML)`, `body_html` and `bodyHtml`."""
    return _SEPARATORS.sub("", unicodedata.normalize("NFKC", name).casefold())


def header_rank(cells: Sequence[Any], key_names: Collection[str]) -> int:
    """How much a line looks like the header: 0 without a key column, and otherwise its number of names."""
    names = [simplified(str(cell)) for cell in cells if cell]
    return len(names) if any(name in key_names for name in names) else 0


def widest(lines: Sequence[Sequence[Any]]) -> int:
    """The first of the lines with the most cells. It stands in for a header that has no key column."""
    return max(range(len(lines)), key=lambda i: sum(map(bool, lines[i])))


def distinct(names: Iterable[str]) -> list[str]:
    """The second column named `Image` becomes `Image (2)`."""
    found: dict[str, None] = {}
    repeats: dict[str, int] = {}
    for name in names:
        label = name
        while label in found:
            repeats[name] = repeats.get(name, 1) + 1
            label = f"{name} ({repeats[name]})"
        found[label] = None
    return list(found)
