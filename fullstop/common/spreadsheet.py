"""CSV that is safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import Any

from fullstop.common import jsontext

_FORMULA = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
_NEGATIVE_NUMBER = re.compile(r"-[0-9][0-9,.]*")


def cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, str):
        text = value.replace("\x00", "\ufffd")
        could_run = text.lstrip().startswith(_FORMULA) or text.startswith(("\t", "\r"))
        return f"'{text}" if could_run and not _NEGATIVE_NUMBER.fullmatch(text) else text
    return jsontext.dumps(value) if isinstance(value, dict | list | bool) else value


class _Echo:
    """A file that gives back what is written to it, which `writerow` then returns."""

    def write(self, text: str) -> str:
        return text


def each_line(rows: Iterable[Iterable[Any]]) -> Iterator[str]:
    writer = csv.writer(_Echo())
    return (writer.writerow(map(cell, row)) for row in rows)


def lines(rows: Iterable[Iterable[Any]]) -> str:
    return "".join(each_line(rows))
