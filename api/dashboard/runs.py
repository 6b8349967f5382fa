"""Runs and batches."""

from fastapi import APIRouter, Request, Response

from fullstop.ledger import usage
from fullstop.ledger import views as ledger_views
from fullstop.runs import batches, reading, views
from fullstop.runs.reading import RunFilter
from fullstop.store.tables.runs import RunStatus

from ..state import runs_of
from .pages import page, redirect, shown_run, shown_runs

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
    wanted = RunFilter(
        rule or None, next((s for s in RunStatus if s == status), None), key or None, batch or None
    )
    rows, cursor = await runs_of(request).database.report(reading.page, wanted, 50, cursor)
    return page(request, "runs", runs=await shown_runs(request, rows), next=cursor)


@router.get("/runs/{run_id}")
async def run_page(run_id: str, request: Request) -> Response:
    service = runs_of(request)
    run = await shown_run(request, await service.get(run_id))
    calls, _ = await service.database.report(usage.page, usage.CallFilter(run=run_id), 1000, None)
    return page(request, "run", run=run, calls=[ledger_views.call(call) for call in reversed(calls)])


@router.post("/runs/{run_id}/cancel")
async def cancel_run_now(run_id: str, request: Request) -> Response:
    return redirect(f"/ui/runs/{(await runs_of(request).cancel(run_id)).run.id}")


@router.post("/runs/{run_id}/resume")
async def resume_run_now(run_id: str, request: Request) -> Response:
    return redirect(f"/ui/runs/{(await runs_of(request).resume(run_id)).record.run.id}")


@router.get("/batches")
async def batches_page(request: Request, cursor: str | None = None) -> Response:
    rows, cursor = await runs_of(request).database.report(batches.page, None, 50, cursor)
    return page(request, "batches", batches=[views.batch(row) for row in rows], next=cursor)


@router.get("/batches/{batch_id}")
async def batch_page(batch_id: str, request: Request) -> Response:
    database = runs_of(request).database
    batch = views.batch(await database.read(batches.get, batch_id))
    failed, _ = await database.report(
        reading.page, RunFilter(batch=batch_id, status=RunStatus.FAILED), 20, None
    )
    return page(
        request,
        "batch",
        batch=batch,
        runs=await shown_runs(request, (record for record in failed if not record.run.resumed_as)),
    )


@router.post("/batches/{batch_id}/cancel")
async def cancel_batch_now(batch_id: str, request: Request) -> Response:
    return redirect(f"/ui/batches/{(await batches.cancel(runs_of(request), batch_id)).id}")


@router.post("/batches/{batch_id}/resume")
async def resume_batch_now(batch_id: str, request: Request) -> Response:
    batch, tally = await batches.resume(runs_of(request), batch_id)
    if tally.first_refusal:
        raise tally.first_refusal
    return redirect(f"/ui/batches/{batch.id}")
