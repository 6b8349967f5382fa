"""Admitting, cancelling and resuming batches."""

from collections.abc import Awaitable, Sequence
from typing import NamedTuple

from sqlalchemy import bindparam, delete
from sqlmodel import col, select

from fullstop.common import clock, jsontext
from fullstop.errors import Problem, refusal
from fullstop.rules.plan import Plan
from fullstop.rules.schema import Generate, GenerateBatch
from fullstop.runs import abandon, batch_rows, batch_views, claim, many, proof, unchanged
from fullstop.runs.admit import Admitted
from fullstop.runs.reading import RunFilter
from fullstop.runs.request import RunRequest
from fullstop.runs.service import RunService, why_not_resumable
from fullstop.runs.unchanged import Unchanged
from fullstop.store import brake
from fullstop.store.rows import columns_of
from fullstop.store.sql import among
from fullstop.store.tables.batches import BatchDetail, BatchRows, RowState
from fullstop.store.tables.customers import NextRuns
from fullstop.store.tables.rules import RuleLimits
from fullstop.store.tables.runs import (
    Batch,
    IdempotencyKey,
    Markers,
    MarkerState,
    Run,
    Runs,
    RunStatus,
    Steps,
    StepState,
)
from fullstop.store.tables.submissions import SubmittedCall
from fullstop.store.tx import Tx
from fullstop.store.unit_of_work import UnitOfWork

_AT_ONCE = 1000
_OF_BATCH = select(Markers.run_id).where(col(Markers.batch_id) == bindparam("batch")).limit(_AT_ONCE)
_HELD = _OF_BATCH.where(Markers.state == MarkerState.HELD)
_RELEASED = _OF_BATCH.where(Markers.state != MarkerState.HELD)
_NEXT_HELD = _HELD.where(col(Markers.run_id) > bindparam("after")).order_by(col(Markers.run_id))
_NEXT = select(NextRuns.run_id).where(col(NextRuns.batch_id) == bindparam("batch")).limit(_AT_ONCE)
_HELD_BY_OTHERS = select(Markers.run_id).where(
    among(Markers.job_id, "jobs"),
    Markers.state == MarkerState.HELD,
    col(Markers.batch_id) != bindparam("batch"),
)
_JOINED_AND_ENDED = (
    select(*columns_of(Run))
    .where(
        col(Runs.id).in_(
            select(BatchRows.run_id).where(
                col(BatchRows.batch_id) == bindparam("batch"), BatchRows.state == RowState.JOINED
            )
        ),
        col(Runs.status).in_([RunStatus.FAILED, RunStatus.CANCELLED]),
        col(Runs.id) > bindparam("after"),
    )
    .order_by(col(Runs.id))
    .limit(_AT_ONCE)
)


class Source(NamedTuple):
    """The upload that a batch's rows come from, and how it was read."""

    upload_id: str
    rows: int
    choices: str


class Invalid(NamedTuple):
    """An item that could not be read. It is still a row of its batch."""

    key: str
    problem: Problem


