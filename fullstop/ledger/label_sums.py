"""Summing the labels of periods that are over.

A label can have one value, or a new one for every run. Only afterwards is it known which, so a period's sums
are made once it is over, and only those are kept that are far fewer than its calls. They are a cache: without
them a question reads the calls, and gets the same answer.
"""

from collections import defaultdict
from collections.abc import Iterable

from sqlalchemy import bindparam, cast, delete, distinct, exists, func, select, true
from sqlalchemy.dialects.postgresql import JSON
from sqlmodel import col

from fullstop.common import clock, jsontext
from fullstop.ledger import periods, rollups, thinning
from fullstop.ledger.fold import fold_all
from fullstop.ledger.pacing import parts
from fullstop.ledger.questions import RollupQuery
from fullstop.ledger.sums import CUBES, MEASURES
from fullstop.ledger.usage import CallFilter
from fullstop.store.database import Database
from fullstop.store.deltas import DIMENSIONS
from fullstop.store.pools import FOLD
from fullstop.store.rows import shape_of
from fullstop.store.tables.ledger import Calls
from fullstop.store.tables.sums import CallSums, LabelPeriod, LabelPeriods, LabelSum, LabelSums
from fullstop.store.tx import Tx

# Fewer calls are quick to read, and more are served well by the shorter periods inside.
FEWEST_CALLS, _MOST_CALLS = 2000, 1_000_000
CALLS_PER_SUM = 4
# In the order in which they get the room that there is.
_LABEL_CUBES = ("total", "model", "rule", "tag", "rule_model", "tag_model", "full")
_MOST_NAMES, _MOST_NAMES_SUMMED = 200, 16
# Of one label and cube. They are all in memory at once.
_MOST_SUMS = 100_000
_ROWS_A_COMMIT = 500
# After this long, another process takes the period on.
_CLAIM_LIFE = 600 * clock.SECOND

_PERIOD, _DUE_AT = col(LabelPeriods.period), col(LabelPeriods.due_at)
NEXT_DUE_AT = select(func.min(_DUE_AT)).where(_DUE_AT.is_not(None)).scalar_subquery()
# The shortest periods come first, since the longer ones are summed from them.
_DUE = select(_PERIOD).where(bindparam("now") >= _DUE_AT).order_by(_PERIOD).limit(1)
_LOCK_DUE = _DUE.with_for_update(skip_locked=True)
_LOCK_CLAIM = select(col(LabelPeriods.claim)).where(bindparam("period") == _PERIOD).with_for_update()
_FORGET = delete(LabelPeriods).where(bindparam("period") == _PERIOD)
_CLEAR = delete(LabelSums).where(col(LabelSums.period) == bindparam("period"))
_FORGET_SMALL = delete(LabelPeriods).where(
    bindparam("now") >= _DUE_AT,
    ~_PERIOD.between(periods.period(periods.DAY, 0), periods.period(periods.DAY + 1, 0)),
    ~exists().where(col(LabelSums.period) == _PERIOD),
    ~exists().where(
        col(CallSums.cube) == "total", col(CallSums.period) == _PERIOD, col(CallSums.calls) >= FEWEST_CALLS
    ),
)


async def sum_due(database: Database, now: int | None = None) -> None:
    """Sum every period that is over and whose calls have stopped changing, and thin each such day."""
    await fold_all(database)
    await database.run(FOLD, _forget_small, now or clock.now())
    while claimed := await database.write(_claim, clock.new_id(), now or clock.now()):
        start = periods.start_of(claimed.period)
        if claimed.period == periods.period(periods.DAY, start):
            await database.run(FOLD, thinning.thin, start)
        kept = await _sum(database, claimed)
        await database.write(_finish, claimed, kept)


