"""Batches: their state, their rows' results, and cancelling or resuming them."""

import json
from typing import Annotated

import orjson
from fastapi import APIRouter, Query, Request, Response

from fullstop.catalogue.mapping import Choices
from fullstop.catalogue.results import Format
from fullstop.runs import batch_results, batch_views, batches
from fullstop.runs.reading import RunFilter
from fullstop.runs.views import Links
from fullstop.store.tables.batches import BatchDetail, Upload
from fullstop.store.tx import Tx

from ..routes.batches import get_batch_results
from ..state import runs_of, runtime_of
from . import bulk, catalogues
from .formats import count
from .pages import deleted_rules, page, redirect, report

router = APIRouter(prefix="/ui/batches")
_ROWS_SHOWN = 25


@router.get("")
async def batches_page(request: Request, cursor: str | None = None) -> Response:
    found, cursor = await runs_of(request).database.report(batch_views.page, None, 50, cursor)
    return page(request, "batches", batches=found, next=cursor)


@router.get("/{batch_id}")
async def batch_page(
    batch_id: str, request: Request, cursor: Annotated[int, Query(ge=0, le=10**15)] = 0, failed: bool = False
) -> Response:
    runtime = runtime_of(request)
    batch = await runtime.database.read(batch_views.get, batch_id)
    # With no host in them, the pictures' links are the page's own.
    links = Links("", runtime.link_secret)
    rows, following = await batch_results.page(runtime, batch_id, links, cursor, _ROWS_SHOWN, failed)
    detail = await runtime.database.read(_with_upload, batch_id)
    return page(
        request,
        "batch",
        batch=batch,
        rows=json.loads(orjson.dumps(rows)),
        next=following,
        failed=failed,
        deleted=bool(await deleted_rules(request, [batch["rule_id"]])),
        rows_left=detail.upload_rows - detail.total if detail else 0,
        file_page=detail
        and catalogues.address(
            str(detail.upload_id), batch["rule_id"], Choices(**json.loads(detail.choices))
        ),
    )


def _with_upload(tx: Tx, batch_id: str) -> BatchDetail | None:
    detail = tx.fetch(BatchDetail, [batch_id])[batch_id]
    return detail if detail.upload_id and tx.get(Upload, detail.upload_id) else None


@router.get("/{batch_id}/results")
async def download_results(batch_id: str, request: Request, format: Format = "csv") -> Response:
    return await get_batch_results(batch_id, request, format)


@router.post("/{batch_id}/cancel")
async def cancel_batch_now(batch_id: str, request: Request) -> Response:
    cancelled = count((await batches.cancel(runs_of(request), batch_id)).cancelled, "row is", "rows are")
    return report(
        redirect(f"/ui/batches/{batch_id}"),
        f"{cancelled} cancelled",
        "Finished rows keep their results.",
        "plain",
    )


@router.get("/{batch_id}/resume")
async def ask_to_resume_batch(batch_id: str, request: Request) -> Response:
    database = runs_of(request).database
    batch = await database.read(batch_views.stored, batch_id)
    waiting = (batch.queued if batch.paused else 0) + await database.report(
        batches.joined_to_resume, batch_id
    )
    return await bulk.ask_to_resume(
        request, RunFilter(rule=batch.rule_id, batch=batch_id), f"/ui/batches/{batch_id}", waiting
    )


@router.post("/{batch_id}/resume")
async def resume_batch_now(batch_id: str, request: Request) -> Response:
    service = runs_of(request)
    before = await service.database.read(batch_views.stored, batch_id)
    _, tally = await batches.resume(service, batch_id, await bulk.as_of(request))
    if before.paused:
        tally.matched += before.queued
        tally.done += before.queued
    return bulk.report_resumed(redirect(f"/ui/batches/{batch_id}"), tally)
