"""Rollups: sums of usage rows by any mix of dimensions.

The database adds up and sorts, since a rollup can have 100,000 items and Python would hold up the process.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from operator import add, itemgetter
from typing import Any

from sqlalchemy import select, union_all

from fullstop.common import clock
from fullstop.errors import invalid
from fullstop.ledger import periods
from fullstop.ledger.pacing import paced, parts
from fullstop.ledger.questions import COLUMNS
from fullstop.ledger.questions import RollupQuery as RollupQuery
from fullstop.ledger.sources import Sources
from fullstop.ledger.sums import MEASURES, Sums, total
from fullstop.ledger.usage import tag
from fullstop.store.tx import Tx

MOST_ITEMS = 500_000
# The values of the `by` fields.
Group = tuple[Any, ...]
# As the database gives it: a slot, the query's columns and labels, and the measures.
Cell = Sequence[Any]
_MEASURES = slice(-len(MEASURES), None)


@dataclass
class Rollup:
    """Latest first, then dearest first."""

    query: RollupQuery
    rows: list[Cell]
    total: Sums

    @property
    def by(self) -> list[str]:
        return self.query.by

    @cached_property
    def items(self) -> dict[Group, Sums]:
        """All at once, so only for a rollup that is known to be small."""
        return dict(map(self._reader(), self.rows))

    def first(self, count: int) -> "Rollup":
        return replace(self, rows=self.rows[:count])

    def drain(self) -> Iterator[tuple[Group, Sums]]:
        """Give up the items one by one, so that neither making nor freeing them takes one long pause."""
        read = self._reader()
        self.rows.reverse()
        while self.rows:
            yield read(self.rows.pop())

    def _reader(self) -> Callable[[Cell], tuple[Group, Sums]]:
        fields = [_field_reader(self.query, name) for name in self.by]
        return lambda cell: (tuple([read(cell) for read in fields]), Sums(*cell[_MEASURES]))


def names_in(by: str) -> list[str]:
    return [name.strip() for name in by.split(",") if name.strip()]


def rollup(tx: Tx, query: RollupQuery) -> Rollup:
    """Fold first, or the last second's calls are missed."""
    if (rows := cells(tx, query, MOST_ITEMS)) is None:
        raise invalid("by", f"gives over {MOST_ITEMS:,} items; ask for a shorter time or fewer fields")
    totals = [0] * len(MEASURES)
    for part in paced(tx, parts(rows, 1000), 1):
        totals = list(map(add, totals, map(sum, list(zip(*part, strict=True))[_MEASURES])))
    return Rollup(query, rows, Sums(*totals))


def cells(tx: Tx, query: RollupQuery, most: int) -> list[Cell] | None:
    """None if there are more than `most`."""
    while statements := (sources := Sources(tx, query)).statements():
        columns = list(union_all(*statements).subquery().c)
        slot, *groups = columns[: _MEASURES.start]
        sums = dict(zip(MEASURES, map(total, columns[_MEASURES]), strict=True))
        statement = (
            select(slot, *groups, *sums.values())
            .group_by(*groups, slot)
            .having(sums["calls"] > 0)
            .order_by(slot.desc(), sums["cost"].desc(), sums["calls"].desc(), *groups)
        )
        rows = tx.execute(statement.limit(most + 1))
        if sources.still_valid():
            return list(rows) if len(rows) <= most else None
    return []


def _field_reader(query: RollupQuery, name: str) -> Callable[[Cell], Any]:
    columns = ["slot", *query.columns, *(f"label.{label}" for label in query.labels)]
    if name == "tag":
        step, outcome = columns.index("step"), columns.index("outcome")
        return lambda cell: tag(cell[step], cell[outcome])
    if name not in periods.UNITS:
        return itemgetter(columns.index(COLUMNS.get(name, (name,))[0]))

    @cache
    def when(slot: int) -> str:
        if name == "hour":
            return f"{clock.to_datetime(slot * clock.SECOND):%Y-%m-%dT%H:%M:%SZ}"
        day = clock.day_of(slot * clock.SECOND, query.timezone)
        return day if name == "day" else day[:7]

    return lambda cell: when(cell[0])
