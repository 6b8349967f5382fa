"""Runs, their steps, and what says where a live run is."""

from enum import StrEnum
from typing import Annotated

from sqlalchemy import Index

from fullstop.store.tables.base import (
    AS_TEXT,
    Number,
    OptionalNumber,
    OptionalString,
    Row,
    String,
    StringKey,
    one_of,
    where,
)


class RunStatus(StrEnum):
    QUEUED = "queued"  # No worker holds it: it is in the queue, waits in a line, or is held by its batch.
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


LIVE = (RunStatus.QUEUED, RunStatus.RUNNING)


class RunKind(StrEnum):
    GENERATE = "generate"
    PROBE = "probe"
    HARD_PROBE = "hard_probe"


class CapPlace(StrEnum):
    """A run's place under its rule's daily cap."""

    NONE = "none"  # It needs none: a probe, or a run whose resume took its place.
    WANTED = "wanted"  # It must find one before its first call.
    RESERVED = "reserved"  # It got one when it was admitted.
    TAKEN = "taken"  # It has opened a call.


class Run(Row):
    id: StringKey
    rule_id: String
    key: String  # Empty for no key.
    job_id: String
    version: String
    kind: Annotated[RunKind, AS_TEXT]
    status: Annotated[RunStatus, AS_TEXT]
    in_line: bool = False  # True while it has a row in `waits`.
    pruned: bool = False
    economy: bool = False
    labels: String
    batch_id: OptionalString = None
    resumed_from: OptionalString = None
    resumed_as: OptionalString = None
    webhook: OptionalString = None
    day: String  # The id of the counter that counts this run.
    cap_place: Annotated[CapPlace, AS_TEXT]
    claim: OptionalString = None  # The token that its worker, or a submission's, shows with every write.
    cost: Number = 0
    unpriced_calls: Number = 0
    billed_calls: Number = 0
    size: Number  # Of the inputs and outputs that are shown, so that a page can be cut before they are read.
    input_size: Number  # Of all its inputs, so that a worker can make room before it loads them.
    reuse_since: Number  # It may keep answers given since then. Without reuse, this is when it was created.
    created_at: Number
    started_at: OptionalNumber = None
    finished_at: OptionalNumber = None
    error: OptionalString = None
    context: String = "{}"  # Its `today` and the ids of its `history`, where its templates read them.
    input_blobs: String = "[]"  # The blobs that hold its large inputs, each a JSON object.
    inputs: String  # Its small inputs.


class Runs(Run, table=True):
    # No index names a column that a successful run updates, so PostgreSQL updates such rows in place.
    __table_args__ = (
        Index("runs_of_job", "job_id", "id"),
        Index("runs_of_rule", "rule_id", "id"),
        Index("runs_of_key", "key", "id", **where("key <> ''")),
        Index("runs_of_batch", "batch_id", "id", **where("batch_id IS NOT NULL")),
        Index("runs_failed", "id", **where("error IS NOT NULL")),
        one_of("runs", "kind", RunKind),
        one_of("runs", "status", RunStatus),
        one_of("runs", "cap_place", CapPlace),
    )


class StepState(StrEnum):
    PENDING = "pending"
    SUCCEEDED = "succeeded"
    FAILED = "failed"


class OutputForm(StrEnum):
    """What a step's `output` column holds."""

    JSON = "json"  # The output itself.
    BLOB = "blob"  # The id of the blob that holds that JSON.
    IMAGES = "images"  # A list of blob ids with their media types.


class StepOutput(Row):
    """The columns of a step that showing its run needs."""

    run_id: StringKey
    name: StringKey
    position: Number
    form: Annotated[OutputForm, AS_TEXT] = OutputForm.JSON
    output: OptionalString = None


class Step(StepOutput):
    """One step of one run. It is first written with the outcome of its first call, or with a kept answer."""

    state: Annotated[StepState, AS_TEXT] = StepState.PENDING
    size: Number = 0  # Of the output, wherever it is stored.
    fingerprint: OptionalString = None  # Of the request that the output answers.
    answered_at: OptionalNumber = None  # A kept answer has the time of the call that gave it.
    arm: Number = 0  # Its place in the chain.
    tries: Number = 0  # How often that arm has turned the request away unbilled.
    tried_at: Number = 0  # When it last did.
    used_ms: Number = 0  # Of that arm's `timeout_seconds`.
    failures: String = "[]"  # The errors of the arms that it has passed.