async def generate(
    service: RunService,
    rule_id: str,
    body: GenerateBatch,
    items: Sequence[Generate | Invalid],
    idempotency_key: str | None,
    source: Source | None = None,
    brief: bool = False,
) -> tuple[str, list[Admitted | Problem | Unchanged]]:
    """Gives the batch's id, and a run or a problem for each item. With `brief`, a reused run may be only named."""
    limits, current = await service.runtime.rules.current(rule_id, fresh=True)
    batch_id = await _open(service, current, body, idempotency_key, source)
    keys = [item.key or "" for item in items]
    request_id = jsontext.digest(["rows", batch_id, idempotency_key or clock.new_id(), keys])

    # The answers that need no admission, and None in the places of the others.
    known: list[Problem | Unchanged | None] = [i.problem if isinstance(i, Invalid) else None for i in items]
    if brief:
        window = limits.reuse_seconds if body.reuse_seconds is None else body.reuse_seconds
        valid = {place: item for place, item in enumerate(items) if isinstance(item, Generate)}
        found = await service.database.read(unchanged.find, current, list(valid.values()), window)
        for place, same in zip(valid, found, strict=True):
            known[place] = same

    def request_for(item: Generate, rule: RuleLimits, plan: Plan) -> Awaitable[RunRequest]:
        reuse_seconds = 0 if item.force else body.reuse_seconds
        labels = item.labels or body.labels
        request = RunRequest(
            rule, plan, item.key or "", labels, idempotency_key, reuse_seconds, batch_id, held=True
        )
        request.economy = body.economy if item.economy is None else item.economy
        return service.preparer.prepare(request, item.inputs)

    async def before_admit(requests: list[RunRequest]) -> None:
        if any(request.in_economy for request in requests):
            await service.database.write(proof.begin, batch_id, requests[0].plan)
        if body.take_over:
            job_ids = [request.job_id for request in requests if request.refusal is None]
            await service.database.write(_take_over, batch_id, job_ids)

    def for_every_item(answers: list[Admitted | Problem]) -> list[Admitted | Problem | Unchanged]:
        in_order = (_unless_outdated(answer, current) if body.take_over else answer for answer in answers)
        return [answer or next(in_order) for answer in known]

    def record(tx: Tx, answers: list[Admitted | Problem]) -> None:
        given = (
            batch_rows.Given(answer.record.run, answer.created) if isinstance(answer, Admitted) else answer
            for answer in for_every_item(answers)
        )
        batch_rows.add(tx, batch_id, request_id, list(zip(keys, given, strict=True)))

    left = [
        item for item, answer in zip(items, known, strict=True) if isinstance(item, Generate) and not answer
    ]
    if not left:
        await service.database.write(record, [])
    return batch_id, for_every_item(
        await many.admit_all(service, rule_id, left, request_for, before_admit, record)
    )


def _unless_outdated(answer: Admitted | Problem, plan: Plan) -> Admitted | Problem:
    """Whoever takes over wants the rule as it is now, which a live run of another version does not give."""
    if isinstance(answer, Problem) or answer.created or not answer.record.is_live:
        return answer
    if (run := answer.record.run).version == plan.version:
        return answer
    detail = (
        f"Run {run.id} is generating on an earlier version of the rule. Send this item again once it ends."
    )
    return refusal("already_generating", detail, run_id=run.id)


async def _open(
    service: RunService, plan: Plan, body: GenerateBatch, idempotency_key: str | None, source: Source | None
) -> str:
    if (batch_id := body.batch_id) is None:
        key_id = idempotency_key and jsontext.digest(["batch", plan.rule_id, idempotency_key])
        detail = BatchDetail(
            id=clock.new_id(), name=body.name or plan.rule_id, key_column=body.key_column or "key"
        )
        if source:
            detail.upload_id, detail.upload_rows, detail.choices = source
        return await service.database.write(_create, detail, plan, key_id)
    batch = await service.database.read(batch_views.stored, batch_id)
    if batch.rule_id != plan.rule_id:
        raise refusal("other_rule", f"Batch {batch_id} belongs to rule {batch.rule_id}.")
    return batch_id


def _create(tx: Tx, detail: BatchDetail, plan: Plan, key_id: str | None) -> str:
    """A repeated request gets the batch it first got."""
    batch_id = detail.id
    if key_id:
        tx.insert_new([IdempotencyKey(id=key_id, digest="", run_id=batch_id, created_at=clock.now())])
        batch_id = tx.fetch(IdempotencyKey, [key_id])[key_id].run_id
    if batch_id == detail.id:
        tx.insert_new([detail])
    provider = plan.arms[0].provider.name
    tx.insert_new([Batch(id=batch_id, rule_id=plan.rule_id, provider=provider, width=brake.FIRST_WIDTH)])
    return batch_id


def _take_over(tx: Tx, batch_id: str, job_ids: list[str]) -> None:
    """Cancel the runs that other batches still hold under these job ids. None of them has a call in flight."""
    locked = UnitOfWork(tx).lock_runs(tx.column(_HELD_BY_OTHERS, jobs=job_ids, batch=batch_id))
    if queued := [run.id for run in locked.values() if run.status is RunStatus.QUEUED and not run.in_line]:
        abandon.cancel(tx, queued)


async def cancel(service: RunService, batch_id: str) -> Batch:
    await service.database.read(batch_views.stored, batch_id)
    while await service.database.write(_cancel_some, batch_id):
        pass
    return await service.database.read(batch_views.stored, batch_id)


