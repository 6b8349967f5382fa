"""Rollups: sums of usage rows by any mix of dimensions.

Whole quarter hours come from the smallest cube that has the dimensions asked for. The odd minutes at either
end, and the mixes of labels that no cube keeps, come from the rows themselves.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, repeat
from operator import add, itemgetter, neg
from typing import Any

from fullstop.common import clock
from fullstop.errors import invalid
from fullstop.ledger import periods
from fullstop.ledger.deltas import CUBES, DIMENSIONS, MEASURES
from fullstop.ledger.usage import CallFilter, tag
from fullstop.rules.schema import LABEL_NAME
from fullstop.store.pages import Where, label_sql
from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx

_COLUMNS = {name.removesuffix("_id"): (name,) for name in DIMENSIONS} | {"tag": ("step", "outcome")}
_OF_ROWS = {
    "calls": "1",
    "wasted_cost": "CASE WHEN outcome <> 'ok' THEN cost END",
    "unpriced_calls": "CASE WHEN cost IS NULL THEN 1 END",
}
_TOTALS = ", ".join(f"CAST(sum({name}) AS BIGINT)" for name in MEASURES)
_QUARTER = periods.QUARTER * clock.SECOND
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
            if not is_label and name not in (*_COLUMNS, "day", "hour"):
                known = ", ".join((*_COLUMNS, "day", "hour", "label.NAME"))
                raise invalid("by", f"{name[:80]!r} is not one of {known}")
        if len(self.by) > 16:
            raise invalid("by", "at most 16 fields")
        self.unit = "hour" if "hour" in self.by else "day" if "day" in self.by else None
        self.columns = list(dict.fromkeys(c for name in self.by for c in _COLUMNS.get(name, ())))
        self.labels = [name.removeprefix("label.") for name in self.by if name.startswith("label.")]


def names_in(by: str) -> list[str]:
    return [name.strip() for name in by.split(",") if name.strip()]


def rollup(tx: Tx, query: RollupQuery) -> tuple[list[Row], Row]:
    """The items and their total, with money in ticks. Fold first, or the last second's calls are missed."""
    sums: dict[tuple[Any, ...], Any] = {}
    width = len(MEASURES)
    for cell in _cells(tx, query):
        key, values = cell[:-width], cell[-width:]
        sums[key] = tuple(map(add, sums[key], values)) if key in sums else values
    # Latest first, then dearest first. An answer can have 100,000 items, so it is built by column.
    cost, calls = MEASURES.index("cost"), MEASURES.index("calls")
    cells = [
        (key[0], values[cost], values[calls], key, values) for key, values in sums.items() if values[calls]
    ]
    cells.sort(key=itemgetter(0, 1, 2), reverse=True)
    keys, measures = [cell[3] for cell in cells], [cell[4] for cell in cells]
    columns = [*(map(_reader(query, name), keys) for name in query.by), *zip(*measures, strict=True)]
    names = (*query.by, *MEASURES)
    items = list(map(dict, map(zip, repeat(names), zip(*columns, strict=True))))
    total = [sum(column) for column in zip(*sums.values(), strict=True)] or [0] * width
    return items, dict(zip(MEASURES, total, strict=True))


def _reader(query: RollupQuery, name: str) -> Callable[[tuple[Any, ...]], Any]:
    """Gives one of the `by` fields from a cell's slot and columns."""
    columns = ["slot", *query.columns, *(f"label.{label}" for label in query.labels)]
    if name == "tag":
        step, outcome = columns.index("step"), columns.index("outcome")
        return lambda key: tag(key[step], key[outcome])
    if name not in ("day", "hour"):
        return itemgetter(columns.index(_COLUMNS.get(name, (name,))[0]))

    @cache
    def when(slot: int) -> str:
        if name == "day":
            return clock.day_of(slot * clock.SECOND, query.timezone)
        return f"{clock.to_datetime(slot * clock.SECOND):%Y-%m-%dT%H:%M:%SZ}"

    return lambda key: when(key[0])


def _cells(tx: Tx, query: RollupQuery) -> Cells:
    days = "FROM rollups WHERE cube = 'total' AND period >= :days"
    sql = f"SELECT (SELECT min(period) {days}), (SELECT max(period) {days})"
    ((first, last),) = tx.text_run(sql, days=periods.period(periods.DAY, 0))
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
        (period, slot)
        for slot, slot_end in periods.slots(start, end, query.unit, query.timezone)
        for period in periods.cover(max(slot, start), min(slot_end, end))
    ]
    params = {
        "periods": [period for period, _ in pairs],
        "slots": [slot for _, slot in pairs],
        "pairs": pairs,
    }
    asked = (
        "unnest(CAST(:periods AS BIGINT[]), CAST(:slots AS BIGINT[])) AS asked(wanted, slot)"
        if tx.postgres
        else "(SELECT json_extract(value, '$[0]') AS wanted, json_extract(value, '$[1]') AS slot"
        " FROM json_each(:pairs) LIMIT -1) AS asked"
    )
    label = next(iter(query.wanted.labels.values()), None)
    # The calls without a label are what the labelled ones leave of the total. One statement reads both,
    # since a fold between two would show labelled calls as unlabelled.
    with_rest = query.labels and label is None
    where = Where().add("cube IN (?, 'total')" if with_rest else "cube = ?", cube)
    where.add("period = wanted").add("label = ?", label)
    for column, value in query.wanted.dimensions().items():
        where.add(f"{column} = ?", value)
    columns = ["CASE WHEN cube <> 'total' THEN label END"] if query.labels else query.columns
    groups = ", ".join(["slot" if query.unit else "0 * period", *columns])
    found = f"rollups WHERE {where}"
    if tx.postgres:
        # This makes it look up each period. Left to itself, it scans all history for a few hundred.
        found = f"LATERAL (SELECT * FROM {found} OFFSET 0) AS found"
    sql = f"SELECT {groups}, {_TOTALS} FROM {asked} CROSS JOIN {found} GROUP BY {groups}"
    cells = list(map(tuple, tx.text_run(sql, **params, **where.params)))
    yield from cells
    if with_rest:
        yield from ((slot, None, *map(neg, values)) for slot, value, *values in cells if value is not None)


def _from_rows(tx: Tx, query: RollupQuery, since: int, until: int) -> Cells:
    if since >= until:
        return
    where = query.wanted.where(tx).add("id >= ?", clock.first_id_at(since))
    where.add("id < ?", clock.first_id_at(until))
    # Grouping by the labels' whole text reads them once per group, not once per row. They come first
    # because SQLite sorts fastest when the first column tells most rows apart.
    columns = [*(["labels"] if query.labels else []), *query.columns]
    quarter = f"created_at / {_QUARTER}" if query.unit else "0"
    grouped = [*columns, quarter] if query.unit else columns
    sums = [f"coalesce(sum({_OF_ROWS.get(name, name)}), 0) AS {name}" for name in MEASURES]
    inner = f"SELECT {', '.join([*columns, *sums])}, {quarter} AS quarter FROM calls WHERE {where}"
    inner += f" GROUP BY {', '.join(grouped)}" if grouped else ""
    groups = ", ".join(["quarter", *query.columns, *(label_sql(tx, name) for name in query.labels)])
    rows = tx.text_run(f"SELECT {groups}, {_TOTALS} FROM ({inner}) AS sums GROUP BY {groups}", **where.params)
    slots: dict[int, int] = {}
    for number, *rest in rows:
        if number not in slots:
            start = number * periods.QUARTER
            slots[number] = next(periods.slots(start, start + 1, query.unit, query.timezone))[0]
        yield slots[number], *rest
