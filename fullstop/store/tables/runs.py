"""The tables. Times are microseconds since 1970, money is ticks, and JSON is text."""

from typing import Any

from sqlalchemy import BigInteger, Index, Text, text
from sqlmodel import Field, SQLModel

# Byte order makes ids sort by time under any locale, and compares fastest.
_NAME = Text().with_variant(Text(collation="C"), "postgresql")


def _text(primary_key: bool = False) -> Any:
    return Field(sa_type=_NAME, primary_key=primary_key)


def _number(primary_key: bool = False) -> Any:
    return Field(sa_type=BigInteger, primary_key=primary_key)


def _partial(name: str, *columns: str, where: str) -> Index:
    return Index(name, *columns, postgresql_where=text(where), sqlite_where=text(where))


class Runs(SQLModel, table=True):
    # No index names a column that a successful run updates, so PostgreSQL updates such rows in place.
    __table_args__ = (
        Index("runs_of_job", "job_id", "id"),
        Index("runs_of_inputs", "digest", "id"),
        Index("runs_of_rule", "rule_id", "id"),
        _partial("runs_of_key", "key", "id", where="key <> ''"),
        _partial("runs_of_batch", "batch_id", "id", where="batch_id IS NOT NULL"),
        _partial("runs_failed", "id", where="error IS NOT NULL"),
    )

    id: str = _text(primary_key=True)
    rule_id: str = _text()
    key: str = _text()  # Empty for no key.
    job_id: str = _text()
    version: str = _text()
    probe: str | None = _text()
    status: str = _text()
    digest: str | None = _text()  # Of the job id and the inputs. NULL once pruned.
    labels: str = _text()
    batch_id: str | None = _text()
    resumed_from: str | None = _text()
    resumed_as: str | None = _text()
    webhook: str | None = _text()
    day: str = _text()  # The row in `days` that counts this run.
    claim: str | None = _text()
    cost: int = _number()
    unpriced_calls: int = _number()
    billed_calls: int = _number()
    size: int = _number()  # Of inputs and outputs, so that a page can be cut before they are read.
    created_at: int = _number()
    started_at: int | None = _number()
    finished_at: int | None = _number()
    error: str | None = _text()
    images: str = _text()
    outputs: str = _text()
    inputs: str = _text()


class Markers(SQLModel, table=True):
    """One row per live run. The job id stands for rule and key, so the primary key allows only one."""

    __table_args__ = (
        _partial("markers_queued", "enqueued_at", where="state = 'queued'"),
        _partial("markers_running", "worker_id", where="state = 'running'"),
        _partial("markers_held", "batch_id", "run_id", where="state = 'held'"),
        _partial("markers_released", "batch_id", where="batch_id IS NOT NULL AND state <> 'held'"),
    )

    job_id: str = _text(primary_key=True)
    run_id: str = _text()
    rule_id: str = _text()
    key: str = _text()
    state: str = _text()  # held (in SQL, for its batch's window), queued (handed to the queue) or running
    batch_id: str | None = _text()
    worker_id: str | None = _text()
    enqueued_at: int = _number()


class Days(SQLModel, table=True):
    """A rule's counters for one day, or all rules'. Locking these rows makes caps and budgets exact."""

    id: str = _text(primary_key=True)
    runs: int = _number()
    started: int = _number()
    spent: int = _number()
    reserved: int = _number()


class Gates(SQLModel, table=True):
    """Whose turn it is at a provider, or at a model that answered 429, across all workers."""

    id: str = _text(primary_key=True)
    in_flight: int = _number()
    next_at: int = _number()
    spacing: int = _number()
    slowed_at: int = _number()


class Batches(SQLModel, table=True):
    __table_args__ = (_partial("batches_active", "id", where="queued + running > 0"),)

    id: str = _text(primary_key=True)
    rule_id: str = _text()
    provider: str = _text()
    queued: int = _number()
    running: int = _number()
    succeeded: int = _number()
    failed: int = _number()
    cancelled: int = _number()
    cost: int = _number()
    unpriced_calls: int = _number()
    width: int = _number()
    recent: str = _text()  # How its last runs ended: + or -.
    paused: str | None = _text()


class Requests(SQLModel, table=True):
    """Idempotency keys, hashed together with rule and key."""

    __table_args__ = (Index("requests_by_age", "created_at"),)

    id: str = _text(primary_key=True)
    digest: str = _text()
    run_id: str = _text()
    created_at: int = _number()


class Images(SQLModel, table=True):
    __table_args__ = (Index("images_of_run", "run_id"),)

    id: str = _text(primary_key=True)
    run_id: str = _text()
    media_type: str = _text()
    data: bytes


class Deliveries(SQLModel, table=True):
    """Webhooks not yet accepted, written in the commit that ends their run."""

    __table_args__ = (Index("deliveries_due", "due_at"),)

    run_id: str = _text(primary_key=True)
    attempts: int = _number()
    due_at: int = _number()
