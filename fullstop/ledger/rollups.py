"""Rollups: sums of usage rows by any mix of dimensions.

Whole quarter hours come from the smallest cube that has the dimensions asked for. The odd minutes at either
end, and the mixes of labels that no cube keeps, come from the rows themselves.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain, repeat, starmap
from operator import add, itemgetter, neg
from typing import Any

from sqlalchemy import (
    ARRAY,
    BigInteger,
    FromClause,
    bindparam,
    case,
    func,
    literal,
    literal_column,
    select,
    true,
)
from sqlmodel import col

from fullstop.common import clock
from fullstop.errors import invalid
from fullstop.ledger import periods
from fullstop.ledger.sums import CUBES, MEASURES, Sums, total
from fullstop.ledger.usage import CallFilter, tag
from fullstop.rules.schema import LABEL_NAME
from fullstop.store.deltas import DIMENSIONS, QUARTER
from fullstop.store.rows import shape_of
from fullstop.store.sql import among, label
from fullstop.store.tables import ledger
from fullstop.store.tables.ledger import Calls, Outcome, Rollups
from fullstop.store.tx import Tx

_COLUMNS = {name.removesuffix("_id"): (name,) for name in DIMENSIONS} | {"tag": ("step", "outcome")}
_CALLS, _ROLLUPS = shape_of(ledger.Call).table, shape_of(ledger.Rollup).table
_OF_ROWS: dict[str, Any] = {
    "calls": literal_column("1"),
    "wasted_cost": case((col(Calls.outcome) != Outcome.OK, col(Calls.cost))),
    "unpriced_calls": case((col(Calls.cost).is_(None), literal_column("1"))),
}
_DAYS = (col(Rollups.cube) == "total", col(Rollups.period) >= periods.period(periods.DAY, 0))
_FIRST_AND_LAST_DAY = select(
    select(func.min(Rollups.period)).where(*_DAYS).scalar_subquery(),
    select(func.max(Rollups.period)).where(*_DAYS).scalar_subquery(),
)
_QUARTER = QUARTER * clock.SECOND
# A cell is the start of its day or hour, its columns' values, and its measures.
Cells = Iterator[tuple[Any, ...]]


@dataclass
class RollupQuery:
    by: list[str]
    wanted: CallFilter = field(default_factory=CallFilter)
    timezone: str = "UTC"

    def __post_init__(self) -> None:
        self.by = list(dict.fromkeys(self.by))
        for name in self.by:
            is_label = name.startswith("label.") and re.fullmatch(LABEL_NAME, name.removeprefix("label."))
            if not is_label and name not in (*_COLUMNS, *periods.UNITS):
                known = ", ".join((*_COLUMNS, *periods.UNITS, "label.NAME"))
                raise invalid("by", f"{name[:80]!r} is not one of {known}")
        if len(self.by) > 16:
            raise invalid("by", "at most 16 fields")
        self.unit = next((unit for unit in periods.UNITS if unit in self.by), None)
        self.columns = list(dict.fromkeys(c for name in self.by for c in _COLUMNS.get(name, ())))
        self.labels = [name.removeprefix("label.") for name in self.by if name.startswith("label.")]


@dataclass
class Rollup:
    by: list[str]
    # Keyed by the values of `by`. Latest first, then dearest first.
    items: dict[tuple[Any, ...], Sums]
    total: Sums


def names_in(by: str) -> list[str]:
    return [name.strip() for name in by.split(",") if name.strip()]


def rollup(tx: Tx, query: RollupQuery) -> Rollup:
    """Fold first, or the last second's calls are missed."""
    sums: dict[tuple[Any, ...], Any] = {}
    width = len(MEASURES)
    for cell in _cells(tx, query):
        key, values = cell[:-width], cell[-width:]
        sums[key] = tuple(map(add, sums[key], values)) if key in sums else values
    # An answer can have 100,000 items, so it is built by column.
    cost, calls = MEASURES.index("cost"), MEASURES.index("calls")
    cells = [
        (key[0], values[cost], values[calls], key, values) for key, values in sums.items() if values[calls]
    ]
    cells.sort(key=itemgetter(0, 1, 2), reverse=True)
    keys, measures = [cell[3] for cell in cells], [cell[4] for cell in cells]
    columns = [map(_reader(query, name), keys) for name in query.by]
    groups = zip(*columns, strict=True) if columns else repeat((), len(keys))
    items = dict(zip(groups, starmap(Sums, measures), strict=True))
    return Rollup(query.by, items, Sums(*map(sum, zip(*sums.values(), strict=True))))


def _reader(query: RollupQuery, name: str) -> Callable[[tuple[Any, ...]], Any]:
    """Gives one of the `by` fields from a cell's slot and columns."""
    columns = ["slot", *query.columns, *(f"label.{label}" for label in query.labels)]
    if name == "tag":
        step, outcome = columns.index("step"), columns.index("outcome")
        return lambda key: tag(key[step], key[outcome])
    if name not in periods.UNITS:
        return itemgetter(columns.index(_COLUMNS.get(name, (name,))[0]))

    @cache
    def when(slot: int) -> str:
        if name == "hour":
            return f"{clock.to_datetime(slot * clock.SECOND):%Y-%m-%dT%H:%M:%SZ}"
        day = clock.day_of(slot * clock.SECOND, query.timezone)
        return day if name == "day" else day[:7]

    return lambda key: when(key[0])


