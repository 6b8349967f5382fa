"""Questions about usage, for both the API and the dashboard."""

from collections.abc import AsyncIterator
from dataclasses import fields

from fullstop import views
from fullstop.client import results
from fullstop.common import clock, spreadsheet
from fullstop.ledger import headroom, ranking, rollups, usage
from fullstop.runtime import Runtime
from fullstop.store.text_sql import Row

HEADROOM_DAYS = 7
_CALL_COLUMNS = [field.name for field in fields(results.Call) if field.name != "rejected_text"]
_SUM_COLUMNS = [field.name for field in fields(results.Sums)]


async def rollup(runtime: Runtime, query: rollups.RollupQuery) -> Row:
    await runtime.fold()
    items, total = await runtime.database.report(rollups.rollup, query)
    return {"items": [views.sums(item) for item in items], "total": views.sums(total)}


def rollup_csv(query: rollups.RollupQuery, found: Row) -> str:
    columns = query.by + _SUM_COLUMNS
    return spreadsheet.lines([columns, *([item[name] for name in columns] for item in found["items"])])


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


async def cap_headroom(runtime: Runtime, rule: str | None, since: int | None) -> list[Row]:
    await runtime.fold()
    await runtime.learn_reasoners()
    since = clock.now() - HEADROOM_DAYS * clock.DAY if since is None else since
    peaks = await runtime.database.report(headroom.peaks, rule, since)
    return headroom.judge(peaks, await runtime.plans(row["version"] for row in peaks), runtime.reasoners)


async def model_ranking(runtime: Runtime, wanted: usage.CallFilter) -> list[Row]:
    await runtime.fold()
    return await runtime.database.report(ranking.rank, wanted)
