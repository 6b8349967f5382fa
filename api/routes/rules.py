"""Rules, and probing them."""

from typing import Annotated, Any
from urllib.parse import urlsplit

from fastapi import APIRouter, Query, Request, Response
from pydantic_core import to_json

from fullstop.client import results
from fullstop.common import files, sizes
from fullstop.common.documents import checked
from fullstop.errors import invalid
from fullstop.rules import stored, views
from fullstop.rules.sandbox import without_blocking
from fullstop.rules.schema import Probe, Rule
from fullstop.store.tables.access import Scope
from fullstop.store.tables.rules import StoredRule

from .. import web
from ..openapi import takes
from ..state import run_view, runs_of, runtime_of

router = APIRouter(tags=["rules"])


def _answer(content: object, status: int = 200) -> Response:
    # A rule can hold integers too long for orjson.
    return Response(to_json(content), status, media_type="application/json")


async def _one_rule(request: Request, row: StoredRule, status: int = 200) -> Response:
    (shown,) = await _shown(request, [row])
    response = _answer(shown, status)
    response.headers["etag"] = f'"{shown["etag"]}"'
    return response


async def _shown(request: Request, rows: list[StoredRule]) -> list[dict[str, Any]]:
    rules = await runtime_of(request).rules.show(rows)
    for rule in rules:
        # A webhook's URL often holds a password or a token.
        if rule["webhook"] and request.state.access.scope is not Scope.ADMIN:
            url = urlsplit(rule["webhook"])
            rule["webhook"] = f"{url.scheme}://{url.netloc.rpartition('@')[2]}/..."
    return rules


def _precondition(request: Request) -> stored.Precondition:
    listed = request.headers.getlist("if-match")
    return stored.Precondition(
        ",".join(listed) if listed else None, request.headers.get("if-none-match") == "*"
    )


@router.put(
    "/rules/{rule_id}",
    response_model=results.StoredRule,
    responses={201: {"model": results.StoredRule}},
    openapi_extra=takes(Rule, "If-Match", "If-None-Match", required=True),
)
async def put_rule(
    rule_id: str,
    request: Request,
    dry_run: Annotated[bool, Query(description="Check it and store nothing.")] = False,
) -> Response:
    runtime = runtime_of(request)
    try:
        document = files.parse((await web.read_bytes(request, sizes.RULE_BYTES)).decode("utf-8-sig"), ".json")
    except ValueError as error:
        raise invalid("body", f"is not a rule in JSON: {error}") from None
    if dry_run:
        rule, plan = await runtime.rules.compile(rule_id, document)
        row = await runtime.database.read(stored.preview, rule, plan, _precondition(request))
        return _answer(await without_blocking(views.rule, row, plan, runtime.rules.reasoners))
    row, created = await runtime.rules.put(rule_id, document, _precondition(request))
    return await _one_rule(request, row, 201 if created else 200)


@router.get("/rules/{rule_id}", response_model=results.StoredRule)
async def get_rule(rule_id: str, request: Request) -> Response:
    return await _one_rule(request, await runtime_of(request).database.read(stored.get, rule_id))


@router.delete("/rules/{rule_id}", status_code=204, openapi_extra=takes(None, "If-Match"))
async def delete_rule(rule_id: str, request: Request) -> Response:
    """Its runs and usage stay."""
    await runtime_of(request).database.write(stored.delete, rule_id, _precondition(request))
    return Response(status_code=204)


@router.get("/rules", response_model=results.Page[results.StoredRule])
async def list_rules(request: Request, limit: web.Limit = 100, cursor: str | None = None) -> Response:
    runtime = runtime_of(request)
    rows, cursor = await runtime.database.report(stored.page, limit, cursor or None)
    return _answer({"items": await _shown(request, rows), "next": cursor})


@router.post(
    "/rules/{rule_id}/probe",
    status_code=202,
    response_model=results.ProbeAdmission,
    responses={200: {"model": results.ProbeAdmission, "description": "With `dry_run`: the estimate alone."}},
    openapi_extra=takes(Probe, "Idempotency-Key"),
)
async def probe_rule(rule_id: str, request: Request) -> Response:
    """Call every arm once. The calls are on the ledger and under the budgets."""
    runtime, body = runtime_of(request), checked(Probe, await web.read_json(request))
    _, plan = await runtime.rules.current(rule_id, fresh=True)
    found = await without_blocking(
        views.probe_estimate, plan, body.inputs, body.hard, runtime.rules.reasoners
    )
    if body.dry_run:
        return web.answer(found | {"run": None})
    admitted = await runs_of(request).probe(rule_id, body.inputs, body.hard, web.idempotency_key(request))
    return web.answer(found | {"run": await run_view(request, admitted.record)}, 202)
