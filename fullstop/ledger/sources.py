"""Where a rollup's numbers come from. Each stretch of time is read from the smallest table that can answer.

A question without labels reads the call sums. A question about one label reads the label sums of the periods
that have them. Whatever is left, such as the odd minutes at either end, is read from the calls themselves.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import orjson
from sqlalchemy import (
    ColumnElement,
    Select,
    Table,
    Text,
    and_,
    bindparam,
    case,
    cast,
    func,
    literal_column,
    null,
    select,
)
from sqlmodel import col

from fullstop.common import clock
from fullstop.ledger import periods
from fullstop.ledger.pacing import paced
from fullstop.ledger.questions import RollupQuery
from fullstop.ledger.sums import CUBES, MEASURES, total
from fullstop.store import search
from fullstop.store.deltas import QUARTER
from fullstop.store.lookups import Lookup, made_between, numbers
from fullstop.store.rows import columns_of, shape_of
from fullstop.store.sql import among, label
from fullstop.store.tables.ledger import Call, Calls, Outcome
from fullstop.store.tables.sums import CallSum, CallSums, DroppedSums, LabelPeriod, LabelPeriods, LabelSum
from fullstop.store.tx import Tx

_CALLS, _CALL_SUMS, _LABEL_SUMS = (shape_of(row).table for row in (Call, CallSum, LabelSum))
# The measures that are not a column of a call.
_OF_CALLS: dict[str, Any] = {
    "calls": literal_column("1"),
    "wasted_cost": case((col(Calls.outcome) != Outcome.OK, col(Calls.cost))),
    "unpriced_calls": case((col(Calls.cost).is_(None), literal_column("1"))),
}
_QUARTER = QUARTER * clock.SECOND
# Reading more calls than this one by one is slower than reading through their stretch of time.
_MOST_LOOKED_UP = 100_000

_LONGEST = (col(CallSums.cube) == "total", col(CallSums.period) >= periods.period(periods.GRAINS[0], 0))
_FIRST_AND_LAST = select(
    select(func.min(CallSums.period)).where(*_LONGEST).scalar_subquery(),
    select(func.max(CallSums.period)).where(*_LONGEST).scalar_subquery(),
)
_DROPPED = select(col(DroppedSums.period)).where(col(DroppedSums.cube) == bindparam("cube"))
_SUMMED = select(*columns_of(LabelPeriod)).where(col(LabelPeriods.kept).is_not(None))
_STILL_SUMMED = select(func.count()).where(
    col(LabelPeriods.kept).is_not(None), among(LabelPeriods.claim, "claims")
)


class _Summed(NamedTuple):
    """A period that can answer a question about a label. With no cube, none of its calls has the label."""

    start: int
    end: int
    period: int
    cube: str | None
    claim: str


class Sources:
    """Each statement selects a slot (the start of a local hour, day or month), the groups, and the measures."""

    def __init__(self, tx: Tx, query: RollupQuery) -> None:
        self._tx, self._query = tx, query
        self._dimensions = {*query.columns, *query.wanted.dimensions()}
        self._labels = list({*query.labels, *query.wanted.labels})
        # Each of these ends with its slot.
        self._call_periods: list[tuple[int, ...]] = []
        self._label_periods: dict[str, list[tuple[int, ...]]] = defaultdict(list)
        self._spans: list[tuple[int, ...]] = []
        self._claims: list[str] = []
        self._cube = self._smallest(CUBES)
        self._dropped = set(tx.column(_DROPPED, cube=self._cube))
        if span := self._span():
            self._divide(*span)

    def statements(self) -> list[Select[*tuple[Any, ...]]]:
        found = [self._from_label_sums(cube, asked) for cube, asked in self._label_periods.items()]
        if self._call_periods:
            found.append(self._from_call_sums())
        if self._spans:
            found.append(self._from_calls())
        return found

    def still_valid(self) -> bool:
        """False if some of the sums were dropped, or being made again, while they were read."""
        if self._call_periods and len(self._tx.column(_DROPPED, cube=self._cube)) != len(self._dropped):
            return False
        return not self._claims or self._tx.value(_STILL_SUMMED, claims=self._claims) == len(self._claims)

    def _span(self) -> tuple[int, int] | None:
        """The time asked about, cut down to the periods that have calls."""
        ((first, last),) = self._tx.execute(_FIRST_AND_LAST)
        if first is None:
            return None
        wanted = self._query.wanted
        since = max(periods.start_of(first) * clock.SECOND, wanted.since or 0)
        until = periods.end_of(last) * clock.SECOND
        until = until if wanted.until is None else min(until, wanted.until)
        return (since, until) if since < until else None

    def _divide(self, since: int, until: int) -> None:
        query = self._query
        has_sums = not query.wanted.run and len(self._labels) <= 1
        summed = self._summed(since, until) if has_sums and self._labels else []
        seconds = (since // clock.SECOND, -(-until // clock.SECOND))
        for first, last in paced(self._tx, periods.slots(*seconds, query.unit, query.timezone)):
            slot = first if query.unit else 0
            start, end = max(first * clock.SECOND, since), min(last * clock.SECOND, until)
            if not has_sums:
                self._read_calls(start, end, slot)
            elif self._labels:
                self._divide_for_label(summed, start, end, slot)
            else:
                self._divide_into_periods(start, end, slot)

    def _divide_into_periods(self, since: int, until: int, slot: int) -> None:
        start = min(since + -since % _QUARTER, until)
        end = max(until - until % _QUARTER, start)
        self._read_calls(since, start, slot)
        for period in periods.cover(start // clock.SECOND, end // clock.SECOND):
            self._read_period(period, slot)
        self._read_calls(end, until, slot)

    def _divide_for_label(self, summed: list[_Summed], since: int, until: int, slot: int) -> None:
        reached = since
        for found in summed[bisect_left(summed, (since,)) : bisect_left(summed, (until,))]:
            if found.start < reached or found.end > until:
                continue
            self._read_calls(reached, found.start, slot)
            if found.cube:
                self._label_periods[found.cube].append((found.period, slot))
                self._claims.append(found.claim)
            elif not self._query.wanted.labels:
                self._read_period(found.period, slot)
            reached = found.end
        self._read_calls(reached, until, slot)

    def _read_period(self, period: int, slot: int) -> None:
        if periods.first_in_day(period) in self._dropped:
            self._read_calls(
                periods.start_of(period) * clock.SECOND, periods.end_of(period) * clock.SECOND, slot
            )
        else:
            self._call_periods.append((period, slot))

    def _read_calls(self, since: int, until: int, slot: int) -> None:
        if since < until:
            self._spans.append((since, until, slot))

    def _summed(self, since: int, until: int) -> list[_Summed]:
        """In order of their starts, and the longest first."""
        starts = periods.start_of(shape_of(LabelPeriod).table.c.period)
        rows = self._tx.execute(_SUMMED.where(starts.between(since // clock.SECOND, until // clock.SECOND)))
        found = []
        for period, _, claim, kept in paced(self._tx, rows):
            cubes = orjson.loads(kept).get(self._labels[0])
            cube = self._smallest(cubes or ())
            if cube or cubes is None:
                start, end = periods.start_of(period) * clock.SECOND, periods.end_of(period) * clock.SECOND
                found.append(_Summed(start, end, period, cube, claim))
        return sorted(found, key=lambda summed: (summed.start, -summed.end))

    def _smallest(self, cubes: Iterable[str]) -> str | None:
        return next((cube for cube in cubes if self._dimensions <= {*CUBES[cube]}), None)

    def _from_call_sums(self) -> Select[*tuple[Any, ...]]:
        return self._from_sums(_CALL_SUMS, self._call_periods, {"cube": self._cube}, cast(null(), Text))

    def _from_label_sums(self, cube: str, asked: list[tuple[int, ...]]) -> Select[*tuple[Any, ...]]:
        equal = {"name": self._labels[0], "cube": cube}
        if self._query.wanted.labels:
            equal["value"] = self._query.wanted.labels[self._labels[0]]
        statement = self._from_sums(_LABEL_SUMS, asked, equal, func.nullif(_LABEL_SUMS.c.value, ""))
        # No label's value is empty, though that is how the calls without one are stored.
        return statement.where(_LABEL_SUMS.c.value != "") if "value" in equal else statement

    def _from_sums(
        self, table: Table, asked: list[tuple[int, ...]], equal: dict[str, Any], value: ColumnElement[Any]
    ) -> Select[*tuple[Any, ...]]:
        query, wanted = self._query, numbers(self._tx, ("period", "slot"), asked)
        matches = (table.c[name] == given for name, given in (equal | query.wanted.dimensions()).items())
        return select(
            wanted.c.slot,
            *(table.c[name] for name in query.columns),
            *(value.label(None) for _ in query.labels),
            *(table.c[name] for name in MEASURES),
        ).select_from(Lookup(wanted, table, and_(table.c.period == wanted.c.period, *matches)))

    def _from_calls(self) -> Select[*tuple[Any, ...]]:
        query, spans = self._query, numbers(self._tx, ("since", "until", "slot"), self._spans)
        conditions = replace(query.wanted, since=None, until=None).conditions()
        if (term := self._rare_term()) is None:
            calls: Any = Lookup(
                spans, _CALLS, and_(made_between(_CALLS, spans.c.since, spans.c.until), *conditions)
            )
        else:
            entry = search.ENTRIES.c
            in_span = and_(entry.term == term, entry.at >= spans.c.since, entry.at < spans.c.until)
            calls = search.join_rows(Lookup(spans, search.ENTRIES, in_span), _CALLS, conditions)
        # Grouping by the labels' whole text reads them once per group, not once per call. They come first
        # because SQLite sorts fastest when the first column tells most rows apart.
        groups = [*([_CALLS.c.labels] if query.labels else []), *(_CALLS.c[name] for name in query.columns)]
        measures = (total(_OF_CALLS.get(name, _CALLS.c.get(name))).label(name) for name in MEASURES)
        statement = select(
            spans.c.slot,
            *(_CALLS.c[name] for name in query.columns),
            *(label(_CALLS.c.labels, name).label(None) for name in query.labels),
            *measures,
        )
        return statement.select_from(calls).group_by(*groups, spans.c.slot)

    def _rare_term(self) -> int | None:
        since, until = self._spans[0][0], self._spans[-1][1]
        if not (terms := self._query.wanted.terms()):
            return None
        term = search.rarest(self._tx, terms, since, until)
        return term if search.count(self._tx, term, since, until, _MOST_LOOKED_UP) < _MOST_LOOKED_UP else None
