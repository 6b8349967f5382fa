"""Dropping the sums of a past day's short periods where they are hardly fewer than its calls.

With a few calls an hour, each call is in dozens of sums of its own. A question then reads the calls instead.
"""

from sqlalchemy import delete, func, select
from sqlmodel import col

from fullstop.ledger import periods
from fullstop.ledger.sums import CUBES, among_numbers, total
from fullstop.store.sql import among
from fullstop.store.tables.sums import CallSums, DroppedSum
from fullstop.store.tx import Tx

_CALLS_PER_SUM = 8


def thin(tx: Tx, day: int) -> None:
    """`day` is the start of a UTC day, in seconds."""
    tx.serialize("fold")
    cubes = col(CallSums.cube)
    whole_day = (cubes == "total", col(CallSums.period) == periods.period(periods.DAY, day))
    calls = tx.value(select(total(CallSums.calls)).where(*whole_day))
    for grain in (grain for grain in periods.GRAINS if grain < periods.DAY):
        inside = [periods.period(grain, start) for start in range(day, day + periods.DAY, grain)]
        in_day = among_numbers(CallSums.period, inside)
        counts = tx.rows(select(cubes, func.count()).where(among(cubes, list(CUBES)), in_day).group_by(cubes))
        if sparse := [cube for cube, sums in counts if sums * _CALLS_PER_SUM > calls]:
            tx.insert_new(DroppedSum(cube=cube, period=inside[0]) for cube in sparse)
            tx.execute(delete(CallSums).where(among(cubes, sparse), in_day))
