"""Starting runs, watching them and stopping them."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from starlette.routing import Route

from fullstop.client import results
from fullstop.common import clock, request_memory
from fullstop.common.documents import checked
from fullstop.errors import invalid
from fullstop.rules.schema import Generate
from fullstop.runs import many, reading
from fullstop.runs.admit import Admitted
from fullstop.runs.reading import RunFilter
from fullstop.store.tables.runs import RunStatus

from .. import web
from ..openapi import takes
from ..state import run_view, runs_of

router = APIRouter(tags=["runs"])
DryRun = Annotated[bool, Query(description="Only count the runs.")]
_STATUS, _GENERATE = "/rules/{rule_id}/status", "/rules/{rule_id}/generate"


@router.get(_STATUS, response_model=results.Status, openapi_extra=takes(None, "rule_id", "key"))
async def status(request: Request) -> Response:
    """The marker, with the live or latest run, and the run that waits for the live one."""
    rule_id = request.path_params["rule_id"]
    record = await runs_of(request).latest(rule_id, request.query_params.get("key"))
    generating_at = clock.rfc3339(record.run.created_at) if record and record.is_live else None
    shown = await run_view(request, record) if record else None
    waiting = await run_view(request, record.next) if record and record.next else None
    return web.answer({"rule_id": rule_id, "generating_at": generating_at, "run": shown, "next": waiting})


@router.post(
    _GENERATE,
    status_code=202,
    response_model=results.Run,
    openapi_extra=takes(Generate, "rule_id", "Idempotency-Key", "Prefer"),
)
async def generate(request: Request) -> Response:
    """Start a run, or join the live one."""
    # The body is given no name, so that its inputs are not held while the answer waits for the run.
    admitted = await runs_of(request).generate(
        request.path_params["rule_id"],
        checked(Generate, await web.read_json(request)),
        web.idempotency_key(request),
    )
    return await _accepted(request, admitted)


# The two busiest routes take only the request, so they can skip FastAPI's handling of parameters, which would be
# a tenth of their time. Their declarations above still describe them in the OpenAPI document.
SHORTCUTS = [
    Route(_STATUS, status, methods=["GET"], include_in_schema=False),
    Route(_GENERATE, generate, methods=["POST"], include_in_schema=False),
]


@router.get("/runs/{run_id}", response_model=results.Run, openapi_extra=takes(None, "Prefer"))
async def get_run(run_id: str, request: Request) -> Response:
    runs = runs_of(request)
    record = await runs.until_ended(await runs.get(run_id), web.wait_seconds(request))
    return web.answer(await run_view(request, record))


async def _filters(
    request: Request,
    rule: str | None = None,
    status: RunStatus | None = None,
    key: str | None = None,
    batch: str | None = None,
    since: web.Moment = None,
    until: web.Moment = None,
    tz: str = "UTC",
    ids: Annotated[str | None, Query(description="Run ids, separated by commas.")] = None,
) -> RunFilter:
    only, labels = ids.split(",") if ids else None, web.label_filters(request)
    start, end = web.span(since, until, tz)
    return RunFilter(rule or None, status, key, batch or None, start, only, labels, end)


Filters = Annotated[RunFilter, Depends(_filters)]


@router.get("/runs", response_model=results.Page[results.Run])
async def list_runs(
    request: Request, wanted: Filters, limit: web.Limit = 100, cursor: str | None = None
) -> Response:
    """`label.NAME=value` filters too."""
    database = runs_of(request).database
    ids, size, cursor = await database.report(reading.page_ids, wanted, limit, cursor or None)
    await request_memory.make_room(request_memory.COPIES * size)
    found = await database.report(reading.in_order, ids)
    return web.answer({"items": [await run_view(request, record) for record in found], "next": cursor})


@router.post("/runs/cancel", response_model=results.Tally, openapi_extra=takes(None, "Idempotency-Key"))
async def cancel_runs(request: Request, wanted: Filters, dry_run: DryRun = False) -> Response:
    """Cancel every live run that matches the filters of `GET /runs`."""
    await _check_filters(request, wanted)
    as_of = await _first_asked(request)
    return _tally(await many.cancel_matching(runs_of(request), wanted, dry_run, as_of), 200)


@router.post(
    "/runs/resume",
    status_code=202,
    response_model=results.Tally,
    openapi_extra=takes(None, "Idempotency-Key"),
)
async def resume_runs(request: Request, wanted: Filters, dry_run: DryRun = False) -> Response:
    """Resume every failed or cancelled run that matches the filters of `GET /runs`, and was not resumed before."""
    await _check_filters(request, wanted)
    as_of = await _first_asked(request)
    return _tally(await many.resume_matching(runs_of(request), wanted, dry_run, as_of=as_of), 202)


async def _check_filters(request: Request, wanted: RunFilter) -> None:
    """A filter that is misspelt, empty or in the wrong place would otherwise widen the action to every run."""
    if await web.read_json(request):
        raise invalid("body", "the filters go in the query, as for GET /runs")
    known = (*_filters.__annotations__, "dry_run")
    for name, value in request.query_params.multi_items():
        if not (name in known or name.startswith("label.")) or name in ("request", "return"):
            raise invalid(name[:80], "is not a filter of GET /runs")
        if len(request.query_params.getlist(name)) > 1 or not (value or name == "key"):
            raise invalid(name[:80], "give it once, with a value")
    if wanted == RunFilter():
        raise invalid("query", "give at least one filter, such as rule, status or since")


async def _first_asked(request: Request) -> int | None:
    """A retry acts on the runs as they were the first time, and not on those that have come or failed since."""
    if key := web.idempotency_key(request):
        asked = [key, request.url.path, sorted(request.query_params.multi_items())]
        return await runs_of(request).database.write(many.first_asked, asked)
    return None


def _tally(tally: many.Tally, status: int) -> Response:
    refusal = tally.first_refusal and tally.first_refusal.document()
    return web.answer({"matched": tally.matched, "done": tally.done, "first_refusal": refusal}, status)


@router.post("/runs/{run_id}/cancel", response_model=results.Run)
async def cancel_run(run_id: str, request: Request) -> Response:
    """A run that has ended is returned as it is."""
    return web.answer(await run_view(request, await runs_of(request).cancel(run_id)))


@router.post(
    "/runs/{run_id}/resume", status_code=202, response_model=results.Run, openapi_extra=takes(None, "Prefer")
)
async def resume_run(run_id: str, request: Request) -> Response:
    """Start a run that keeps the steps already paid for. A second resume gets that same run."""
    return await _accepted(request, await runs_of(request).resume(run_id))


async def _accepted(request: Request, admitted: Admitted) -> Response:
    record = admitted.record
    if seconds := web.wait_seconds(request):
        record = await runs_of(request).until_ended(record, seconds)
    shown = await run_view(request, record) | {"created": admitted.created}
    return web.answer(shown, 202, {"location": f"/runs/{record.run.id}"})
