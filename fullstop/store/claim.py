"""Claim: a queued run becomes one worker's. A second delivery of its job finds nothing to claim."""

from dataclasses import dataclass

from fullstop.common import clock
from fullstop.errors import DailyCapError
from fullstop.store import days
from fullstop.store.rules import LIMITS
from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx
from fullstop.store.unit_of_work import UnitOfWork


@dataclass(slots=True)
class Claimed:
    run: Row
    rule: Row  # Its limits as they are now.
    refusal: DailyCapError | None = None


def claim(tx: Tx, jobs: list[tuple[str, str]], worker_id: str) -> list[Claimed | None]:
    """`jobs` pairs each job id with a token, which every later write must show."""
    work, now = UnitOfWork(tx), clock.now()
    markers = tx.text_fetch("markers", (job_id for job_id, _ in jobs), "job_id, run_id, state")
    released = {job_id: marker["run_id"] for job_id, marker in markers.items() if marker["state"] != "held"}
    runs = work.lock_runs(released.values(), ", rule_id, key, version, labels, inputs, outputs, images")
    rules = tx.text_fetch("rules", {run["rule_id"] for run in runs.values()}, LIMITS)
    today = {rule_id: days.rule_day(rule_id, rule["timezone"], now) for rule_id, rule in rules.items()}
    if any(rule["daily_cap"] is not None for rule in rules.values()):
        work.days.lock({*today.values(), *(run["day"] for run in runs.values())})

    answers: list[Claimed | None] = []
    running = []
    for job_id, token in jobs:
        run = runs.get(released.get(job_id, ""))
        if run is None or (run["status"] != "queued" and run["claim"] != token):
            answers.append(None)
            continue
        claimed = Claimed(run, rules[run["rule_id"]])
        answers.append(claimed)
        if run["status"] != "queued":
            continue  # A replay of this very claim.
        if _is_over_cap(work, run, claimed.rule, today[run["rule_id"]]):
            claimed.refusal = DailyCapError(days.cap_message(claimed.rule))
            work.end_run(run, "failed", claimed.refusal.error)
        else:
            work.change_run(run, status="running", claim=token, started_at=now, day=today[run["rule_id"]])
            running.append({"job_id": job_id, "state": "running", "worker_id": worker_id})
    tx.text_update("markers", running)
    work.close()
    return answers


def _is_over_cap(work: UnitOfWork, run: Row, rule: Row, today: str) -> bool:
    if rule["daily_cap"] is None or run["probe"]:
        return False
    # A run admitted today is already among today's runs, so it is held against those that have started.
    return bool(work.days[today]["started" if run["day"] == today else "runs"] >= rule["daily_cap"])


def give_back(tx: Tx, run_id: str, token: str) -> None:
    """Leave a run that has no call in flight for the next worker. The sweep enqueues it."""
    work = UnitOfWork(tx)
    run = work.lock_runs([run_id])[run_id]
    if run["status"] == "running" and run["claim"] == token:
        work.change_run(run, status="queued", claim=None, started_at=None)
        tx.text_update(
            "markers", [{"job_id": run["job_id"], "state": "queued", "worker_id": None, "enqueued_at": 0}]
        )
    work.close()
