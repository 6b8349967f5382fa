"""Rules: the list, the editor, and "Generate now"."""

import json
from typing import Any

from fastapi import APIRouter, Request, Response

from fullstop.common import clock, jsontext, sizes
from fullstop.common.documents import checked
from fullstop.errors import Problem, invalid
from fullstop.ledger import reports
from fullstop.queues import job_id
from fullstop.rules import stored
from fullstop.rules.schema import Generate
from fullstop.runs import reading
from fullstop.runs.reading import RunFilter
from fullstop.store.database import Unavailable
from fullstop.store.tables.rules import RuleLimits

from ..state import runs_of
from . import rule_form
from .pages import form, page, redirect, shown_run, shown_runs

router = APIRouter(prefix="/ui")


@router.get("/rules")
async def rules_page(request: Request, cursor: str | None = None) -> Response:
    service = runs_of(request)
    rows, cursor = await service.database.report(stored.page, 50, cursor)
    latest = await service.database.read(reading.latest, [(row.id, job_id(row.id, None)) for row in rows])
    shown = await service.runtime.rules.show(rows)
    listed = [
        rule | {"run": run and await shown_run(request, run)}
        for rule, (_, run) in zip(shown, latest, strict=True)
    ]
    return page(request, "rules", rules=listed, next=cursor)


@router.get("/new-rule")
async def new_rule_page(request: Request) -> Response:
    return _editor(request, None, {"id": "", "steps.0.name": "text"})


@router.get("/rules/{rule_id}/edit")
async def edit_rule_page(rule_id: str, request: Request) -> Response:
    row = await runs_of(request).database.read(stored.get, rule_id)
    return _editor(request, rule_id, rule_form.to_fields(json.loads(row.spec)))


@router.post("/new-rule")
async def create_rule(request: Request) -> Response:
    return await _submit(request, None)


@router.post("/rules/{rule_id}/edit")
async def edit_rule(rule_id: str, request: Request) -> Response:
    return await _submit(request, rule_id)


async def _submit(request: Request, rule_id: str | None) -> Response:
    service, fields = runs_of(request), await form(request)
    if "add_step" in fields:
        return _editor(request, rule_id, fields | {f"steps.{rule_form.step_count(fields)}.name": ""})
    if fields.get("remove_step", "").isdecimal():
        return _editor(request, rule_id, rule_form.without_step(fields, int(fields["remove_step"][:3])))
    target = rule_id or fields.get("id", "").strip()
    try:
        if sum(map(len, fields.values())) > sizes.RULE_BYTES:
            raise Problem(413, "too_large", f"A rule may be {sizes.RULE_BYTES >> 20} MiB at most.")
        rule, plan = await service.runtime.rules.compile(target, rule_form.to_rule(fields))
        existing = await service.database.read(lambda tx: tx.get(RuleLimits, target))
        if rule_id is None and existing and not existing.deleted:
            raise invalid("id", "a rule with this id exists already")
        await service.database.write(stored.put, rule, plan, clock.new_id())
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
    await runs_of(request).database.write(stored.delete, rule_id)
    return redirect("/ui/rules")


@router.get("/rules/{rule_id}")
async def rule_page(rule_id: str, request: Request, key: str = "") -> Response:
    return await _rule(request, rule_id, {"key": key})


@router.post("/rules/{rule_id}/generate")
async def generate_now(rule_id: str, request: Request) -> Response:
    service, fields = runs_of(request), await form(request)
    try:
        _, plan = await service.runtime.rules.current(rule_id, fresh=True)
        inputs = _inputs(fields, plan.defaults)
        body = checked(Generate, {"inputs": inputs, "key": fields.get("key", "").strip() or None})
        await service.generate(rule_id, body, fields.get("request_id"))
    except Unavailable:
        raise
    except Problem as problem:
        return await _rule(
            request, rule_id, fields, rule_form.errors_by_field(problem, fields), problem.status
        )
    return redirect(f"/ui/rules/{rule_id}", key=body.key)


def _inputs(fields: rule_form.Fields, defaults: rule_form.Json) -> rule_form.Json:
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
    service = runs_of(request)
    (rule,) = await service.runtime.rules.show([await service.database.read(stored.get, rule_id)])
    row = await service.latest(rule_id, fields.get("key", "").strip())
    run = await shown_run(request, row) if row else None
    last_inputs = run["inputs"] if run else {}
    recent, _ = await service.database.report(reading.page, RunFilter(rule=rule_id), 8, None)
    headroom = await reports.cap_headroom(service.runtime, rule_id, None)
    return page(
        request,
        "rule",
        status,
        rule=rule,
        run=run,
        runs=await shown_runs(request, recent),
        headroom={(item.step, f"{item.provider}/{item.model}"): item for item in headroom},
        fields={f"inputs.{name}": _as_typed(value) for name, value in (rule["inputs"] | last_inputs).items()}
        | fields,
        errors=errors or {},
        request_id=clock.new_id(),
    )
