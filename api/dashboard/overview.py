"""The overview: what was spent, how much of it bought nothing, and which rule fails next."""

import math
from datetime import date, timedelta

from fastapi import APIRouter, Request, Response

from fullstop import views
from fullstop.common import clock
from fullstop.ledger import rollups, usage
from fullstop.ledger.deltas import MEASURES
from fullstop.store import overview, runs
from fullstop.store.text_sql import Row

from .. import reports, web
from ..desk import desk_of
from .pages import page, shown_run

router = APIRouter()
_DAYS = 14


@router.get("/")
async def overview_page(request: Request, tz: str = "UTC") -> Response:
    runtime, database = desk_of(request).runtime, desk_of(request).database
    today = date.fromisoformat(clock.day_of(clock.now(), web.timezone(tz)))
    days = [today - timedelta(days=ago) for ago in reversed(range(_DAYS))]
    wanted = usage.CallFilter(since=clock.parse_moment(days[0].isoformat(), tz))
    await runtime.fold()
    items, total = await database.report(rollups.rollup, rollups.RollupQuery(["day"], wanted, tz))
    by_day = {item["day"]: item for item in items}
    spend = [by_day.get(day.isoformat(), dict.fromkeys(MEASURES, 0)) | {"day": day} for day in days]
    latest, _ = await database.report(runs.page, runs.RunFilter(), 6, None)
    live, _ = await database.report(runs.page, runs.RunFilter(status="running"), 6, None)
    return page(
        request,
        "overview",
        tz=tz,
        today=views.sums(spend[-1]),
        total=views.sums(total),
        wasted_share=total["wasted_cost"] / (total["cost"] or 1),
        chart=_chart(spend),
        activity=await database.read(overview.activity),
        allowances=await database.report(overview.allowances, runtime.global_budget),
        thin=[item for item in await reports.cap_headroom(runtime, None, None) if item["verdict"] != "safe"],
        useless=[item for item in await reports.model_ranking(runtime, wanted) if item["useless"]],
        runs=[
            shown_run(request, run) for run in list({run["id"]: run for run in live + latest}.values())[:8]
        ],
    )


def _chart(spend: list[Row]) -> Row:
    highest = max(max(day["cost"] for day in spend), 10**7)
    magnitude = 10 ** math.floor(math.log10(highest))
    top = next(step * magnitude for step in (1, 2, 3, 4, 5, 6, 8, 10) if step * magnitude >= highest)
    bars = [
        views.sums(day) | {"height": 100 * day["cost"] / top, "wasted": 100 * day["wasted_cost"] / top}
        for day in spend
    ]
    return {"top": top, "bars": bars}
