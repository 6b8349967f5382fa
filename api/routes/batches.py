"""Batches."""

import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import quote

import orjson
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from fullstop.catalogue.results import MEDIA_TYPES, Format
from fullstop.client import results
from fullstop.common import sizes
from fullstop.common.documents import checked
from fullstop.errors import Problem
from fullstop.rules.schema import EstimateRows, Generate, GenerateBatch
from fullstop.runs import batch_results, batch_views, batches, estimate
from fullstop.runs.admit import Admitted
from fullstop.runs.unchanged import Unchanged
from fullstop.submissions import reports as submissions

from .. import web
from ..openapi import takes
from ..state import links_of, run_view, runs_of, runtime_of

router = APIRouter(tags=["batches"])


@dataclass
class BriefRun:
    id: str
    status: results.RunStatus
    created: bool


@dataclass
class BriefAdmission:
    """The answer with `brief`."""

    batch_id: str
    items: list[BriefRun | results.ProblemDocument]


@router.post(
    "/rules/{rule_id}/generate-batch",
    status_code=202,
    response_model=results.BatchAdmission | BriefAdmission,
    openapi_extra=takes(GenerateBatch, "Idempotency-Key", required=True),
)
async def generate_batch(
    rule_id: str,
    request: Request,
    brief: Annotated[
        bool, Query(description="Give only the `id`, `status` and `created` of each run.")
    ] = False,
) -> Response:
    """Each item gets a run or a problem, in order. One bad item does not stop the others."""
    data = await web.read_json(request)
    given = data.get("items") if isinstance(data, dict) else None
    body = checked(
        GenerateBatch, data | {"items": [Generate()] * len(given)} if isinstance(given, list) else data
    )
    items = [_item(item) for item in data["items"]]
    batch_id, answers = await batches.generate(
        runs_of(request), rule_id, body, items, web.idempotency_key(request), brief=brief
    )
    headers = {"location": f"/batches/{batch_id}"}
    size = sum(answer.record.run.size for answer in answers if isinstance(answer, Admitted))
    if size > sizes.PAGE_BYTES and not brief:
        return StreamingResponse(_one_by_one(request, batch_id, answers), 202, headers, "application/json")
    shown = [await _shown(request, answer, brief) for answer in answers]
    return web.answer({"batch_id": batch_id, "items": shown}, 202, headers)


async def _one_by_one(
    request: Request, batch_id: str, answers: Sequence[Admitted | Problem | Unchanged]
) -> AsyncIterator[bytes]:
    """The same answer, for reused runs whose outputs would not fit in memory together."""
    yield b'{"batch_id":%b,"items":[' % orjson.dumps(batch_id)
    for index, answer in enumerate(answers):
        yield (b"," if index else b"") + orjson.dumps(await _shown(request, answer, brief=False))
    yield b"]}"


def _item(data: Any) -> Generate | batches.Invalid:
    try:
        return checked(Generate, data)
    except Problem as problem:
        key = data.get("key") if isinstance(data, dict) else None
        return batches.Invalid(key[:200] if isinstance(key, str) and key.isprintable() else "", problem)


async def _shown(request: Request, answer: Admitted | Problem | Unchanged, brief: bool) -> dict[str, Any]:
    if isinstance(answer, Problem):
        return answer.document()
    if isinstance(answer, Unchanged):
        return {"id": answer.run_id, "status": "succeeded", "created": False}
    run = answer.record.run
    shown = {"id": run.id, "status": run.status} if brief else await run_view(request, answer.record)
    return shown | {"created": answer.created}


@router.post(
    "/rules/{rule_id}/estimate",
    response_model=results.Estimate,
    openapi_extra=takes(EstimateRows, required=True),
)
async def estimate_rows(rule_id: str, request: Request) -> Response:
    """What `generate-batch` would pay for these items. Nothing is sent or stored."""
    runtime, body = runtime_of(request), checked(EstimateRows, await web.read_json(request))
    found = estimate.Estimate(*await runtime.rules.current(rule_id, fresh=True))
    await runtime.rules.learn_reasoners()
    reuse_seconds = found.rule.reuse_seconds if body.reuse_seconds is None else body.reuse_seconds
    await estimate.add_rows(runtime, found, body.items, reuse_seconds)
    return web.answer(await estimate.shown(runtime, found))


