"""Workers' leases, by the database's clock, and the runs of workers that lost theirs."""

from collections.abc import Callable

from sqlalchemy import bindparam
from sqlmodel import col, select

from fullstop.common import clock
from fullstop.queues import Job
from fullstop.runs import abandon
from fullstop.store.sql import DATABASE_NOW, among
from fullstop.store.tables.operations import Worker, Workers
from fullstop.store.tables.runs import Markers, MarkerState
from fullstop.store.tx import Tx
from fullstop.store.unit_of_work import UnitOfWork

_IS_LEASED = col(Workers.lease_until) > DATABASE_NOW
_IS_RUNNING = col(Markers.state) == MarkerState.RUNNING
_ORPHANS = select(Markers.run_id).where(
    _IS_RUNNING, col(Markers.worker_id).not_in(select(Workers.id).where(_IS_LEASED))
)
ANY_ORPHANS = _ORPHANS.exists()
_NOW = select(DATABASE_NOW)
_CONCURRENCIES = select(Workers.concurrency).where(_IS_LEASED)
_TROUBLES = select(Workers.trouble).where(_IS_LEASED, col(Workers.trouble) != "")
_HELD_BY = select(Markers.job_id, Markers.run_id).where(
    _IS_RUNNING, col(Markers.worker_id) == bindparam("worker")
)


def renew(tx: Tx, worker_id: str, concurrency: int, seconds: float, trouble: str = "") -> None:
    until = tx.value(_NOW) + int(seconds * clock.SECOND)
    tx.put([Worker(id=worker_id, concurrency=concurrency, lease_until=until, trouble=trouble)])


def release(tx: Tx, worker_id: str) -> None:
    tx.delete(Worker, [worker_id])


def concurrencies(tx: Tx) -> list[int]:
    """One number per live worker."""
    return tx.column(_CONCURRENCIES)


def troubles(tx: Tx) -> list[str]:
    """One sentence per live worker that cannot store."""
    return tx.column(_TROUBLES)


def expire(tx: Tx) -> tuple[list[Job], list[str]]:
    """Take back some of the runs whose worker's lease ran out. Gives what `abandon.take_back` does."""
    work = UnitOfWork(tx)
    runs = work.lock_runs(tx.column(_ORPHANS.limit(1000)))
    # Asked again under the locks, since a run may have changed hands in between.
    lost = tx.column(_ORPHANS.where(among(Markers.run_id, list(runs))))
    taken_back = abandon.take_back(work, [runs[run_id] for run_id in lost])
    work.close()
    return taken_back


def held_by(tx: Tx, worker_id: str) -> list[tuple[str, str]]:
    """The job id and run id of each run that a worker has claimed."""
    return [(job_id, run_id) for job_id, run_id in tx.rows(_HELD_BY, worker=worker_id)]


def drop(
    tx: Tx, worker_id: str, run_ids: list[str], is_busy: Callable[[str], bool]
) -> tuple[list[Job], list[str]]:
    """Take back those of the runs that a live worker holds and has no job for. `is_busy` takes a job id."""
    work = UnitOfWork(tx)
    runs = work.lock_runs(run_ids)
    # While a run is locked no job can claim it, so a run with no job now is truly left alone.
    stray = [
        runs[run_id] for job_id, run_id in held_by(tx, worker_id) if run_id in runs and not is_busy(job_id)
    ]
    taken_back = abandon.take_back(work, stray)
    work.close()
    return taken_back
