"""Cutting spans of time into the periods that rollups are kept in. All times here are in seconds."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import TypeVar
from zoneinfo import ZoneInfo

from sqlalchemy import ColumnElement

from fullstop.common import clock
from fullstop.store.deltas import QUARTER

HOUR, DAY = 3600, 86_400
GRAINS = (16 * DAY, 4 * DAY, DAY, 4 * HOUR, HOUR, QUARTER)
# What a rollup can be cut into by local time, shortest first.
UNITS = ("hour", "day", "month")
_GRAIN_SHIFT = 10**12
Number = TypeVar("Number", int, ColumnElement[int])


def period(grain: int, moment: int) -> int:
    """One number for a grain and a start, so that periods of one grain lie together in the index."""
    return grain * _GRAIN_SHIFT + moment - moment % grain


def start_of(period_id: Number) -> Number:
    return period_id % _GRAIN_SHIFT


def end_of(period_id: int) -> int:
    return start_of(period_id) + period_id // _GRAIN_SHIFT


def first_in_day(period_id: int) -> int:
    """The period of the same length that begins this one's UTC day."""
    return period_id - start_of(period_id) % DAY


def cover(start: int, end: int) -> Iterator[int]:
    """The fewest periods that make up a span whose ends fall on quarter hours."""
    while start < end:
        grain = next(g for g in GRAINS if start % g == 0 and start + g <= end)
        yield period(grain, start)
        start += grain


def slots(start: int, end: int, unit: str | None, timezone: str) -> Iterator[tuple[int, int]]:
    """The local hours, days or months that touch a span, each from its own start to its own end."""
    if unit is None:
        yield start, end
        return
    zone = ZoneInfo(timezone)
    local = datetime.fromtimestamp(start, zone)
    if unit == "hour":
        start -= local.minute * 60 + local.second
    else:
        start = clock.midnight(local if unit == "day" else local.replace(day=1), timezone) // clock.SECOND
    while start < end:
        local = datetime.fromtimestamp(start, zone)
        if unit == "hour":
            following = start + HOUR - local.minute * 60
        else:
            day = local.date() + timedelta(days=1) if unit == "day" else clock.next_month(local)
            following = clock.midnight(day, timezone) // clock.SECOND
        yield start, following
        start = following