async def _sum(database: Database, claimed: LabelPeriod) -> dict[str, list[str]] | None:
    """Gives the cubes kept for each label name, or None if the period is not worth summing."""
    start, end = periods.start_of(claimed.period), periods.end_of(claimed.period)
    wanted = CallFilter(since=start * clock.SECOND, until=end * clock.SECOND)
    calls = (await database.report(rollups.rollup, RollupQuery([], wanted))).total.calls
    if not FEWEST_CALLS <= calls <= _MOST_CALLS:
        return None
    values = await database.report(_count_values, wanted)
    if len(values) > _MOST_NAMES:
        return None
    kept: dict[str, list[str]] = {name: [] for name in values}
    too_large: dict[str, list[str]] = defaultdict(list)
    room = calls // CALLS_PER_SUM
    names = sorted(list(values)[:_MOST_NAMES_SUMMED], key=values.__getitem__)
    for cube in _LABEL_CUBES:
        for name in names:
            if values[name] > room:
                break
            if any({*CUBES[smaller]} <= {*CUBES[cube]} for smaller in too_large[name]):
                continue
            by = [column.removesuffix("_id") for column in CUBES[cube]]
            cells = await database.report(
                rollups.cells, RollupQuery([*by, f"label.{name}"], wanted), min(room, _MOST_SUMS)
            )
            if cells is None:
                too_large[name].append(cube)
                continue
            for part in parts(cells, _ROWS_A_COMMIT):
                if not await database.write(_store, claimed, list(_rows(claimed.period, name, cube, part))):
                    return None
            kept[name].append(cube)
            room -= len(cells)
    return kept


def _count_values(tx: Tx, wanted: CallFilter) -> dict[str, int]:
    """How many values each label has, the most used label first."""
    pairs = func.json_each_text(cast(Calls.labels, JSON)) if tx.postgres else func.json_each(Calls.labels)
    each = pairs.table_valued("key", "value")
    statement = select(each.c.key, func.count(distinct(each.c.value))).join_from(Calls, each, true())
    statement = statement.where(*wanted.conditions()).group_by(each.c.key).order_by(func.count().desc())
    return dict(map(tuple, tx.execute(statement.limit(_MOST_NAMES + 1))))


def _rows(period: int, name: str, cube: str, cells: list[rollups.Cell]) -> Iterable[LabelSum]:
    row = shape_of(LabelSum).row
    for _, *fields in cells:
        *columns, value = fields[: -len(MEASURES)]
        dimensions = dict.fromkeys(DIMENSIONS, "") | dict(zip(CUBES[cube], columns, strict=True))
        yield row((*fields[-len(MEASURES) :], period, name, cube, value or "", *dimensions.values()))


def _forget_small(tx: Tx, now: int) -> None:
    """Most periods need nothing. Days stay, to be thinned."""
    tx.serialize("fold")
    tx.execute(_FORGET_SMALL, now=now)


def _claim(tx: Tx, claim: str, now: int) -> LabelPeriod | None:
    for period in tx.column(_LOCK_DUE, now=now):
        claimed = LabelPeriod(period=period, due_at=now + _CLAIM_LIFE, claim=claim)
        tx.update([claimed])
        tx.execute(_CLEAR, period=period)
        return claimed
    return None


def _holds(tx: Tx, claimed: LabelPeriod) -> bool:
    """A change to one of the period's calls takes the claim away, so stale sums are never marked as kept."""
    return tx.column(_LOCK_CLAIM, period=claimed.period) == [claimed.claim]


def _store(tx: Tx, claimed: LabelPeriod, rows: list[LabelSum]) -> bool:
    if holds := _holds(tx, claimed):
        tx.insert_new(rows)
    return holds


def _finish(tx: Tx, claimed: LabelPeriod, kept: dict[str, list[str]] | None) -> None:
    if not _holds(tx, claimed):
        return
    if kept is None:
        tx.execute(_FORGET, period=claimed.period)
    else:
        tx.update(
            [LabelPeriod(period=claimed.period, due_at=None, claim=claimed.claim, kept=jsontext.dumps(kept))]
        )
