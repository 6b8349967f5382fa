"""Rules, and probing them."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic_core import to_json

from fullstop import views
from fullstop.client import results
from fullstop.common import files, sizes
from fullstop.common.money import usd
from fullstop.errors import invalid
from fullstop.rules.plan import HARD_PROMPT
from fullstop.rules.schema import Probe, Rule
from fullstop.store import admit, rules
from fullstop.store.text_sql import Row

from .. import rulebook, web
from ..desk import desk_of
from ..openapi import takes

router = APIRouter(tags=["rules"])


def _answer(content: Row, status: int = 200) -> Response:
    # A rule can hold integers too long for orjson.
    return Response(to_json(content), status, media_type="application/json")


@router.put(
    "/rules/{rule_id}",
    response_model=results.StoredRule,
    responses={201: {"model": results.StoredRule}},
    openapi_extra=takes(Rule, required=True),
)
async def put_rule(
    rule_id: str,
    request: Request,
    dry_run: Annotated[bool, Query(description="Check it and store nothing.")] = False,
) -> Response:
    runtime = desk_of(request).runtime
    try:
        document = files.parse((await web.read_bytes(request, sizes.RULE_BYTES)).decode("utf-8-sig"), ".json")
    except ValueError as error:
        raise invalid("body", f"is not a rule in JSON: {error}") from None
    if dry_run:
        rule, plan = rulebook.compile_rule(runtime, rule_id, document)
        return _answer(views.rule(rules.row_for(rule, plan, None, ""), plan, runtime.reasoners))
    row, created = await rulebook.put(runtime, rule_id, document)
    return _answer((await rulebook.show(runtime, [row]))[0], 201 if created else 200)


@router.get("/rules/{rule_id}", response_model=results.StoredRule)
async def get_rule(rule_id: str, request: Request) -> Response:
    desk = desk_of(request)
    return _answer((await rulebook.show(desk.runtime, [await desk.database.read(rules.get, rule_id)]))[0])


@router.delete("/rules/{rule_id}", status_code=204)
async def delete_rule(rule_id: str, request: Request) -> Response:
    """Its runs and usage stay."""
    await desk_of(request).database.write(rules.delete, rule_id)
    return Response(status_code=204)


@router.get("/rules", response_model=results.Page[results.StoredRule])
async def list_rules(request: Request, limit: web.Limit = 100, cursor: str | None = None) -> Response:
    desk = desk_of(request)
    rows, cursor = await desk.database.report(rules.page, limit, cursor or None)
    return _answer({"items": await rulebook.show(desk.runtime, rows), "next": cursor})


@router.post(
    "/rules/{rule_id}/probe",
    status_code=202,
    response_model=results.ProbeAdmission,
    responses={200: {"model": results.ProbeAdmission, "description": "With `dry_run`: the estimate alone."}},
    openapi_extra=takes(Probe, "Idempotency-Key"),
)
async def probe_rule(rule_id: str, request: Request) -> Response:
    """Call every arm once. The calls are on the ledger and under the budgets."""
    desk, body = desk_of(request), web.checked(Probe, await web.read_json(request))
    plan = await desk.plan(rule_id, fresh=True)
    inputs = plan.defaults | body.inputs
    if not body.hard:
        plan.check(inputs)
    arms, costs = [], []
    for step in plan.probed_steps(body.hard):
        prompt = HARD_PROMPT if body.hard else step.sketch(inputs)
        for arm in step.arms:
            cap = arm.cap(prompt.items, desk.runtime.reasoners)
            costs.append(arm.worst_case(prompt, cap))
            arms.append(
                {"step": step.name, "model": arm.model, "max_tokens": cap, "worst_case_usd": usd(costs[-1])}
            )
    found = {"arms": arms, "worst_case_usd": None if None in costs else usd(sum(filter(None, costs)))}
    if body.dry_run:
        return web.answer(found | {"run": None})
    key, kind = web.idempotency_key(request), "hard" if body.hard else "real"
    admitted = await desk.admit(
        rule_id,
        lambda plan: admit.Request(plan, body.inputs, "", {"probe": kind}, key, reuse_seconds=0, probe=kind),
    )
    return web.answer(found | {"run": views.run(admitted.run, desk.links(request))}, 202)
