"""The overview: what was spent, how much of it bought nothing, and what fails next."""

from collections.abc import Iterable
from dataclasses import astuple
from datetime import date, timedelta

from fastapi import APIRouter, Request, Response

from fullstop.common import clock
from fullstop.ledger import reports, rollups, usage, views
from fullstop.ledger.sums import Sums
from fullstop.runs import reading
from fullstop.runs.reading import RunFilter
from fullstop.store.tables.runs import RunStatus
from fullstop.submissions import reports as submissions

from ..state import runtime_of
from . import filters, trouble, zones
from .pages import page, shown_runs

router = APIRouter()
_DAYS_DRAWN = 14
_RUNS_SHOWN = 7
_TROUBLES_LISTED = 500


@router.get("/")
async def overview_page(request: Request) -> Response:
    runtime, zone = runtime_of(request), zones.of(request)
    today = filters.today(zone)
    days = [today - timedelta(days=ago) for ago in reversed(range(_DAYS_DRAWN))]
    starts = {"Today": today, "7 days": days[-7], "This month": today.replace(day=1)}
    wanted = usage.CallFilter(since=clock.midnight(min(days[0], *starts.values()), zone))
    found = await reports.rollup(runtime, rollups.RollupQuery(["day"], wanted, zone))
    spend = {date.fromisoformat(day): sums for (day,), sums in found.items.items()}
    latest, _ = await runtime.database.report(reading.page, RunFilter(), _RUNS_SHOWN, None)
    live, _ = await runtime.database.report(reading.page, RunFilter(status=RunStatus.RUNNING), 4, None)
    records = list({record.run.id: record for record in live + latest}.values())[:_RUNS_SHOWN]
    open_submissions, _ = await runtime.database.report(submissions.page, True, 3, None)
    state = await trouble.read(runtime)
    return page(
        request,
        "overview",
        periods={
            name: _total(sums for day, sums in spend.items() if day >= start)
            for name, start in starts.items()
        },
        presets=filters.presets(zone),
        days={day: spend.get(day, Sums()) for day in days},
        state=state,
        submissions=[submissions.view(row) for row in open_submissions],
        troubles=trouble.worst_first(state),
        runs=await shown_runs(request, records),
    )


def _total(days: Iterable[Sums]) -> views.Json:
    total = Sums(*map(sum, zip(*map(astuple, days), strict=True)))
    return views.sums(total) | {"saved": total.cache_saving + total.economy_saving}


@router.get("/ui/trouble")
async def trouble_page(request: Request) -> Response:
    troubles = trouble.worst_first(await trouble.read(runtime_of(request)))
    return page(request, "trouble", troubles=troubles[:_TROUBLES_LISTED], count=len(troubles))
