"""The index that finds runs and calls by label, and by how they failed.

It holds hashes and times, so it keeps no one's text. It only says where to look: a row that it leads to must
still meet the conditions, so an entry that is out of date does no harm.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple

import orjson
from sqlalchemy import BigInteger, Column, ColumnElement, FromClause, Table, and_, bindparam, func, select

from fullstop.common import clock
from fullstop.store.lookups import Lookup, made_between
from fullstop.store.rows import R, shape_of
from fullstop.store.tables.ledger import Outcome
from fullstop.store.tables.runs import LIVE, RunStatus
from fullstop.store.tables.sums import SearchEntry
from fullstop.store.tx import Tx

ENTRIES = shape_of(SearchEntry).table
# Nearly all rows pass through these states, so entering them would double the index and save little.
NOT_FAILED = (*LIVE, RunStatus.SUCCEEDED, Outcome.PENDING, Outcome.OK)
_END_OF_TIME = 16**14 - 1
_COUNTED = 20_000
_LARGEST_STRIDE = 20_000

_AT = ENTRIES.c.at
_IN_SPAN = (ENTRIES.c.term == bindparam("term")) & (bindparam("since") <= _AT) & (bindparam("until") > _AT)
_TIMES = select(_AT).where(_IN_SPAN).order_by(_AT.desc())
_COUNT = select(func.count()).select_from(_TIMES.limit(bindparam("most", type_=BigInteger)).subquery())
_NTH = _TIMES.offset(bindparam("skipped", type_=BigInteger)).limit(1)


class Search(NamedTuple):
    """The conditions decide which rows match. The terms and times, which they must imply, say where to look."""

    conditions: Sequence[Any]
    terms: Sequence[int]
    since: int | None
    until: int | None


def _term(*parts: str) -> int:
    """Stored, so it must never change."""
    return int.from_bytes(blake2b(orjson.dumps(parts), digest_size=8).digest(), signed=True)


def terms_for(table: str, labels: Mapping[str, str], state: str | None = None) -> list[int]:
    """Any one of these leads to all the rows that have these labels, and this status or outcome."""
    failure = "" if state is None or state in NOT_FAILED else state
    terms = [_term(table, failure, name, value) for name, value in labels.items()]
    return terms or ([_term(table, failure)] if failure else [])


@lru_cache(maxsize=4096)
def terms_of(table: str, labels: str, state: str) -> tuple[int, ...]:
    """Those under which a row is entered."""
    named = orjson.loads(labels)
    return tuple({*terms_for(table, named), *terms_for(table, named, state), *terms_for(table, {}, state)})


def count(tx: Tx, term: int, since: int, until: int, most: int) -> int:
    return tx.value(_COUNT, term=term, since=since, until=until, most=most)


def rarest(tx: Tx, terms: Sequence[int], since: int, until: int) -> int:
    if len(terms) == 1:
        return terms[0]
    return min(terms, key=lambda term: count(tx, term, since, until, _COUNTED))


def join_rows(entries: FromClause, table: Table, conditions: Sequence[ColumnElement[bool]]) -> FromClause:
    """The rows that the entries lead to, if they meet the conditions."""
    return Lookup(entries, table, and_(made_between(table, _AT, _AT + 1), *conditions))


def newest(
    tx: Tx, columns: Sequence[Column[Any]], wanted: Search, limit: int, cursor: str | None
) -> Sequence[Any]:
    """The newest rows below the cursor. The first of `columns` is the id."""
    ids = columns[0]
    conditions = [*wanted.conditions, *([] if cursor is None else [ids < cursor])]
    statement = select(*columns).order_by(ids.desc()).limit(limit)
    if not wanted.terms:
        return tx.execute(statement.where(*conditions))
    since, until = wanted.since or 0, _END_OF_TIME if wanted.until is None else wanted.until
    if cursor is not None:
        with suppress(ValueError):
            until = min(until, clock.time_of(cursor.ljust(14, "f")) + 1)
    term = rarest(tx, wanted.terms, since, until)
    statement = statement.select_from(join_rows(ENTRIES, ids.table, conditions)).where(_IN_SPAN)
    # It reads ever longer strides of the index, until enough of the rows have met the conditions.
    rows: list[Any] = []
    stride = limit
    while since < until and len(rows) < limit:
        (reached,) = tx.column(_NTH, term=term, since=since, until=until, skipped=stride - 1) or [since]
        rows += tx.execute(statement, term=term, since=reached, until=until)
        until, stride = reached, min(4 * stride, _LARGEST_STRIDE)
    return rows[:limit]


def page(
    tx: Tx, row_type: type[R], wanted: Search, limit: int, cursor: str | None
) -> tuple[list[R], str | None]:
    """The newest rows, and the cursor of the next page."""
    shape = shape_of(row_type)
    rows = newest(tx, shape.columns, wanted, limit + 1, cursor)
    return list(map(shape.row, rows[:limit])), rows[limit - 1][0] if len(rows) > limit else None
