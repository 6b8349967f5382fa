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


class Rules(SQLModel, table=True):
    """A rule as it is now. A deleted rule keeps its row, so that its last runs keep their limits."""

    __table_args__ = (
        Index("rules_listed", "position"),
        _partial("rules_due", "next_run_at", where="next_run_at IS NOT NULL"),
    )

    id: str = _text(primary_key=True)
    position: str = _text()
    spec: str = _text()
    version: str = _text()
    daily_cap: int | None = _number()
    daily_budget: int | None = _number()
    timezone: str = _text()
    reuse_seconds: int = _number()
    schedule: str | None = _text()
    next_run_at: int | None = _number()
    last_tick: str | None = _text()
    skipped_ticks: int = _number()
    deleted: bool
    updated_at: int = _number()


class Versions(SQLModel, table=True):
    """Never changed, so a run ends on the version it began with."""

    id: str = _text(primary_key=True)
    rule_id: str = _text()
    source: str = _text()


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


class Calls(SQLModel, table=True):
    """The ledger: one usage row per request to a provider."""

    __table_args__ = (
        Index("calls_of_run", "run_id"),
        Index("calls_of_rule", "rule_id", "id"),
        _partial("calls_failed", "id", where="message IS NOT NULL"),
    )

    id: str = _text(primary_key=True)
    run_id: str = _text()
    rule_id: str = _text()
    key: str = _text()
    labels: str = _text()
    step: str = _text()
    outcome: str = _text()
    provider: str = _text()
    model: str = _text()
    finish_reason: str | None = _text()
    max_tokens: int | None = _number()
    items: int | None = _number()
    input_tokens: int | None = _number()
    cached_tokens: int | None = _number()
    output_tokens: int | None = _number()
    reasoning_tokens: int | None = _number()
    cost: int | None = _number()
    reserved: int = _number()  # The worst case, which budgets count until the cost is known.
    latency_ms: int | None = _number()
    request_id: str | None = _text()
    day: str = _text()
    gated: bool  # It holds one of its provider's `max_concurrency` turns while pending.
    settled: bool  # Its worker has had its say. A row that the sweep made `unknown` has not.
    created_at: int = _number()
    blocks: str | None = _text()
    message: str | None = _text()
    rejected_text: str | None = _text()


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


class Workers(SQLModel, table=True):
    """One lease covers all of a worker's runs, so renewing it waits on no row that a job writes."""

    id: str = _text(primary_key=True)
    concurrency: int = _number()
    lease_until: int = _number()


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


class Deltas(SQLModel, table=True):
    """One commit's changes to the rollups. Appending them keeps jobs off the rollups' hot rows."""

    id: str = _text(primary_key=True)
    entries: str = _text()


class Rollups(SQLModel, table=True):
    """Sums of calls per period. A cube keeps some of the dimensions and leaves the others empty."""

    __table_args__ = ({"sqlite_with_rowid": False},)

    cube: str = _text(primary_key=True)
    period: int = _number(primary_key=True)
    rule_id: str = _text(primary_key=True)
    step: str = _text(primary_key=True)
    provider: str = _text(primary_key=True)
    model: str = _text(primary_key=True)
    outcome: str = _text(primary_key=True)
    label: str = _text(primary_key=True)
    calls: int = _number()
    input_tokens: int = _number()
    output_tokens: int = _number()
    reasoning_tokens: int = _number()
    cost: int = _number()
    wasted_cost: int = _number()
    unpriced_calls: int = _number()
    latency_ms: int = _number()


class Peaks(SQLModel, table=True):
    """Per day, arm and cap, the longest answer: what headroom is judged from."""

    day: int = _number(primary_key=True)
    rule_id: str = _text(primary_key=True)
    step: str = _text(primary_key=True)
    provider: str = _text(primary_key=True)
    model: str = _text(primary_key=True)
    outcome: str = _text(primary_key=True)
    max_tokens: int = _number(primary_key=True)
    items: int = _number(primary_key=True)
    calls: int = _number()
    output_tokens: int = _number()
    reasoning_tokens: int = _number()
    peak: int = _number()
    last_at: int = _number()


class Reasoners(SQLModel, table=True):
    """The models that have reported reasoning tokens."""

    model: str = _text(primary_key=True)


class Secrets(SQLModel, table=True):
    """Signing secrets that every process must share."""

    id: str = _text(primary_key=True)
    value: str = _text()
