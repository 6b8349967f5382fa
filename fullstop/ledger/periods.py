"""Cutting spans of time into the periods that rollups are kept in. All times here are in seconds."""

from collections.abc import Iterator
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

from fullstop.store.deltas import QUARTER

HOUR, DAY = 3600, 86_400
GRAINS = (DAY, 4 * HOUR, HOUR, QUARTER)
_GRAIN_SHIFT = 10**12


def period(grain: int, moment: int) -> int:
    """One number for a grain and a start, so that periods of one grain lie together in the index."""
    return grain * _GRAIN_SHIFT + moment - moment % grain


def start_of(period_id: int) -> int:
    return period_id % _GRAIN_SHIFT


def cover(start: int, end: int) -> Iterator[int]:
    """The fewest periods that make up a span whose ends fall on quarter hours."""
    while start < end:
        grain = next(g for g in GRAINS if start % g == 0 and start + g <= end)
        yield period(grain, start)
        start += grain


def slots(start: int, end: int, unit: str | None, timezone: str) -> Iterator[tuple[int, int]]:
    """The local days or hours that touch a span, each from its own start to its own end."""
    if unit is None:
        yield start, end
        return
    zone = ZoneInfo(timezone)
    local = datetime.fromtimestamp(start, zone)
    if unit == "day":
        start = int(datetime.combine(local.date(), time(), zone).timestamp())
    else:
        start -= local.minute * 60 + local.second
    while start < end:
        local = datetime.fromtimestamp(start, zone)
        if unit == "day":
            following = int(datetime.combine(local.date() + timedelta(days=1), time(), zone).timestamp())
        else:
            following = start + HOUR - local.minute * 60
        yield start, following
        start = following