@router.get("/batches", response_model=results.Page[results.Batch])
async def list_batches(
    request: Request, rule: str | None = None, limit: web.Limit = 100, cursor: str | None = None
) -> Response:
    rows, cursor = await runs_of(request).database.report(
        batch_views.page, rule or None, limit, cursor or None
    )
    return web.answer({"items": rows, "next": cursor})


@router.get("/batches/{batch_id}", response_model=results.Batch)
async def get_batch(batch_id: str, request: Request) -> Response:
    return web.answer(await _batch(request, batch_id))


async def _batch(request: Request, batch_id: str) -> dict[str, Any]:
    return await runs_of(request).database.read(batch_views.get, batch_id)


@router.get(
    "/batches/{batch_id}/results",
    response_class=Response,
    responses={200: {"content": {media_type.partition(";")[0]: {} for media_type in MEDIA_TYPES.values()}}},
)
async def get_batch_results(batch_id: str, request: Request, format: Format = "csv") -> Response:
    """The latest result of each row, in the order sent, at no cost."""
    name = re.sub(r"\.[A-Za-z]{3,6}$", "", (await _batch(request, batch_id))["name"])
    file_name = quote(f"{name}-results.{format}", safe="")
    headers = {
        "content-disposition": f"attachment; filename*=UTF-8''{file_name}",
        "x-content-type-options": "nosniff",
    }
    chunks = await batch_results.file(runtime_of(request), batch_id, links_of(request), format)
    return StreamingResponse(chunks, headers=headers, media_type=MEDIA_TYPES[format])


@router.get("/batches/{batch_id}/rows", response_model=results.Page[results.BatchRow])
async def list_batch_rows(
    batch_id: str,
    request: Request,
    limit: web.Limit = 100,
    cursor: Annotated[int, Query(ge=0, le=10**15)] = 0,
    failed: Annotated[bool, Query(description="Only the rows that failed or were refused.")] = False,
) -> Response:
    """The same results, a page at a time."""
    rows, following = await batch_results.page(
        runtime_of(request), batch_id, links_of(request), cursor, limit, failed
    )
    return web.answer({"items": rows, "next": None if following is None else str(following)})


@router.get("/batches/{batch_id}/steps", response_model=results.Page[results.BatchStep])
async def list_batch_steps(batch_id: str, request: Request) -> Response:
    """The steps whose outputs the rows hold, whatever has become of the rule since."""
    schemas = await runs_of(request).database.report(batch_results.schemas, batch_id)
    return web.answer(
        {"items": [{"name": name, "schema": schema} for name, schema in schemas.items()], "next": None}
    )


@router.post("/batches/{batch_id}/cancel", response_model=results.Batch)
async def cancel_batch(batch_id: str, request: Request) -> Response:
    await batches.cancel(runs_of(request), batch_id)
    return web.answer(await _batch(request, batch_id))


@router.post("/batches/{batch_id}/resume", status_code=202, response_model=results.Batch)
async def resume_batch(batch_id: str, request: Request) -> Response:
    """Release the brake and take up the failed and cancelled runs, on the rule as it is now."""
    _, tally = await batches.resume(runs_of(request), batch_id)
    refusal = tally.first_refusal
    return web.answer(await _batch(request, batch_id) | {"not_resumed": refusal and refusal.document()}, 202)


@router.get("/submissions", response_model=results.Page[results.Submission])
async def list_submissions(
    request: Request, unfinished: bool = False, limit: web.Limit = 100, cursor: str | None = None
) -> Response:
    """The providers' batches that economy has made, newest first."""
    rows, following = await runtime_of(request).database.report(
        submissions.page, unfinished, limit, cursor or None
    )
    return web.answer({"items": [submissions.view(row) for row in rows], "next": following})