class Steps(Step, table=True):
    __table_args__ = (
        Index("steps_answers", "fingerprint", "answered_at", "run_id", **where("state = 'succeeded'")),
        one_of("steps", "state", StepState),
        one_of("steps", "form", OutputForm),
    )


class MarkerState(StrEnum):
    HELD = "held"  # Until its batch has room.
    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"  # Until its line lets it go, or its call is collected.


class MarkerPlace(Row):
    """The columns of a marker that change."""

    job_id: StringKey
    state: Annotated[MarkerState, AS_TEXT]
    worker_id: OptionalString = None
    enqueued_at: Number = 0
    in_economy: bool = False  # True while it waits for a submission, which takes none of its batch's window.


class Marker(MarkerPlace):
    """One row per live run. The job id stands for rule and key, so the primary key allows only one."""

    run_id: String
    rule_id: String
    key: String
    batch_id: OptionalString
    provider: String  # Of the rule's first arm.


class Markers(Marker, table=True):
    __table_args__ = (
        Index("markers_queued", "enqueued_at", **where("state = 'queued'")),
        Index("markers_queued_by_rule", "rule_id", "run_id", **where("state = 'queued'")),
        Index("markers_running", "worker_id", **where("state = 'running'")),
        Index("markers_held", "batch_id", "run_id", **where("state = 'held'")),
        Index("markers_released", "batch_id", **where("batch_id IS NOT NULL AND state <> 'held'")),
        Index(
            "markers_in_window",
            "in_economy",
            "batch_id",
            "state",
            **where("batch_id IS NOT NULL AND state <> 'held'"),
        ),
        one_of("markers", "state", MarkerState),
    )


class WaitReason(StrEnum):
    RATE_LIMIT = "rate_limit"
    BUDGET = "budget"
    PROVIDER_DOWN = "provider_down"
    ECONOMY = "economy"
    EARLIER_RUN = "earlier_run"


class Wait(Row):
    """A run's place in a line. It stays until the run opens a call, so a line knows how many it has let go."""

    run_id: StringKey
    line: String
    reason: Annotated[WaitReason, AS_TEXT]
    message: String
    released: bool = False
    wake_at: Number = 0  # In the line of retries, the time of the retry.
    need: Number = 0  # In a budget's line, the call's worst case.


class Waits(Wait, table=True):
    __table_args__ = (
        Index("waits_in_order", "released", "line", "wake_at", "run_id"),
        one_of("waits", "reason", WaitReason),
    )


class Batch(Row):
    id: StringKey
    rule_id: String
    provider: String
    queued: Number = 0
    running: Number = 0
    succeeded: Number = 0
    failed: Number = 0
    cancelled: Number = 0
    cost: Number = 0
    unpriced_calls: Number = 0
    width: Number  # How many of its runs may be out at once.
    recent: String = ""  # How its last runs ended: + or -.
    proof_runs: Number = 0  # In economy, how many runs may go as usual to prove the rule.
    proof: String = ""  # How those ended: + or -.
    paused: bool = False
    pause_reason: String = ""


class Batches(Batch, table=True):
    __table_args__ = (Index("batches_active", "id", **where("queued + running > 0")),)


class IdempotencyKey(Row):
    """Its id is hashed together with the rule and the run's key."""

    id: StringKey
    digest: String  # Of the inputs that it was first sent with.
    run_id: String  # Of the run or the batch that it got.
    created_at: Number


class IdempotencyKeys(IdempotencyKey, table=True):
    __tablename__ = "idempotency_keys"
    __table_args__ = (Index("idempotency_keys_by_age", "created_at"),)


class Delivery(Row):
    """A webhook not yet accepted. It is written in the commit that ends its run."""

    run_id: StringKey
    receiver: String = ""  # A hash of its address.
    attempts: Number = 0
    due_at: Number


class Deliveries(Delivery, table=True):
    __table_args__ = (Index("deliveries_due", "due_at"),)
