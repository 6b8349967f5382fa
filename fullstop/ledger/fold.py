"""Folding deltas into the sums, the peaks and the counts behind the metrics."""

from itertools import accumulate

import orjson
from sqlalchemy import delete, func, select
from sqlmodel import col

from fullstop.common import clock
from fullstop.ledger import periods
from fullstop.ledger.pacing import paced
from fullstop.ledger.sums import CUBES, MEASURES, among_numbers
from fullstop.store.database import Database
from fullstop.store.deltas import DIMENSIONS, Cells, add_peak, add_sums
from fullstop.store.pools import FOLD
from fullstop.store.rows import R, shape_of
from fullstop.store.sql import among
from fullstop.store.tables.ledger import Deltas, Peak, Peaks
from fullstop.store.tables.sums import CallSum, CallSums, LabelPeriod, Latency, RunCount
from fullstop.store.tx import Tx

# A period's labels are summed once it is over, and its calls have not changed for this long.
QUIET = 30 * clock.SECOND
# One fold must not hold the event loop, or SQLite's writer, for long.
_FOLD_ROWS = 500
_FOLD_CHARACTERS = 100_000

HAS_DELTAS = select(func.min(Deltas.id)).scalar_subquery().is_not(None)
_OLDEST = select(col(Deltas.id), func.length(Deltas.entries)).order_by(Deltas.id).limit(_FOLD_ROWS)
_TAKE = delete(Deltas).where(among(Deltas.id, "ids")).returning(col(Deltas.entries))


async def fold_all(database: Database) -> None:
    """Bring the rollups up to every commit made so far."""
    while await database.run(FOLD, fold):
        pass


def fold(tx: Tx) -> bool:
    """Fold the oldest deltas into the rollups. True if there may be more."""
    tx.serialize("fold")
    oldest = tx.rows(_OLDEST)
    sizes = accumulate((size for _, size in oldest), initial=0)
    ids = [row[0] for row, before in zip(oldest, sizes, strict=False) if before < _FOLD_CHARACTERS]
    if not ids:
        return False
    sums, peaks, latencies, runs = _merge([entries for (entries,) in tx.execute(_TAKE, ids=ids)])
    _add_call_sums(tx, sums)
    _reset_label_periods(tx, {quarter for quarter, *_ in sums})
    tx.add(_rows(Peak, peaks), greatest=(Peaks.peak, Peaks.last_at))
    tx.add(_rows(Latency, latencies))
    tx.add(_rows(RunCount, runs))
    return len(ids) < len(oldest) or len(ids) == _FOLD_ROWS


def _merge(deltas: list[str]) -> tuple[Cells, Cells, Cells, Cells]:
    """A delta that an earlier release left may have labels in its keys, fewer measures and fewer parts."""
    merged: tuple[Cells, Cells, Cells, Cells] = ({}, {}, {}, {})
    for entries in deltas:
        sums, peaks, *counts = orjson.loads(entries)
        for key, values in sums:
            values += [0] * (len(MEASURES) - len(values))
            add_sums(merged[0], (key[0], *key[-len(DIMENSIONS) :]), values)
        for key, values in peaks:
            add_peak(merged[1], tuple(key), values)
        for cells, part in zip(merged[2:], counts, strict=False):
            for key, values in part:
                add_sums(cells, tuple(key), values)
    return merged


def _rows(row_type: type[R], cells: Cells) -> list[R]:
    return [shape_of(row_type).row((*key, *values)) for key, values in cells.items()]


def _add_call_sums(tx: Tx, sums: Cells) -> None:
    """Each sum counts once in every cube, at every grain."""
    cells: Cells = {}
    for (quarter, *dimensions), values in paced(tx, sums.items(), 20):
        within = [periods.period(grain, quarter) for grain in periods.GRAINS]
        for cube, kept in CUBES.items():
            shown = [
                value if name in kept else "" for name, value in zip(DIMENSIONS, dimensions, strict=True)
            ]
            for period in within:
                add_sums(cells, (cube, period, *shown), values)
    row = shape_of(CallSum).row
    rows = [row((*values, *key)) for key, values in paced(tx, cells.items(), 500) if any(values)]
    tx.add(rows)
    # A call that is no longer pending leaves empty sums behind.
    if shrunk := [row for row in rows if row.calls < 0]:
        cubes = among(CallSums.cube, list({row.cube for row in shrunk}))
        touched = among_numbers(CallSums.period, list({row.period for row in shrunk}))
        tx.execute(delete(CallSums).where(cubes, touched, col(CallSums.calls) == 0))


def _reset_label_periods(tx: Tx, quarters: set[int]) -> None:
    touched = sorted({periods.period(grain, quarter) for quarter in quarters for grain in periods.GRAINS})
    now = clock.now()
    tx.put(LabelPeriod(period=p, due_at=max(periods.end_of(p) * clock.SECOND, now) + QUIET) for p in touched)
