"""What is worked out from runs and calls, so that a question need not read them all."""

from sqlalchemy import Index

from fullstop.store.tables.base import (
    Number,
    NumberKey,
    OptionalNumber,
    OptionalString,
    Row,
    StringKey,
    where,
)


class Measures(Row):
    """The same fields as `ledger.sums.Sums`, in the same order."""

    calls: Number
    input_tokens: Number
    output_tokens: Number
    reasoning_tokens: Number
    cost: Number
    wasted_cost: Number
    unpriced_calls: Number
    latency_ms: Number
    cache_saving: Number
    economy_saving: Number


class CallSum(Measures):
    """Sums of calls per period. A cube keeps some of the dimensions and leaves the others empty."""

    cube: StringKey
    period: NumberKey
    rule_id: StringKey
    step: StringKey
    provider: StringKey
    model: StringKey
    outcome: StringKey


class CallSums(CallSum, table=True):
    __tablename__ = "call_sums"
    __table_args__ = ({"sqlite_with_rowid": False},)


class DroppedSum(Row):
    """In one UTC day, this cube has no sums for periods of one length. `period` is the first of them."""

    cube: StringKey
    period: NumberKey


class DroppedSums(DroppedSum, table=True):
    __tablename__ = "dropped_sums"


class LabelSum(Measures):
    """The same for each value of a label. Only those that their period lists in `kept` are up to date."""

    period: NumberKey
    name: StringKey
    cube: StringKey
    value: StringKey  # Empty for the calls without this label.
    rule_id: StringKey
    step: StringKey
    provider: StringKey
    model: StringKey
    outcome: StringKey


class LabelSums(LabelSum, table=True):
    __tablename__ = "label_sums"
    __table_args__ = ({"sqlite_with_rowid": False},)


class LabelPeriod(Row):
    """A period whose labels are summed, or will be. Any change to its calls resets the row."""

    period: NumberKey
    due_at: OptionalNumber
    claim: OptionalString = None
    kept: OptionalString = None  # Every label name in the period, each with the cubes kept for it.


class LabelPeriods(LabelPeriod, table=True):
    __tablename__ = "label_periods"
    __table_args__ = (Index("label_periods_due", "due_at", **where("due_at IS NOT NULL")),)


class RunCount(Row):
    """All runs that have ended."""

    rule_id: StringKey
    status: StringKey
    error: StringKey  # Its code. Empty for none.
    runs: Number


class RunCounts(RunCount, table=True):
    __tablename__ = "run_counts"


class Latency(Row):
    """All timed calls that took up to `bound_ms`, and longer than the bound before it."""

    provider: StringKey
    model: StringKey
    outcome: StringKey
    bound_ms: NumberKey
    calls: Number
    latency_ms: Number


class Latencies(Latency, table=True):
    pass


class SearchEntry(Row):
    """A run or call whose id has this time had this term. Two numbers keep the index smaller than the rows."""

    term: NumberKey
    at: NumberKey


class SearchEntries(SearchEntry, table=True):
    __tablename__ = "search_entries"
    __table_args__ = ({"sqlite_with_rowid": False},)
