"""Folding deltas into the rollups and the peaks."""

from collections import defaultdict
from itertools import accumulate

import orjson
from sqlalchemy import delete, func, select
from sqlmodel import col

from fullstop.ledger import periods
from fullstop.ledger.sums import CUBES, among_numbers
from fullstop.store.database import Database
from fullstop.store.deltas import DIMENSIONS, Cells, add_peak, add_sums
from fullstop.store.pools import FOLD
from fullstop.store.rows import shape_of
from fullstop.store.sql import among
from fullstop.store.tables.ledger import Deltas, Peak, Peaks, Rollup, Rollups
from fullstop.store.tx import Tx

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
    sums: Cells = {}
    peaks: Cells = {}
    for (entries,) in tx.execute(_TAKE, ids=ids):
        new_sums, new_peaks = orjson.loads(entries)
        for key, values in new_sums:
            add_sums(sums, tuple(key), values)
        for key, values in new_peaks:
            add_peak(peaks, tuple(key), values)
    rollups = [shape_of(Rollup).row((*key, *values)) for key, values in _spread(sums).items() if any(values)]
    tx.add(rollups)
    _delete_emptied(tx, [row for row in rollups if row.calls < 0])
    rows = (shape_of(Peak).row((*key, *values)) for key, values in peaks.items())
    tx.add(rows, greatest=(Peaks.peak, Peaks.last_at))
    return len(ids) < len(oldest) or len(ids) == _FOLD_ROWS


def _delete_emptied(tx: Tx, shrunk: list[Rollup]) -> None:
    if shrunk:
        cubes = among(Rollups.cube, list({row.cube for row in shrunk}))
        touched = among_numbers(Rollups.period, list({row.period for row in shrunk}))
        tx.execute(delete(Rollups).where(cubes, touched, col(Rollups.calls) == 0))


def _spread(sums: Cells) -> Cells:
    """Each sum counts once in every cube, and once in the cube of each of its labels, at every grain."""
    series: Cells = {}
    quarters: dict[int, Cells] = defaultdict(dict)
    for (quarter, labels, *dimensions), values in sums.items():
        add_sums(series, (quarter, *dimensions), values)
        for name, value in orjson.loads(labels).items():
            add_sums(quarters[quarter], (f"label.{name}", *[""] * len(DIMENSIONS), value), values)
    for (quarter, *dimensions), values in series.items():
        for cube, kept in CUBES.items():
            shown = (
                value if name in kept else "" for name, value in zip(DIMENSIONS, dimensions, strict=True)
            )
            add_sums(quarters[quarter], (cube, *shown, ""), values)
    cells: Cells = {}
    for quarter, found in quarters.items():
        for grain in periods.GRAINS:
            period = periods.period(grain, quarter)
            for (cube, *rest), values in found.items():
                add_sums(cells, (cube, period, *rest), values)
    return cells
