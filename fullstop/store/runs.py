"""Reading runs, and ending them from outside their job."""

from dataclasses import dataclass, field

from fullstop.common import clock, sizes
from fullstop.errors import Problem, RunCancelledError
from fullstop.store import pages
from fullstop.store.rules import LIMITS
from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx
from fullstop.store.unit_of_work import LIVE, UnitOfWork


@dataclass
class RunFilter:
    rule: str | None = None
    status: str | None = None
    key: str | None = None
    batch: str | None = None
    since: int | None = None
    ids: list[str] | None = None
    labels: dict[str, str] = field(default_factory=dict)


def unknown_run(run_id: str) -> Problem:
    return Problem(404, "unknown_run", f"There is no run {run_id[:80]!r}.")


def by_ids(tx: Tx, ids: list[str]) -> list[Row | None]:
    found = tx.text_fetch("runs", set(ids))
    return [found.get(run_id) for run_id in ids]


def latest(tx: Tx, asked: list[tuple[str, str]]) -> list[tuple[bool, Row | None]]:
    """For each rule id and job id: whether the rule exists, and the live or latest run."""
    jobs = f"{tx.text_each('jobs')} AS job"
    found = tx.text_rows(
        f"SELECT runs.*, rules.deleted FROM {jobs} CROSS JOIN runs CROSS JOIN rules WHERE runs.id = coalesce("
        " (SELECT run_id FROM markers WHERE job_id = job.value),"
        " (SELECT id FROM runs WHERE job_id = job.value ORDER BY id DESC LIMIT 1)) AND rules.id = runs.rule_id",
        jobs=list({job_id for _, job_id in asked}),
    )
    runs = {run["job_id"]: run for run in found}
    rules = tx.text_fetch("rules", {rule_id for rule_id, job_id in asked if job_id not in runs}, LIMITS)
    rows = [(runs.get(job_id) or rules.get(rule_id), runs.get(job_id)) for rule_id, job_id in asked]
    return [(row is not None and not row["deleted"], run) for row, run in rows]


def with_status(tx: Tx, ids: list[str], statuses: list[str]) -> list[str]:
    return tx.text_column(
        "SELECT id FROM runs WHERE id = ANY(:ids) AND status = ANY(:of)", ids=ids, of=statuses
    )


def page(tx: Tx, wanted: RunFilter, limit: int, cursor: str | None) -> tuple[list[Row], str | None]:
    where = pages.Where().add("rule_id = ?", wanted.rule).add("batch_id = ?", wanted.batch)
    where.add("status = ?", wanted.status).add("key = ?", wanted.key).add("id = ANY(?)", wanted.ids)
    where.add("id >= ?", None if wanted.since is None else clock.first_id_at(wanted.since))
    for name, value in wanted.labels.items():
        where.label(tx, name, value)
    # The conditions below change no answer. They lead the planner to a small index.
    if wanted.key:
        where.add("key <> ''")
    if wanted.status in ("failed", "cancelled"):
        where.add("error IS NOT NULL")
    if wanted.status == "running":
        where.add("id IN (SELECT run_id FROM markers WHERE state = 'running')")
    if wanted.status == "queued" and live_count(tx, 5000) < 5000:
        where.add("id IN (SELECT run_id FROM markers)")
    listed, cursor = pages.page(tx, "runs", where, limit, cursor, "id, size")
    ids: list[str] = []
    room = sizes.PAGE_BYTES
    for run in listed:
        if room < 0:
            cursor = ids[-1]
            break
        ids.append(run["id"])
        room -= run["size"]
    return [run for run in by_ids(tx, ids) if run], cursor


def live_count(tx: Tx, at_most: int) -> int:
    return int(
        tx.text_value("SELECT count(*) FROM (SELECT 1 FROM markers LIMIT :most) AS live", most=at_most)
    )


def cancel(tx: Tx, ids: list[str]) -> None:
    """It needs no worker: the marker clears now, and a worker that holds the run drops its call."""
    work = UnitOfWork(tx)
    live = [run for run in work.lock_runs(ids).values() if run["status"] in LIVE]
    work.abandon(live, "cancelled", RunCancelledError("The run was cancelled.").error)
    work.close()
