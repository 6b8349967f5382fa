"""Questions about usage, for both the API and the dashboard."""

from collections.abc import AsyncIterator, Iterable
from dataclasses import fields

import orjson

from fullstop.client import results
from fullstop.common import clock, spreadsheet
from fullstop.ledger import headroom, health, ranking, rollups, usage, views
from fullstop.ledger.fold import fold_all
from fullstop.ledger.pacing import in_turns
from fullstop.runtime import Runtime

_DAYS_JUDGED = 7
_CSV_LINES = 50
_CALL_COLUMNS = [field.name for field in fields(results.Call) if field.name != "rejected_text"]
_SUM_COLUMNS = [field.name for field in fields(results.Sums)]


async def rollup(runtime: Runtime, query: rollups.RollupQuery) -> rollups.Rollup:
    await fold_all(runtime.database)
    return await runtime.database.report(rollups.rollup, query)


async def as_json(items: Iterable[object], **rest: object) -> AsyncIterator[bytes]:
    """An object with the items and then the rest, in parts."""
    yield b'{"items":['
    separator = b""
    async for part in in_turns(items):
        yield separator + orjson.dumps(part)[1:-1]
        separator = b","
    yield b"]," + orjson.dumps(rest)[1:]


async def _as_csv(columns: list[str], items: Iterable[views.Json]) -> AsyncIterator[str]:
    async for part in in_turns(items, _CSV_LINES):
        yield spreadsheet.lines([item[name] for name in columns] for item in part)


def rollup_json(found: rollups.Rollup) -> AsyncIterator[bytes]:
    return as_json(views.rollup_items(found.by, found.drain()), total=views.sums(found.total))


async def rollup_csv(found: rollups.Rollup) -> AsyncIterator[str]:
    columns = found.by + _SUM_COLUMNS
    yield spreadsheet.lines([columns])
    async for lines in _as_csv(columns, views.rollup_items(found.by, found.drain())):
        yield lines


async def calls_csv(
    runtime: Runtime, wanted: usage.CallFilter, limit: int | None, cursor: str | None
) -> AsyncIterator[str]:
    """One page is held at a time. The first is read before any text is given, so that an outage is still a 503."""
    rows, cursor = await runtime.database.report(usage.page, wanted, limit or 1000, cursor)
    yield spreadsheet.lines([_CALL_COLUMNS])
    while True:
        async for lines in _as_csv(_CALL_COLUMNS, map(views.call, rows)):
            yield lines
        if limit or cursor is None:
            return
        rows, cursor = await runtime.database.report(usage.page, wanted, 1000, cursor)


async def _arms(runtime: Runtime, rule: str | None, since: int | None) -> list[headroom.ArmCalls]:
    await fold_all(runtime.database)
    await runtime.rules.learn_reasoners()
    peaks = await runtime.database.report(headroom.peaks, rule, _look_back_to(since))
    arms: list[headroom.ArmCalls] = []
    async for versions in in_turns(peaks, 50):
        arms += headroom.arms(peaks, await runtime.rules.plans(versions), runtime.rules.reasoners)
    return arms


def _look_back_to(since: int | None) -> int:
    return clock.now() - _DAYS_JUDGED * clock.DAY if since is None else since


async def arm_health(
    runtime: Runtime, rule: str | None = None, since: int | None = None
) -> list[results.ArmHealth]:
    arms = await _arms(runtime, rule, since)
    return await runtime.database.report(health.judge, arms, runtime.rules.reasoners, _look_back_to(since))


async def cap_headroom(runtime: Runtime, rule: str | None, since: int | None) -> list[results.Headroom]:
    found: list[results.Headroom] = []
    async for arms in in_turns(await _arms(runtime, rule, since), 50):
        found += filter(None, (headroom.judge_arm(arm, runtime.rules.reasoners) for arm in arms))
    return headroom.worst_first(found)


async def model_ranking(runtime: Runtime, wanted: usage.CallFilter) -> list[ranking.Ranking]:
    return await runtime.database.report(ranking.rank, wanted, await arm_health(runtime, wanted.rule))