def _cancel_some(tx: Tx, batch_id: str) -> bool:
    """Held runs go first, so that none is released in place of a cancelled one."""
    ids = (
        tx.column(_NEXT, batch=batch_id)
        or tx.column(_HELD, batch=batch_id)
        or tx.column(_RELEASED, batch=batch_id)
    )
    abandon.cancel(tx, ids)
    return bool(ids)


async def resume(service: RunService, batch_id: str, as_of: int | None = None) -> tuple[Batch, many.Tally]:
    """Go on under the rule as it is now, taking up the failed and cancelled runs too."""
    database, began = service.database, as_of or clock.now()
    _, plan = await service.runtime.rules.current(
        (await database.read(batch_views.stored, batch_id)).rule_id, fresh=True
    )
    after = ""
    while ids := await database.read(lambda tx: tx.column(_NEXT_HELD, batch=batch_id, after=after)):  # noqa: B023
        await database.write(_move_to, plan, ids)
        after = ids[-1]
    await database.write(_move_to, plan, await database.read(lambda tx: tx.column(_RELEASED, batch=batch_id)))
    tally = await many.resume_matching(service, RunFilter(batch=batch_id), held=True, as_of=began)
    await _resume_joined(service, batch_id, plan.rule_id, began, tally)
    await database.write(_release_brake, batch_id, plan)
    service.runtime.batch_has_room.set()
    return await database.read(batch_views.stored, batch_id), tally


async def _resume_joined(
    service: RunService, batch_id: str, rule_id: str, began: int, tally: many.Tally
) -> None:
    """Rows whose runs were started elsewhere go on in this batch."""
    after = ""
    while runs := await service.database.report(_joined_and_ended, batch_id, after):
        after = runs[-1].id
        ended = [run for run in runs if not why_not_resumable(run) and (run.finished_at or 0) <= began]
        for run in ended:
            run.batch_id = batch_id  # Only on this copy, which the new run is made from.
        tally.matched += len(ended)
        await many.resume_runs(service, rule_id, ended, True, tally)


def joined_to_resume(tx: Tx, batch_id: str) -> int:
    """How many runs of other batches, or of none, a resume would take up."""
    count, after = 0, ""
    while runs := _joined_and_ended(tx, batch_id, after):
        count += sum(run.batch_id != batch_id and not why_not_resumable(run) for run in runs)
        after = runs[-1].id
    return count


def _joined_and_ended(tx: Tx, batch_id: str, after: str) -> list[Run]:
    return tx.load(Run, _JOINED_AND_ENDED, batch=batch_id, after=after)


def _move_to(tx: Tx, plan: Plan, ids: list[str]) -> None:
    """Put queued runs on another version, at the start of its chain."""
    work = UnitOfWork(tx)
    locked = work.lock_runs(ids).values()
    queued = [run for run in locked if run.status is RunStatus.QUEUED and run.version != plan.version]
    steps = claim.steps_of(tx, [run.id for run in queued if run.started_at])
    submitted = tx.fetch(SubmittedCall, (run.claim for run in queued if run.claim))
    queued = [run for run in queued if run.claim not in submitted]
    # One that is partway ends on the version it began with, so that its steps fit together.
    kept_a_step = {s.run_id for found in steps.values() for s in found if s.state is StepState.SUCCEEDED}
    moved = [run for run in queued if not run.billed_calls and run.id not in kept_a_step]
    for run in moved:
        run.version, run.webhook = plan.version, plan.webhook
    tx.update(moved, Runs.version, Runs.webhook)
    tx.execute(delete(Steps).where(among(Steps.run_id, [run.id for run in moved if run.started_at])))
    for run in moved:
        if run.in_line:
            work.hold(run)  # It may be waiting for an arm that the rule no longer has.
    work.close()


def _release_brake(tx: Tx, batch_id: str, plan: Plan) -> None:
    batch = tx.fetch(Batch, [batch_id], lock=True)[batch_id]
    batch.provider = plan.arms[0].provider.name
    batch.proof_runs = batch.proof_runs and proof.runs_for(plan)
    brake.release(batch)
    tx.update([batch])
