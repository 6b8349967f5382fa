"""Rules: the list, the editor, and "Generate now"."""

import json
from typing import Any

from fastapi import APIRouter, Request, Response

from fullstop.common import clock, jsontext, sizes
from fullstop.errors import Problem, invalid
from fullstop.ledger import reports
from fullstop.queues import job_id
from fullstop.rules.schema import Generate
from fullstop.store import rules, runs
from fullstop.store.database import Unavailable
from fullstop.store.text_sql import Row

from .. import rulebook, web
from ..desk import desk_of
from . import rule_form
from .pages import form, page, redirect, shown_run

router = APIRouter(prefix="/ui")


@router.get("/rules")
async def rules_page(request: Request, cursor: str | None = None) -> Response:
    desk = desk_of(request)
    rows, cursor = await desk.database.report(rules.page, 50, cursor)
    latest = await desk.database.read(runs.latest, [(row["id"], job_id(row["id"], None)) for row in rows])
    shown = await rulebook.show(desk.runtime, rows)
    listed = [
        rule | {"run": run and shown_run(request, run)} for rule, (_, run) in zip(shown, latest, strict=True)
    ]
    return page(request, "rules", rules=listed, next=cursor)


@router.get("/new-rule")
async def new_rule_page(request: Request) -> Response:
    return _editor(request, None, {"id": "", "steps.0.name": "text"})


@router.get("/rules/{rule_id}/edit")
async def edit_rule_page(rule_id: str, request: Request) -> Response:
    row = await desk_of(request).database.read(rules.get, rule_id)
    return _editor(request, rule_id, rule_form.to_fields(json.loads(row["spec"])))


@router.post("/new-rule")
async def create_rule(request: Request) -> Response:
    return await _submit(request, None)


@router.post("/rules/{rule_id}/edit")
async def edit_rule(rule_id: str, request: Request) -> Response:
    return await _submit(request, rule_id)


async def _submit(request: Request, rule_id: str | None) -> Response:
    desk, fields = desk_of(request), await form(request)
    if "add_step" in fields:
        return _editor(request, rule_id, fields | {f"steps.{rule_form.step_count(fields)}.name": ""})
    if fields.get("remove_step", "").isdecimal():
        return _editor(request, rule_id, rule_form.without_step(fields, int(fields["remove_step"][:3])))
    target = rule_id or fields.get("id", "").strip()
    try:
        if sum(map(len, fields.values())) > sizes.RULE_BYTES:
            raise Problem(413, "too_large", f"A rule may be {sizes.RULE_BYTES >> 20} MiB at most.")
        rule, plan = rulebook.compile_rule(desk.runtime, target, rule_form.to_rule(fields))
        existing = await desk.database.read(lambda tx: tx.text_get("rules", target, rules.LIMITS))
        if rule_id is None and existing and not existing["deleted"]:
            raise invalid("id", "a rule with this id exists already")
        await desk.database.write(rules.put, rule, plan, clock.new_id())
    except Problem as problem:
        return _editor(request, rule_id, fields, rule_form.errors_by_field(problem, fields), problem.status)
    return redirect(f"/ui/rules/{target}")


def _editor(
    request: Request,
    rule_id: str | None,
    fields: rule_form.Fields,
    errors: rule_form.Fields | None = None,
    status: int = 200,
) -> Response:
    steps = rule_form.step_count(fields)
    return page(
        request, "rule_editor", status, rule_id=rule_id, fields=fields, errors=errors or {}, steps=steps
    )


@router.post("/rules/{rule_id}/delete")
async def delete_rule(rule_id: str, request: Request) -> Response:
    await desk_of(request).database.write(rules.delete, rule_id)
    return redirect("/ui/rules")


@router.get("/rules/{rule_id}")
async def rule_page(rule_id: str, request: Request, key: str = "") -> Response:
    return await _rule(request, rule_id, {"key": key})


@router.post("/rules/{rule_id}/generate")
async def generate_now(rule_id: str, request: Request) -> Response:
    desk, fields = desk_of(request), await form(request)
    try:
        inputs = _inputs(fields, (await desk.plan(rule_id, fresh=True)).defaults)
        body = web.checked(Generate, {"inputs": inputs, "key": fields.get("key", "").strip() or None})
        await desk.generate(rule_id, body, fields.get("request_id"))
    except Unavailable:
        raise
    except Problem as problem:
        return await _rule(
            request, rule_id, fields, rule_form.errors_by_field(problem, fields), problem.status
        )
    return redirect(f"/ui/rules/{rule_id}", key=body.key)


def _inputs(fields: rule_form.Fields, defaults: Row) -> Row:
    """Only what differs from the defaults. A field whose default is text stays text."""
    inputs = {}
    for field, text in fields.items():
        name = field.removeprefix("inputs.")
        if name != field and text.strip() and (name not in defaults or text != _as_typed(defaults[name])):
            inputs[name] = text if isinstance(defaults.get(name), str) else jsontext.typed_value(text)
    return inputs


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


async def _rule(
    request: Request,
    rule_id: str,
    fields: rule_form.Fields,
    errors: rule_form.Fields | None = None,
    status: int = 200,
) -> Response:
    desk = desk_of(request)
    (rule,) = await rulebook.show(desk.runtime, [await desk.database.read(rules.get, rule_id)])
    row = await desk.latest(rule_id, fields.get("key", "").strip())
    run = row and shown_run(request, row)
    last_inputs = run["inputs"] if run and len(row["inputs"]) < 20_000 else {}  # type: ignore[index]
    recent, _ = await desk.database.report(runs.page, runs.RunFilter(rule=rule_id), 8, None)
    headroom = await reports.cap_headroom(desk.runtime, rule_id, None)
    return page(
        request,
        "rule",
        status,
        rule=rule,
        run=run,
        runs=[shown_run(request, row) for row in recent],
        headroom={(item.step, f"{item.provider}/{item.model}"): item for item in headroom},
        fields={f"inputs.{name}": _as_typed(value) for name, value in (rule["inputs"] | last_inputs).items()}
        | fields,
        errors=errors or {},
        request_id=clock.new_id(),
    )
