"""Batches: their runs wait in SQL and reach the queue through a bounded window."""

from collections import Counter
from collections.abc import Mapping

from fullstop.common import clock
from fullstop.errors import Problem
from fullstop.providers.presets import Provider
from fullstop.queues import Job
from fullstop.rules.plan import Plan
from fullstop.store import brake, leases, pages, runs
from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx

ACTIVE = "SELECT * FROM batches WHERE queued + running > 0"
STATUSES = ("queued", "running", "succeeded", "failed", "cancelled")
# The rest of the fleet stays free for single runs.
_SHARE_OF_FLEET = 0.9
# Stock RQ workers hold no lease between jobs, so their number is not known.
_UNKNOWN_FLEET = 10


def get(tx: Tx, batch_id: str) -> Row:
    if (batch := tx.text_get("batches", batch_id)) is None:
        raise Problem(404, "unknown_batch", f"There is no batch {batch_id[:80]!r}.")
    return batch


def page(tx: Tx, rule: str | None, limit: int, cursor: str | None) -> tuple[list[Row], str | None]:
    return pages.page(tx, "batches", pages.Where().add("rule_id = ?", rule), limit, cursor)


def create(tx: Tx, batch_id: str, plan: Plan, request_id: str | None) -> str:
    """A repeated request gets the batch it first got."""
    if request_id:
        request = {"id": request_id, "digest": "", "run_id": batch_id, "created_at": clock.now()}
        tx.text_insert("requests", [request], "ON CONFLICT DO NOTHING")
        batch_id = tx.text_fetch("requests", [request_id])[request_id]["run_id"]
    batch = {"id": batch_id, "rule_id": plan.rule_id, "provider": plan.arms[0].provider.name}
    zeros = dict.fromkeys((*STATUSES, "cost", "unpriced_calls"), 0)
    tx.text_insert("batches", [batch | zeros | brake.RELEASED], "ON CONFLICT DO NOTHING")
    return batch_id


def feed(tx: Tx, providers: Mapping[str, Provider]) -> list[Job]:
    """Release held runs. Each provider gets an equal part of the window, so a slow one starves no other."""
    tx.serialize("feed")
    active = tx.text_rows(f"{ACTIVE} ORDER BY id")
    sql = "SELECT batch_id, count(*) FROM markers WHERE batch_id IS NOT NULL AND state <> 'held' GROUP BY batch_id"
    released = Counter[str]({row[0]: row[1] for row in tx.text_run(sql)})
    at_provider = Counter[str]()
    for batch in active:
        at_provider[batch["provider"]] += released[batch["id"]]
    waiting = [b for b in active if not b["paused"] and b["queued"] + b["running"] > released[b["id"]]]
    window = max(int((sum(leases.concurrencies(tx)) or _UNKNOWN_FLEET) * _SHARE_OF_FLEET), 1)
    sharing = Counter(batch["provider"] for batch in waiting)
    jobs: list[Job] = []
    for batch in sorted(waiting, key=lambda batch: released[batch["id"]]):
        name = batch["provider"]
        share = max(window // len(sharing), 1)
        if name in providers and (limit := providers[name].max_concurrency):
            share = min(share, 2 * limit)
        room = min(
            min(batch["width"], max(share // sharing[name], 1)) - released[batch["id"]],
            share - at_provider[name],
            max(window - at_provider.total(), 0 if at_provider[name] else 1),
        )
        if room > 0:
            condition = "batch_id = :batch AND state = 'held' ORDER BY run_id"
            jobs += (more := hand_over(tx, condition, room, batch=batch["id"]))
            at_provider[name] += len(more)
    return jobs


def hand_over(tx: Tx, condition: str, limit: int, **params: object) -> list[Job]:
    """Mark the markers that match as enqueued now, and give their jobs."""
    now = clock.now()
    sql = f"SELECT job_id, rule_id, key FROM markers WHERE {condition} LIMIT :limit FOR UPDATE SKIP LOCKED"
    jobs = [Job.of(marker, now) for marker in tx.text_rows(sql, limit=limit, **params)]
    tx.text_update("markers", ({"job_id": job.id, "state": "queued", "enqueued_at": now} for job in jobs))
    return jobs


def cancel_some(tx: Tx, batch_id: str) -> int:
    """Held runs go first, so that none is released in place of a cancelled one."""
    sql = "SELECT run_id FROM markers WHERE batch_id = :id AND state {} 'held' LIMIT 1000"
    ids = tx.text_column(sql.format("="), id=batch_id) or tx.text_column(sql.format("<>"), id=batch_id)
    runs.cancel(tx, ids)
    return len(ids)


def take_over(tx: Tx, batch_id: str, job_ids: list[str]) -> None:
    """Cancel the runs that other batches still hold under these job ids. None of them has cost anything."""
    sql = "SELECT run_id FROM markers WHERE job_id = ANY(:jobs) AND state = 'held' AND batch_id <> :id FOR UPDATE"
    runs.cancel(tx, tx.text_column(sql, jobs=job_ids, id=batch_id))


def move_held(tx: Tx, batch_id: str, plan: Plan, after: str) -> str | None:
    """Put some held runs on the rule as it is now. Gives the place to go on from."""
    sql = "SELECT run_id FROM markers WHERE batch_id = :id AND state = 'held' AND run_id > :after"
    ids = tx.text_column(f"{sql} ORDER BY run_id LIMIT 1000", id=batch_id, after=after)
    tx.text_run(
        "UPDATE runs SET version = :version, webhook = :webhook"
        " WHERE id = ANY(:ids) AND status = 'queued' AND version <> :version AND resumed_from IS NULL",
        version=plan.version,
        webhook=plan.webhook,
        ids=ids,
    )
    return ids[-1] if ids else None


def release_brake(tx: Tx, batch_id: str, plan: Plan) -> None:
    tx.text_update("batches", [{"id": batch_id, "provider": plan.arms[0].provider.name} | brake.RELEASED])
