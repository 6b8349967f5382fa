"""The list of rules, and a rule's page with "Generate now"."""

from typing import Any

from fastapi import APIRouter, Request, Response
from sqlalchemy import func, select
from sqlalchemy.orm import aliased
from sqlmodel import col

from fullstop.common import clock
from fullstop.common.documents import checked
from fullstop.errors import Problem, refusal
from fullstop.ledger import reports
from fullstop.rules import stored
from fullstop.rules.schema import Generate
from fullstop.runs import inputs, overview, reading
from fullstop.runs.reading import RunFilter, RunRecord
from fullstop.store import pages
from fullstop.store.database import Unavailable
from fullstop.store.sql import among
from fullstop.store.tables.rules import Rules, StoredRule
from fullstop.store.tables.runs import RunKind, Runs
from fullstop.store.tx import Tx

from ..state import runs_of
from . import forecast, input_form
from .forms import Fields, errors_by_field
from .pages import form, page, redirect, report, shown_run, shown_runs

router = APIRouter(prefix="/ui")
# Larger inputs, such as photos, are not put back into the form.
_REFILLED_BYTES = 2**20
_RUN = aliased(Runs)
# A rule's position is the id of its creation, which leaves out the runs of a deleted rule of the same name.
_LATEST_RUNS = select(
    select(func.max(_RUN.id))
    .where(col(_RUN.rule_id) == Rules.id, col(_RUN.id) > Rules.position)
    .scalar_subquery()
).where(among(Rules.id, "ids"))


async def stored_rule(request: Request, rule_id: str) -> StoredRule:
    row = await runs_of(request).database.read(lambda tx: tx.get(StoredRule, rule_id))
    if row is None:
        raise refusal("unknown_rule", f"There is no rule {rule_id[:80]!r}.")
    if row.deleted:
        raise Problem(
            404, "rule_deleted", f"The rule {rule_id} was deleted. Its runs and usage stay.", rule=rule_id
        )
    return row


def _listed(tx: Tx, search: str, cursor: str | None) -> tuple[list[StoredRule], list[RunRecord], str | None]:
    conditions = [stored.IS_LIVE, col(Rules.id).icontains(search, autoescape=True)]
    rows, cursor = pages.newest_first(tx, StoredRule, conditions, 50, cursor, order=Rules.position)
    run_ids = tx.column(_LATEST_RUNS, ids=[row.id for row in rows])
    return rows, list(reading.by_id(tx, list(filter(None, run_ids))).values()), cursor


@router.get("/rules")
async def rules_page(request: Request, q: str = "", cursor: str | None = None) -> Response:
    service = runs_of(request)
    rows, records, cursor = await service.database.report(_listed, q.strip(), cursor)
    latest = {run["rule_id"]: run for run in await shown_runs(request, records)}
    return page(request, "rules", rules=await service.runtime.rules.show(rows), latest=latest, next=cursor)


@router.get("/rules/{rule_id}")
async def rule_page(rule_id: str, request: Request, run: str = "") -> Response:
    """With `run`, that run is the result and its inputs fill the form."""
    return await _rule(request, rule_id, {"run": run})


@router.post("/rules/{rule_id}/generate")
async def generate_now(rule_id: str, request: Request) -> Response:
    service, fields = runs_of(request), await form(request)
    try:
        _, plan = await service.runtime.rules.current(rule_id, fresh=True)
        given = input_form.from_fields(input_form.inputs_of(plan), fields)
        key, force = fields.get("key", "").strip() or None, "force" in fields
        body = checked(Generate, {"inputs": given, "key": key, "force": force})
        admitted = await service.generate(rule_id, body, fields.get("request_id"))
    except Unavailable:
        raise
    except Problem as problem:
        return await _rule(request, rule_id, fields, problem)
    response = redirect(f"/ui/rules/{rule_id}", run=admitted.record.run.id)
    if admitted.created:
        return response
    return report(response, "No new run was needed", "This one has the same inputs, so nothing more is paid.")


async def _rule(request: Request, rule_id: str, fields: Fields, problem: Problem | None = None) -> Response:
    service, row = runs_of(request), await stored_rule(request, rule_id)
    runtime = service.runtime
    (rule,) = await runtime.rules.show([row])
    plan = (await runtime.rules.plans([row.version])).get(row.version)
    own_runs = RunFilter(rule=rule_id, since=clock.time_of(row.position))
    recent, _ = await service.database.report(reading.page, own_runs, 8, None)
    asked = await service.get(fields["run"]) if fields.get("run") else None
    if asked and asked.run.rule_id != rule_id:
        raise reading.unknown_run(asked.run.id)
    record = asked or next((record for record in recent if record.run.kind is RunKind.GENERATE), None)
    listed = input_form.inputs_of(plan) if plan else []
    filled = input_form.to_fields(listed, await _inputs_to_refill(request, asked))
    fields = filled | {"key": asked.run.key if asked else ""} | fields
    health = await reports.arm_health(runtime, rule_id)
    return page(
        request,
        "rule",
        problem.status if problem else 200,
        rule=rule,
        run=record and await shown_run(request, record),
        runs=await shown_runs(request, recent),
        inputs=listed,
        fields=fields,
        errors=errors_by_field(problem, fields) if problem else {},
        likely=plan and await forecast.likely(runtime, plan),
        worst_case=await forecast.worst_case(runtime, plan, record.run)
        if plan and record and record.run.error
        else None,
        health={(arm.step, f"{arm.provider}/{arm.model}"): arm for arm in health},
        allowances=await service.database.report(overview.allowances, None, rule_id),
    )


async def _inputs_to_refill(request: Request, record: RunRecord | None) -> dict[str, Any]:
    if record is None or record.run.pruned or record.run.input_size > _REFILLED_BYTES:
        return {}
    return await inputs.load(runs_of(request).runtime.blobs, inputs.StoredInputs.of(record.run))
