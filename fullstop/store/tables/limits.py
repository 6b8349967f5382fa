"""The counts that caps, budgets, rate limits and outages are judged by. All workers share them."""

from fullstop.store.tables.base import Number, Row, String, StringKey


class Counter(Row):
    """One rule's day, or all rules'. Locking these rows makes caps and budgets exact."""

    id: StringKey
    runs: Number = 0  # With a place under the daily cap.
    started: Number = 0  # Those of them that have opened a call.
    spent: Number = 0  # Known costs.
    reserved: Number = 0  # The worst cases of calls in flight.
    unknown: Number = 0  # The worst cases of calls that ended with no known cost.


class Counters(Counter, table=True):
    pass


class RateLimit(Row):
    """The use of a provider that has `max_concurrency` or `requests_per_minute`."""

    id: StringKey
    in_flight: Number = 0
    next_at: Number = 0  # The earliest start of its next call.


class RateLimits(RateLimit, table=True):
    __tablename__ = "rate_limits"


class ArmState(Row):
    """What the workers have learned of one model at one address."""

    id: StringKey
    model: String  # As provider/name.
    answered_at: Number = 0  # Of its latest answer. It is kept up only while the arm is in trouble.
    # At a rate limit.
    paused_until: Number = 0
    next_at: Number = 0
    spacing: Number = 0
    slowed_at: Number = 0
    fade: Number = 0  # The time in which the spacing halves.
    throttled_at: Number = 0  # Of the latest 429.
    throttled_since: Number = 0  # Of the first 429 after the latest answer.
    measured_since: Number = 0
    accepted: Number = 0  # The calls since then that got no 429.
    # In an outage.
    failures: Number = 0  # In a row.
    last_failure: String = ""
    down: bool = False
    down_since: Number = 0
    trials: Number = 0
    next_trial_at: Number = 0


class ArmStates(ArmState, table=True):
    __tablename__ = "arm_states"
