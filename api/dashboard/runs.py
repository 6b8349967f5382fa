"""Runs and batches."""

from fastapi import APIRouter, Request, Response

from fullstop import views
from fullstop.ledger import usage
from fullstop.ledger import views as ledger_views
from fullstop.store import batches, runs

from .. import batching
from ..desk import desk_of
from .pages import page, redirect, shown_run

router = APIRouter(prefix="/ui")


@router.get("/runs")
async def runs_page(
    request: Request,
    rule: str = "",
    status: str = "",
    key: str = "",
    batch: str = "",
    cursor: str | None = None,
) -> Response:
    wanted = runs.RunFilter(rule or None, status or None, key or None, batch or None)
    rows, cursor = await desk_of(request).database.report(runs.page, wanted, 50, cursor)
    return page(request, "runs", runs=[shown_run(request, row) for row in rows], next=cursor)


@router.get("/runs/{run_id}")
async def run_page(run_id: str, request: Request) -> Response:
    desk = desk_of(request)
    run = shown_run(request, await desk.run(run_id))
    calls, _ = await desk.database.report(usage.page, usage.CallFilter(run=run_id), 1000, None)
    return page(request, "run", run=run, calls=[ledger_views.call(call) for call in reversed(calls)])


@router.post("/runs/{run_id}/cancel")
async def cancel_run_now(run_id: str, request: Request) -> Response:
    return redirect(f"/ui/runs/{(await desk_of(request).cancel(run_id))['id']}")


@router.post("/runs/{run_id}/resume")
async def resume_run_now(run_id: str, request: Request) -> Response:
    return redirect(f"/ui/runs/{(await desk_of(request).resume(run_id)).run['id']}")


@router.get("/batches")
async def batches_page(request: Request, cursor: str | None = None) -> Response:
    rows, cursor = await desk_of(request).database.report(batches.page, None, 50, cursor)
    return page(request, "batches", batches=[views.batch(row) for row in rows], next=cursor)


@router.get("/batches/{batch_id}")
async def batch_page(batch_id: str, request: Request) -> Response:
    database = desk_of(request).database
    batch = views.batch(await database.read(batches.get, batch_id))
    failed, _ = await database.report(runs.page, runs.RunFilter(batch=batch_id, status="failed"), 20, None)
    return page(
        request,
        "batch",
        batch=batch,
        runs=[shown_run(request, row) for row in failed if not row["resumed_as"]],
    )


@router.post("/batches/{batch_id}/cancel")
async def cancel_batch_now(batch_id: str, request: Request) -> Response:
    return redirect(f"/ui/batches/{(await batching.cancel(desk_of(request), batch_id))['id']}")


@router.post("/batches/{batch_id}/resume")
async def resume_batch_now(batch_id: str, request: Request) -> Response:
    batch, refusal = await batching.resume(desk_of(request), batch_id)
    if refusal:
        raise refusal
    return redirect(f"/ui/batches/{batch['id']}")
