"""Starting runs, watching them and stopping them."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from fullstop import views
from fullstop.client import results
from fullstop.common import clock
from fullstop.rules.schema import Generate
from fullstop.store import runs
from fullstop.store.admit import Admitted
from fullstop.store.unit_of_work import LIVE

from .. import web
from ..desk import desk_of
from ..openapi import takes

router = APIRouter(tags=["runs"])


@router.get("/rules/{rule_id}/status", response_model=results.Status, openapi_extra=takes(None, "key"))
async def status(rule_id: str, request: Request) -> Response:
    """The marker, with the live or latest run."""
    desk = desk_of(request)
    run = await desk.latest(rule_id, request.query_params.get("key"))
    generating_at = clock.rfc3339(run["created_at"]) if run and run["status"] in LIVE else None
    shown = run and views.run(run, desk.links(request))
    return web.answer({"rule_id": rule_id, "generating_at": generating_at, "run": shown})


@router.post(
    "/rules/{rule_id}/generate",
    status_code=202,
    response_model=results.Run,
    openapi_extra=takes(Generate, "Idempotency-Key", "Prefer"),
)
async def generate(rule_id: str, request: Request) -> Response:
    """Start a run, or join the live one."""
    body = web.checked(Generate, await web.read_json(request))
    return await _accepted(
        request, await desk_of(request).generate(rule_id, body, web.idempotency_key(request))
    )


@router.get("/runs/{run_id}", response_model=results.Run, openapi_extra=takes(None, "Prefer"))
async def get_run(run_id: str, request: Request) -> Response:
    desk = desk_of(request)
    run = await desk.until_ended(await desk.run(run_id), web.wait_seconds(request))
    return web.answer(views.run(run, desk.links(request)))


@router.get("/runs", response_model=results.Page[results.Run])
async def list_runs(
    request: Request,
    rule: str | None = None,
    status: results.RunStatus | None = None,
    key: str | None = None,
    batch: str | None = None,
    since: web.Moment = None,
    ids: Annotated[str | None, Query(description="Run ids, separated by commas.")] = None,
    limit: web.Limit = 100,
    cursor: str | None = None,
) -> Response:
    """`label.NAME=value` filters too."""
    desk, labels = desk_of(request), web.label_filters(request)
    only = ids.split(",") if ids else None
    wanted = runs.RunFilter(
        rule or None, status, key, batch or None, web.moment("since", since), only, labels
    )
    found, cursor = await desk.database.report(runs.page, wanted, limit, cursor or None)
    links = desk.links(request)
    return web.answer({"items": [views.run(run, links) for run in found], "next": cursor})


@router.post("/runs/{run_id}/cancel", response_model=results.Run)
async def cancel_run(run_id: str, request: Request) -> Response:
    """A run that has ended is returned as it is."""
    desk = desk_of(request)
    return web.answer(views.run(await desk.cancel(run_id), desk.links(request)))


@router.post(
    "/runs/{run_id}/resume", status_code=202, response_model=results.Run, openapi_extra=takes(None, "Prefer")
)
async def resume_run(run_id: str, request: Request) -> Response:
    """Start a run that keeps the steps already paid for. A second resume gets that same run."""
    return await _accepted(request, await desk_of(request).resume(run_id))


async def _accepted(request: Request, admitted: Admitted) -> Response:
    desk, run = desk_of(request), admitted.run
    if seconds := web.wait_seconds(request):
        run = await desk.until_ended(run, seconds)
    shown = views.run(run, desk.links(request)) | {"created": admitted.created}
    return web.answer(shown, 202, {"location": f"/runs/{run['id']}"})
