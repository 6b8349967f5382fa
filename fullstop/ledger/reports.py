"""Questions about usage, for both the API and the dashboard."""

from collections.abc import AsyncIterator
from dataclasses import fields

from fullstop.client import results
from fullstop.common import clock, spreadsheet
from fullstop.ledger import headroom, ranking, rollups, usage, views
from fullstop.ledger.fold import fold_all
from fullstop.runtime import Runtime

HEADROOM_DAYS = 7
_CALL_COLUMNS = [field.name for field in fields(results.Call) if field.name != "rejected_text"]
_SUM_COLUMNS = [field.name for field in fields(results.Sums)]


async def rollup(runtime: Runtime, query: rollups.RollupQuery) -> rollups.Rollup:
    await fold_all(runtime.database)
    return await runtime.database.report(rollups.rollup, query)


def rollup_csv(found: rollups.Rollup) -> str:
    columns = found.by + _SUM_COLUMNS
    return spreadsheet.lines(
        [columns, *([item[name] for name in columns] for item in views.rollup(found)["items"])]
    )


async def calls_csv(
    runtime: Runtime, wanted: usage.CallFilter, limit: int | None, cursor: str | None
) -> AsyncIterator[str]:
    """One page is held at a time. The first is read before any text is given, so that an outage is still a 503."""
    header = spreadsheet.lines([_CALL_COLUMNS])
    while True:
        rows, cursor = await runtime.database.report(usage.page, wanted, limit or 1000, cursor)
        yield header + spreadsheet.lines(
            [call[name] for name in _CALL_COLUMNS] for call in map(views.call, rows)
        )
        header = ""
        if limit or cursor is None:
            return


async def cap_headroom(runtime: Runtime, rule: str | None, since: int | None) -> list[headroom.Headroom]:
    await fold_all(runtime.database)
    await runtime.rules.learn_reasoners()
    since = clock.now() - HEADROOM_DAYS * clock.DAY if since is None else since
    peaks = await runtime.database.report(headroom.peaks, rule, since)
    return headroom.judge(peaks, await runtime.rules.plans(peaks), runtime.rules.reasoners)


async def model_ranking(runtime: Runtime, wanted: usage.CallFilter) -> list[ranking.Ranking]:
    await fold_all(runtime.database)
    return await runtime.database.report(ranking.rank, wanted)
