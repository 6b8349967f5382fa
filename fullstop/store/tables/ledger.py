"""The ledger: one row per request to a provider. `sums.py` has most of what is kept about those rows."""

from enum import StrEnum
from typing import Annotated

from sqlalchemy import Index

from fullstop.store.tables.base import (
    AS_TEXT,
    Number,
    NumberKey,
    OptionalNumber,
    OptionalString,
    Row,
    String,
    StringKey,
    one_of,
    where,
)


class Outcome(StrEnum):
    PENDING = "pending"
    UNKNOWN = "unknown"
    TIMEOUT = "timeout"
    RATE_LIMITED = "rate_limited"
    ERROR = "error"
    REFUSED = "refused"
    TRUNCATED = "truncated"
    EMPTY = "empty"
    INVALID = "invalid"
    OK = "ok"


class Call(Row):
    id: StringKey
    run_id: String
    rule_id: String
    key: String
    labels: String
    step: String
    outcome: Annotated[Outcome, AS_TEXT]
    provider: String
    model: String
    finish_reason: OptionalString = None
    max_tokens: OptionalNumber = None
    items: OptionalNumber = None
    input_tokens: OptionalNumber = None
    cached_tokens: OptionalNumber = None
    output_tokens: OptionalNumber = None
    reasoning_tokens: OptionalNumber = None
    cost: OptionalNumber = None
    reserved: Number = 0  # The worst case, which budgets count until the cost is known.
    economy: bool = False  # True for a line of a provider's batch.
    # With the cost, these add up to list price. A call that wrote to the cache saved less than nothing.
    cache_saving: Number = 0
    economy_saving: Number = 0
    latency_ms: OptionalNumber = None
    request_id: OptionalString = None
    day: String  # The id of the rule's counter for the day of the call.
    gated: bool = False  # True if it counts against its provider's `max_concurrency` while pending.
    settled: bool = False  # True once the worker has recorded the outcome. The sweep's `unknown` is not that.
    failed_fast: bool = False  # True for a quick 5xx with no sign of work. It holds no budget or daily cap.
    created_at: Number
    blocks: OptionalString = None
    message: OptionalString = None
    rejected_text: OptionalString = None


class Calls(Call, table=True):
    # No index names a column that an `ok` call updates, so PostgreSQL updates such rows in place.
    __table_args__ = (
        Index("calls_of_run", "run_id"),
        Index("calls_of_rule", "rule_id", "id"),
        Index("calls_failed", "id", **where("message IS NOT NULL")),
        one_of("calls", "outcome", Outcome),
    )


class Delta(Row):
    """One commit's changes to the rollups. Appending them keeps jobs from waiting on the rollups' rows."""

    id: StringKey
    entries: String


class Deltas(Delta, table=True):
    pass


class Peak(Row):
    """The longest answer per day, arm and cap. Headroom is judged from these."""

    day: NumberKey
    rule_id: StringKey
    step: StringKey
    provider: StringKey
    model: StringKey
    outcome: StringKey
    max_tokens: NumberKey
    items: NumberKey
    calls: Number
    output_tokens: Number
    reasoning_tokens: Number
    peak: Number
    last_at: Number


class Peaks(Peak, table=True):
    pass
