"""Firing schedules. A tick's run and the rule's next tick share a commit, so each instant fires once."""

from fullstop.common import clock, jsontext
from fullstop.errors import Problem
from fullstop.queues import Job
from fullstop.runtime import Runtime
from fullstop.store import rules
from fullstop.store.admit import Admitted, Answer, Request, admit
from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx

_AT_ONCE = 100


async def fire_due(runtime: Runtime) -> None:
    while (jobs := await runtime.database.write(_fire, runtime)) is not None:
        await runtime.queue.enqueue(jobs)


def _fire(tx: Tx, runtime: Runtime) -> list[Job] | None:
    now = clock.now()
    due = tx.text_rows(
        "SELECT id, version, schedule, timezone, next_run_at, skipped_ticks FROM rules"
        " WHERE next_run_at <= :now ORDER BY next_run_at LIMIT :limit FOR UPDATE SKIP LOCKED",
        now=now,
        limit=_AT_ONCE,
    )
    if not due:
        return None
    answers: dict[str, Answer] = {}
    requests = []
    for rule in due:
        try:
            requests.append(
                runtime.checked(Request(runtime.load_plan(tx, rule["version"]), {}, reuse_seconds=0))
            )
        except Problem as problem:
            answers[rule["id"]] = problem
    answers |= zip(
        (r.plan.rule_id for r in requests), admit(tx, requests, runtime.global_budget), strict=True
    )
    tx.text_update("rules", (_after_tick(rule, answers[rule["id"]], now) for rule in due))
    return [answer.job for answer in answers.values() if isinstance(answer, Admitted) and answer.job]


def _after_tick(rule: Row, answer: Answer, now: int) -> Row:
    tick: Row = {"at": clock.rfc3339(rule["next_run_at"]), "status": "skipped", "run_id": None}
    if isinstance(answer, Problem):
        tick |= {"code": answer.code, "reason": answer.detail}
    elif isinstance(answer, Admitted) and answer.created:
        tick |= {"status": "fired", "run_id": answer.run["id"]}
    else:
        tick |= {"code": "already_generating", "reason": "The rule's last run was still live."}
    return {
        "id": rule["id"],
        # Counted from now, so downtime leaves one catch-up run and no backlog.
        "next_run_at": rules.next_tick(rule["schedule"], rule["timezone"], now),
        "last_tick": jsontext.dumps(tick),
        "skipped_ticks": rule["skipped_ticks"] + (tick["status"] == "skipped"),
    }