def _cells(tx: Tx, query: RollupQuery) -> Cells:
    ((first, last),) = tx.execute(_FIRST_AND_LAST_DAY)
    if first is None:
        return iter(())
    wanted = query.wanted
    since = max(periods.start_of(first) * clock.SECOND, wanted.since or 0)
    until = (periods.start_of(last) + periods.DAY) * clock.SECOND
    until = until if wanted.until is None else min(until, wanted.until)
    start, end = since + -since % _QUARTER, until - until % _QUARTER
    cube = _cube(query)
    if cube is None or start >= end:
        return _from_rows(tx, query, since, until)
    return chain(
        _from_rows(tx, query, since, start),
        _from_cubes(tx, query, cube, start // clock.SECOND, end // clock.SECOND),
        _from_rows(tx, query, end, until),
    )


def _cube(query: RollupQuery) -> str | None:
    needed = {*query.columns, *query.wanted.dimensions()}
    labels = {*query.labels, *query.wanted.labels}
    if query.wanted.run or len(labels) > 1 or (labels and needed):
        return None
    return (
        f"label.{labels.pop()}" if labels else next(cube for cube, kept in CUBES.items() if needed <= {*kept})
    )


def _from_cubes(tx: Tx, query: RollupQuery, cube: str, start: int, end: int) -> Cells:
    pairs = [
        (period, slot if query.unit else 0)
        for slot, slot_end in periods.slots(start, end, query.unit, query.timezone)
        for period in periods.cover(max(slot, start), min(slot_end, end))
    ]
    asked = _as_table(tx, pairs)
    value = next(iter(query.wanted.labels.values()), None)
    # The calls without a label are what the labelled ones leave of the total. One statement reads both,
    # since a fold between two would show labelled calls as unlabelled.
    with_rest = query.labels and value is None
    equal = query.wanted.dimensions() | ({} if value is None else {"label": value})
    rows = select(_ROLLUPS).where(
        among(Rollups.cube, [cube, "total"]) if with_rest else col(Rollups.cube) == cube,
        *(_ROLLUPS.c[name] == wanted for name, wanted in equal.items()),
    )
    found: FromClause
    if tx.postgres:
        # This makes it look up each period. Left to itself, it scans all history for a few hundred.
        found = rows.where(col(Rollups.period) == asked.c.period).offset(0).lateral()
        joined = asked.join(found, true())
    else:
        # SQLite keeps the order of an outer join's tables. An empty period gives a row of no calls.
        found = _ROLLUPS
        joined = asked.outerjoin(found, (found.c.period == asked.c.period) & rows.whereclause)
    columns: list[Any] = [found.c[name] for name in query.columns]
    if query.labels:
        columns = [case((found.c.cube != literal_column("'total'"), found.c.label))]
    groups = [asked.c.slot, *columns]
    statement = select(*groups, *(total(found.c[name]) for name in MEASURES)).select_from(joined)
    cells = list(map(tuple, tx.execute(statement.group_by(*groups))))
    yield from cells
    if with_rest:
        yield from ((slot, None, *map(neg, values)) for slot, value, *values in cells if value is not None)


def _as_table(tx: Tx, pairs: list[tuple[int, int]]) -> FromClause:
    if tx.postgres:
        arrays = (literal(list(numbers), ARRAY(BigInteger)) for numbers in zip(*pairs, strict=True))
        return func.unnest(*arrays).table_valued("period", "slot").render_derived()
    each = func.json_each(bindparam("pairs", pairs)).table_valued("value")
    period, slot = (func.json_extract(each.c.value, f"$[{i}]") for i in range(2))
    # A limit makes SQLite read each pair once, and not once for each row that it finds.
    return select(period.label("period"), slot.label("slot")).limit(len(pairs)).subquery()


def _from_rows(tx: Tx, query: RollupQuery, since: int, until: int) -> Cells:
    if since >= until:
        return
    # Grouping by the labels' whole text reads them once per group, not once per row. They come first
    # because SQLite sorts fastest when the first column tells most rows apart.
    columns: list[Any] = [_CALLS.c[name] for name in (*(["labels"] if query.labels else []), *query.columns)]
    if query.unit:
        columns.append((_CALLS.c.created_at // literal_column(str(_QUARTER), BigInteger)).label("quarter"))
    measures = (func.sum(_OF_ROWS.get(name, _CALLS.c.get(name))).label(name) for name in MEASURES)
    conditions = replace(query.wanted, since=since, until=until).conditions()
    inner = select(*columns, *measures).where(*conditions).group_by(*columns).subquery()
    groups = [*(inner.c[name] for name in query.columns), *(label(inner.c.labels, n) for n in query.labels)]
    totals = [total(inner.c[name]) for name in MEASURES]
    if not query.unit:
        yield from ((0, *row) for row in tx.execute(select(*groups, *totals).group_by(*groups)))
        return
    slots: dict[int, int] = {}
    groups.insert(0, inner.c.quarter)
    for number, *rest in tx.execute(select(*groups, *totals).group_by(*groups)):
        if number not in slots:
            start = number * QUARTER
            slots[number] = next(periods.slots(start, start + 1, query.unit, query.timezone))[0]
        yield slots[number], *rest
