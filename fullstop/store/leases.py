"""Workers' leases, by the database's clock, and the runs of workers that lost theirs."""

from fullstop.common import clock
from fullstop.errors import RunInterruptedError
from fullstop.store.tx import Tx
from fullstop.store.unit_of_work import UnitOfWork

ORPHANS = (
    "SELECT run_id, worker_id FROM markers WHERE state = 'running'"
    " AND worker_id NOT IN (SELECT id FROM workers WHERE lease_until > DATABASE_NOW)"
)
LOST_WORKER = (
    "The worker stopped while this run was live. Nothing was sent again. A call in flight may have been"
    " billed; resume the run to go on from its last finished step."
)


def renew(tx: Tx, worker_id: str, concurrency: int, seconds: float) -> None:
    tx.text_run(
        "INSERT INTO workers (id, concurrency, lease_until) VALUES (:id, :concurrency, DATABASE_NOW + :lease)"
        " ON CONFLICT (id) DO UPDATE SET lease_until = excluded.lease_until, concurrency = excluded.concurrency",
        id=worker_id,
        concurrency=concurrency,
        lease=int(seconds * clock.SECOND),
    )


def release(tx: Tx, worker_id: str) -> None:
    tx.text_delete("workers", [{"id": worker_id}])


def concurrencies(tx: Tx) -> list[int]:
    """One number per live worker."""
    return tx.text_column("SELECT concurrency FROM workers WHERE lease_until > DATABASE_NOW")


def expire(tx: Tx) -> list[str]:
    """Fail the runs whose worker's lease ran out, and give their ids."""
    work = UnitOfWork(tx)
    runs = work.lock_runs(tx.text_column(f"{ORPHANS} LIMIT 1000"))
    # Asked again under the locks, since a run may have changed hands in between.
    lost = [runs[run_id] for run_id in tx.text_column(f"{ORPHANS} AND run_id = ANY(:ids)", ids=list(runs))]
    work.abandon(lost, "failed", RunInterruptedError(LOST_WORKER).error)
    work.close()
    return [run["id"] for run in lost]
