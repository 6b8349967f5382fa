"""The overview: what was spent, how much of it bought nothing, and which rule fails next."""

import math
from datetime import date, timedelta

from fastapi import APIRouter, Request, Response

from fullstop.common import clock
from fullstop.ledger import reports, rollups, usage, views
from fullstop.ledger.sums import Sums
from fullstop.runs import overview, reading
from fullstop.runs.reading import RunFilter
from fullstop.store.tables.runs import RunStatus

from .. import web
from ..state import runtime_of
from .pages import page, shown_runs

router = APIRouter()
_DAYS = 14


@router.get("/")
async def overview_page(request: Request, tz: str = "UTC") -> Response:
    runtime = runtime_of(request)
    database = runtime.database
    today = date.fromisoformat(clock.day_of(clock.now(), web.timezone(tz)))
    days = [today - timedelta(days=ago) for ago in reversed(range(_DAYS))]
    wanted = usage.CallFilter(since=clock.parse_moment(days[0].isoformat(), tz))
    found = await reports.rollup(runtime, rollups.RollupQuery(["day"], wanted, tz))
    spend = {day: found.items.get((day.isoformat(),), Sums()) for day in days}
    latest, _ = await database.report(reading.page, RunFilter(), 6, None)
    live, _ = await database.report(reading.page, RunFilter(status=RunStatus.RUNNING), 6, None)
    return page(
        request,
        "overview",
        tz=tz,
        today=views.sums(spend[today]),
        total=views.sums(found.total),
        wasted_share=found.total.wasted_cost / (found.total.cost or 1),
        chart=_chart(spend),
        activity=await database.read(overview.activity),
        allowances=await database.report(overview.allowances, runtime.settings.global_budget),
        thin=[item for item in await reports.cap_headroom(runtime, None, None) if item.verdict != "safe"],
        useless=[item for item in await reports.model_ranking(runtime, wanted) if item.useless],
        runs=await shown_runs(
            request, list({record.run.id: record for record in live + latest}.values())[:8]
        ),
    )


def _chart(spend: dict[date, Sums]) -> views.Json:
    highest = max(max(sums.cost for sums in spend.values()), 10**7)
    magnitude = 10 ** math.floor(math.log10(highest))
    top = next(step * magnitude for step in (1, 2, 3, 4, 5, 6, 8, 10) if step * magnitude >= highest)
    bars = [
        views.sums(sums)
        | {"day": day, "height": 100 * sums.cost / top, "wasted": 100 * sums.wasted_cost / top}
        for day, sums in spend.items()
    ]
    return {"top": top, "bars": bars}
