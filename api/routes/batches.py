"""Batches."""

from typing import Any

from fastapi import APIRouter, Request, Response

from fullstop.client import results
from fullstop.common.documents import checked
from fullstop.errors import Problem
from fullstop.rules.schema import Generate, GenerateBatch
from fullstop.runs import batches, views

from .. import web
from ..openapi import takes
from ..state import run_view, runs_of

router = APIRouter(tags=["batches"])


@router.post(
    "/rules/{rule_id}/generate-batch",
    status_code=202,
    response_model=results.BatchAdmission,
    openapi_extra=takes(GenerateBatch, "Idempotency-Key", required=True),
)
async def generate_batch(rule_id: str, request: Request) -> Response:
    """Each item gets a run or a problem, in order. One bad item does not stop the others."""
    data = await web.read_json(request)
    given = data.get("items") if isinstance(data, dict) else None
    body = checked(
        GenerateBatch, data | {"items": [Generate()] * len(given)} if isinstance(given, list) else data
    )
    items = [_item(item) for item in data["items"]]
    good = [item for item in items if isinstance(item, Generate)]
    batch_id, answers = await batches.generate(
        runs_of(request), rule_id, body, good, web.idempotency_key(request)
    )
    in_order = iter(answers)
    shown = [
        answer.document()
        if isinstance(answer, Problem)
        else await run_view(request, answer.record) | {"created": answer.created}
        for answer in (item if isinstance(item, Problem) else next(in_order) for item in items)
    ]
    return web.answer({"batch_id": batch_id, "items": shown}, 202, {"location": f"/batches/{batch_id}"})


def _item(data: Any) -> Generate | Problem:
    try:
        return checked(Generate, data)
    except Problem as problem:
        return problem


@router.get("/batches", response_model=results.Page[results.Batch])
async def list_batches(
    request: Request, rule: str | None = None, limit: web.Limit = 100, cursor: str | None = None
) -> Response:
    rows, cursor = await runs_of(request).database.report(batches.page, rule or None, limit, cursor or None)
    return web.answer({"items": [views.batch(row) for row in rows], "next": cursor})


@router.get("/batches/{batch_id}", response_model=results.Batch)
async def get_batch(batch_id: str, request: Request) -> Response:
    return web.answer(views.batch(await runs_of(request).database.read(batches.get, batch_id)))


@router.post("/batches/{batch_id}/cancel", response_model=results.Batch)
async def cancel_batch(batch_id: str, request: Request) -> Response:
    return web.answer(views.batch(await batches.cancel(runs_of(request), batch_id)))


@router.post("/batches/{batch_id}/resume", status_code=202, response_model=results.Batch)
async def resume_batch(batch_id: str, request: Request) -> Response:
    """Release the brake and take up the failed and cancelled runs, on the rule as it is now."""
    batch, tally = await batches.resume(runs_of(request), batch_id)
    refusal = tally.first_refusal
    return web.answer(views.batch(batch) | {"not_resumed": refusal and refusal.document()}, 202)
