"""Sum labels only where it pays, index labels and failures, and count runs and latencies for the metrics."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql, sqlite

from fullstop.store.deltas import LATENCY_BOUNDS_MS
from fullstop.store.search import NOT_FAILED, terms_of
from fullstop.store.tables.base import TEXT, where

revision = "0004"
down_revision = "0003"

DIMENSIONS = ("rule_id", "step", "provider", "model", "outcome")
MEASURES = (
    *("calls", "input_tokens", "output_tokens", "reasoning_tokens"),
    *("cost", "wasted_cost", "unpriced_calls", "latency_ms"),
)
# A period is its length in seconds times this, plus its start.
SHIFT = 10**12
DAY = 86_400


def upgrade() -> None:
    call_sums = op.create_table(
        "call_sums",
        *_numbers(*MEASURES),
        *_text_keys("cube"),
        *_numbers("period", key=True),
        *_text_keys(*DIMENSIONS),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "label_sums",
        *_numbers(*MEASURES),
        *_numbers("period", key=True),
        *_text_keys("name", "cube", "value", *DIMENSIONS),
        sqlite_with_rowid=False,
    )
    op.create_table("dropped_sums", *_text_keys("cube"), *_numbers("period", key=True))
    label_periods = op.create_table(
        "label_periods",
        *_numbers("period", key=True),
        sa.Column("due_at", sa.BigInteger),
        sa.Column("claim", TEXT),
        sa.Column("kept", TEXT),
    )
    op.create_index("label_periods_due", "label_periods", ["due_at"], **where("due_at IS NOT NULL"))
    run_counts = op.create_table("run_counts", *_text_keys("rule_id", "status", "error"), *_numbers("runs"))
    latencies = op.create_table(
        "latencies",
        *_text_keys("provider", "model", "outcome"),
        *_numbers("bound_ms", key=True),
        *_numbers("calls", "latency_ms"),
    )
    entries = op.create_table("search_entries", *_numbers("term", "at", key=True), sqlite_with_rowid=False)

    _move_sums(call_sums)
    op.drop_table("rollups")
    # The sweep thins each day, and sums the labels of the periods that have enough calls.
    busy = sa.select(call_sums.c.period, sa.literal(0)).where(
        call_sums.c.cube == "total", (call_sums.c.calls >= 2000) | (call_sums.c.period // SHIFT == DAY)
    )
    op.execute(label_periods.insert().from_select(["period", "due_at"], busy))
    _count_latencies(latencies)
    _count_runs(run_counts)
    _enter(entries, "runs", "status")
    _enter(entries, "calls", "outcome")


def _text_keys(*names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, TEXT, primary_key=True) for name in names]


def _numbers(*names: str, key: bool = False) -> list[sa.Column[Any]]:
    return [sa.Column(name, sa.BigInteger, nullable=False, primary_key=key) for name in names]


def _table(name: str, *columns: str) -> sa.TableClause:
    return sa.table(name, *map(sa.column, columns))


def _move_sums(call_sums: sa.Table) -> None:
    """All but the labels' sums, with two longer periods made of the days."""
    names = ["cube", "period", *DIMENSIONS, *MEASURES]
    old = _table("rollups", *names)
    op.execute(call_sums.insert().from_select(names, sa.select(old).where(~old.c.cube.startswith("label."))))
    new = call_sums.c
    for grain in (4 * DAY, 16 * DAY):
        start = new.period % SHIFT
        days = sa.select(
            new.cube, (start - start % grain + grain * SHIFT).label("period"), *new[tuple(names[2:])]
        )
        longer = days.where(new.period // SHIFT == DAY).subquery()
        keys = list(longer.c)[: -len(MEASURES)]
        sums = sa.select(*keys, *(sa.func.sum(longer.c[name]) for name in MEASURES)).group_by(*keys)
        op.execute(call_sums.insert().from_select(names, sums))


def _count_latencies(latencies: sa.Table) -> None:
    calls = _table("calls", "provider", "model", "outcome", "latency_ms")
    bound = sa.case(
        *((calls.c.latency_ms <= most, most) for most in LATENCY_BOUNDS_MS[:-1]), else_=LATENCY_BOUNDS_MS[-1]
    )
    timed = sa.select(calls, bound.label("bound_ms")).where(calls.c.latency_ms.is_not(None)).subquery()
    keys = timed.c["provider", "model", "outcome", "bound_ms"]
    counts = sa.select(*keys, sa.func.count(), sa.func.sum(timed.c.latency_ms)).group_by(*keys)
    op.execute(latencies.insert().from_select(list(latencies.c), counts))


def _count_runs(run_counts: sa.Table) -> None:
    runs = _table("runs", "id", "rule_id", "status", "error")
    counts: Counter[tuple[str, str, str]] = Counter()
    for page in _pages(runs, runs.c.status.not_in(("queued", "running"))):
        counts.update(
            (rule, status, json.loads(error)["code"] if error else "") for _, rule, status, error in page
        )
    op.bulk_insert(
        run_counts, [dict(zip(run_counts.c.keys(), (*key, n), strict=True)) for key, n in counts.items()]
    )


def _enter(entries: sa.Table, name: str, state: str) -> None:
    table, connection = _table(name, "id", "labels", state), op.get_bind()
    insert = (
        (sqlite if connection.dialect.name == "sqlite" else postgresql)
        .insert(entries)
        .on_conflict_do_nothing()
    )
    for page in _pages(
        table, (table.c.labels != "{}") | table.c[state].not_in([s.value for s in NOT_FAILED])
    ):
        rows = [
            {"term": term, "at": int(row_id[:14], 16)}
            for row_id, labels, ending in page
            for term in terms_of(name, labels, ending)
        ]
        connection.execute(insert, rows)


def _pages(table: sa.TableClause, condition: sa.ColumnElement[bool]) -> Iterator[list[Any]]:
    statement, last = sa.select(table).where(condition).order_by(table.c.id).limit(10_000), ""
    while page := list(op.get_bind().execute(statement.where(table.c.id > last))):
        yield page
        last = page[-1].id
