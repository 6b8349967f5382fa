"""`on_conflict: queue_latest`: beside its live run, a rule and key may have one run that is next.

That run has no marker. However the live run ends, its marker goes, and the sweep then gives it to the next.
"""

from collections.abc import Collection, Iterable

from sqlalchemy import delete, exists
from sqlmodel import col, select

from fullstop.common import jsontext
from fullstop.errors import RunSupersededError
from fullstop.limits import lines
from fullstop.queues import Job
from fullstop.store.sql import among
from fullstop.store.tables.customers import NextRun, NextRuns
from fullstop.store.tables.rules import RuleLimits
from fullstop.store.tables.runs import Marker, Markers, MarkerState, Run, RunStatus, Wait, WaitReason
from fullstop.store.tx import Tx
from fullstop.store.unit_of_work import UnitOfWork

# How the stored error of a superseded run begins.
SUPERSEDED = jsontext.dumps({"code": RunSupersededError.code}).removesuffix("}")
_DUE = (
    select(NextRuns.rule_id, NextRuns.job_id)
    .where(~exists().where(col(Markers.job_id) == NextRuns.job_id))
    .limit(500)
)
_REMOVE = delete(NextRuns).where(among(NextRuns.job_id, "jobs"), among(NextRuns.run_id, "runs"))


def is_superseded(run: Run) -> bool:
    return run.error is not None and run.error.startswith(SUPERSEDED)


class NextRunChanges:
    """The next runs of some jobs, as a transaction that holds their rules' locks sees them.

    Such a transaction races only with a cancel, which the runs' own locks keep out.
    """

    def __init__(self, work: UnitOfWork, job_ids: Iterable[str], also_lock: Iterable[str] = ()) -> None:
        self._work = work
        stored = work.tx.fetch(NextRun, job_ids).values()
        self.locked = work.lock_runs([*also_lock, *(row.run_id for row in stored)])
        self.rows = {row.job_id: row for row in stored if self.locked[row.run_id].status is RunStatus.QUEUED}
        self._removed: set[str] = set()
        self._added: dict[str, Wait] = {}

    def run(self, job_id: str) -> Run | None:
        return self.locked[row.run_id] if (row := self.rows.get(job_id)) else None

    def add(self, run: Run, provider: str, earlier_run_id: str) -> Wait:
        run.in_line = True
        self._work.add_run(run, None)
        self.locked |= self._work.track([run])
        self.rows[run.job_id] = NextRun(
            job_id=run.job_id, run_id=run.id, rule_id=run.rule_id, batch_id=run.batch_id, provider=provider
        )
        message = f"Run {earlier_run_id} is generating with other inputs. This run starts when that one ends."
        wait = self._added[run.job_id] = Wait(
            run_id=run.id, line=lines.NEXT_RUNS, reason=WaitReason.EARLIER_RUN, message=message
        )
        return wait

    def supersede(self, run: Run, newest_run_id: str) -> None:
        message = f"A newer request replaced this one before it started. Run {newest_run_id} has its inputs."
        self._work.unmarked.add(run.id)
        error = RunSupersededError(message, superseded_by=newest_run_id)
        self._work.end_run(run, RunStatus.CANCELLED, error.error)
        self._remove(run.job_id)

    def promote(self, job_id: str) -> Marker:
        """A batch's run goes through its batch's window, like the rest."""
        row = self.rows[job_id]
        run = self.locked[row.run_id]
        self._work.leave_line(run)
        self._remove(job_id)
        return new_marker(run, row.provider, run.batch_id is not None, self._work.now)

    def _remove(self, job_id: str) -> None:
        del self.rows[job_id]
        self._added.pop(job_id, None)
        self._removed.add(job_id)

    def write(self) -> None:
        tx = self._work.tx
        tx.delete(NextRun, self._removed - self._added.keys())
        tx.put(self.rows[job_id] for job_id in self._added)
        tx.insert(self._added.values())


def new_marker(run: Run, provider: str, held: bool, now: int) -> Marker:
    return Marker(
        job_id=run.job_id,
        state=MarkerState.HELD if held else MarkerState.QUEUED,
        enqueued_at=now,
        run_id=run.id,
        rule_id=run.rule_id,
        key=run.key,
        batch_id=run.batch_id,
        provider=provider,
    )


def start_due(tx: Tx) -> list[Job]:
    """Give each free marker to the run that is next."""
    if not (due := tx.rows(_DUE)):
        return []
    tx.fetch(RuleLimits, {rule_id for rule_id, _ in due}, lock=True)
    work = UnitOfWork(tx)
    waiting = NextRunChanges(work, (job_id for _, job_id in due))
    # Asked again under the locks, since a request may have taken a marker in between.
    taken = tx.fetch(Marker, waiting.rows)
    markers = [waiting.promote(job_id) for job_id in list(waiting.rows) if job_id not in taken]
    tx.insert(markers)
    waiting.write()
    work.close()
    return [Job.of(marker, work.now) for marker in markers if marker.state is MarkerState.QUEUED]


def drop(work: UnitOfWork, runs: Collection[Run]) -> None:
    """For locked runs that are about to end. Those of them that were next must leave the marker alone."""
    if waiting := [run for run in runs if run.in_line and not run.started_at]:
        jobs, ids = [run.job_id for run in waiting], [run.id for run in waiting]
        removed = work.tx.execute(_REMOVE.returning(col(NextRuns.run_id)), jobs=jobs, runs=ids)
        work.unmarked.update(run_id for (run_id,) in removed)
