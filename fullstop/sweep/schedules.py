"""Firing schedules. A tick's run and the rule's next tick share a commit, so each instant fires once."""

from typing import Any

from sqlalchemy import bindparam, func, select
from sqlmodel import col

from fullstop.common import clock, jsontext
from fullstop.errors import Problem
from fullstop.queues import Job
from fullstop.rules import stored
from fullstop.rules.sandbox import only_if_quick
from fullstop.runs.admit import Admitted, Answer, admit
from fullstop.runs.request import RunRequest, check
from fullstop.runtime import Runtime
from fullstop.store.rows import columns_of
from fullstop.store.tables.rules import Rules, StoredRule
from fullstop.store.tx import Tx

_NEXT_RUN_AT = col(Rules.next_run_at)
NEXT_TICK = select(func.min(_NEXT_RUN_AT)).where(_NEXT_RUN_AT.is_not(None)).scalar_subquery()
_DUE = (
    select(*columns_of(StoredRule))
    .where(bindparam("now") >= _NEXT_RUN_AT)
    .order_by(_NEXT_RUN_AT)
    .limit(100)
    .with_for_update(skip_locked=True)
)


async def fire_due(runtime: Runtime) -> None:
    while (jobs := await runtime.database.write(_fire, runtime)) is not None:
        await runtime.queue.enqueue(jobs)


def _fire(tx: Tx, runtime: Runtime) -> list[Job] | None:
    """None if no rule is due."""
    now = clock.now()
    if not (due := tx.load(StoredRule, _DUE, now=now)):
        return None
    answers: dict[str, Answer] = {}
    requests = []
    for rule in due:
        try:
            request = RunRequest(
                rule, runtime.rules.load_plan(tx, rule.version), reuse_seconds=0, scheduled=True
            )
        except Problem as problem:
            answers[rule.id] = problem
        else:
            # Saving the rule checked its default inputs, and the worker checks the budget again.
            with only_if_quick():
                check(request, {}, runtime.rules.reasoners)
            requests.append(request)
    admitted = admit(tx, requests, runtime.settings.global_budget)
    answers |= zip((request.rule.id for request in requests), admitted, strict=True)
    for rule in due:
        _note_tick(rule, answers[rule.id], now)
    tx.update(due, Rules.next_run_at, Rules.last_tick, Rules.skipped_ticks)
    return [answer.job for answer in answers.values() if isinstance(answer, Admitted) and answer.job]


def _note_tick(rule: StoredRule, answer: Answer, now: int) -> None:
    assert rule.schedule
    tick: dict[str, Any] = {"at": clock.rfc3339(rule.next_run_at), "status": "skipped", "run_id": None}
    if isinstance(answer, Problem):
        tick |= {"code": answer.code, "reason": answer.detail}
    elif isinstance(answer, Admitted) and answer.created:
        tick |= {"status": "fired", "run_id": answer.record.run.id}
    else:
        tick |= {"code": "already_generating", "reason": "The rule's last run was still live."}
    rule.last_tick = jsontext.dumps(tick)
    rule.skipped_ticks += tick["status"] == "skipped"
    # Counted from now, so downtime leaves one catch-up run and no backlog.
    rule.next_run_at = stored.next_tick(rule.schedule, rule.timezone, now)
