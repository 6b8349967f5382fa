"""Questions about usage, for both the API and the dashboard."""

from collections.abc import AsyncIterator
from dataclasses import fields

from fullstop import views
from fullstop.client import results
from fullstop.common import clock, spreadsheet
from fullstop.ledger import headroom, ranking, rollups, usage
from fullstop.runtime import Service
from fullstop.store.tx import Row

HEADROOM_DAYS = 7
_CALL_COLUMNS = [field.name for field in fields(results.Call) if field.name != "rejected_text"]
_SUM_COLUMNS = [field.name for field in fields(results.Sums)]


async def rollup(service: Service, question: rollups.Question) -> Row:
    await service.fold()
    items, total = await service.database.report(rollups.rollup, question)
    return {"items": [views.sums(item) for item in items], "total": views.sums(total)}


def rollup_csv(question: rollups.Question, found: Row) -> str:
    columns = question.by + _SUM_COLUMNS
    return spreadsheet.lines([columns, *([item[name] for name in columns] for item in found["items"])])


async def calls_csv(
    service: Service, wanted: usage.CallFilter, limit: int | None, cursor: str | None
) -> AsyncIterator[str]:
    """One page is held at a time. The first is read before any text is given, so that an outage is still a 503."""
    header = spreadsheet.lines([_CALL_COLUMNS])
    while True:
        rows, cursor = await service.database.report(usage.page, wanted, limit or 1000, cursor)
        yield header + spreadsheet.lines(
            [call[name] for name in _CALL_COLUMNS] for call in map(views.call, rows)
        )
        header = ""
        if limit or cursor is None:
            return


async def cap_headroom(service: Service, rule: str | None, since: int | None) -> list[Row]:
    await service.fold()
    await service.learn_reasoners()
    since = clock.now() - HEADROOM_DAYS * clock.DAY if since is None else since
    peaks = await service.database.report(headroom.peaks, rule, since)
    return headroom.judge(peaks, await service.plans(row["version"] for row in peaks), service.reasoners)


async def model_ranking(service: Service, wanted: usage.CallFilter) -> list[Row]:
    await service.fold()
    return await service.database.report(ranking.rank, wanted)
