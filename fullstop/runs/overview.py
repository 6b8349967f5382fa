"""The state of the service at a glance, for metrics, the dashboard and `fullstop doctor`."""

from dataclasses import dataclass
from typing import Literal

from sqlalchemy import func, or_
from sqlalchemy import select as select_columns
from sqlmodel import col, select

from fullstop.common import clock
from fullstop.rules.stored import IS_LIVE
from fullstop.runs import feed, leases
from fullstop.store import counters
from fullstop.store.rows import columns_of
from fullstop.store.tables.limits import Counter
from fullstop.store.tables.rules import RuleLimits, Rules
from fullstop.store.tables.runs import Batch, Deliveries, Markers, MarkerState, WaitReason, Waits
from fullstop.store.tx import Tx

_COUNTS = {state: select(func.count()).where(col(Markers.state) == state) for state in MarkerState}
_OLDEST_QUEUED = select(func.min(col(Markers.enqueued_at))).where(col(Markers.state) == MarkerState.QUEUED)
_WAITING = select(Waits.reason, func.count()).where(~col(Waits.released)).group_by(col(Waits.reason))
_DELIVERIES = select(func.count()).select_from(Deliveries)
_LIMITED_RULES = select_columns(*columns_of(RuleLimits)).where(
    IS_LIVE, or_(col(Rules.daily_cap).is_not(None), col(Rules.daily_budget).is_not(None))
)


@dataclass
class Activity:
    running: int
    queued: int
    held: int
    waiting: dict[WaitReason, int]
    queue_age_seconds: float
    workers: int
    concurrency: int
    paused_batches: list[Batch]
    webhooks_waiting: int


def activity(tx: Tx) -> Activity:
    oldest, workers = tx.value(_OLDEST_QUEUED), leases.concurrencies(tx)
    return Activity(
        running=tx.value(_COUNTS[MarkerState.RUNNING]),
        queued=tx.value(_COUNTS[MarkerState.QUEUED]),
        held=tx.value(_COUNTS[MarkerState.HELD]),
        waiting={WaitReason(reason): count for reason, count in tx.rows(_WAITING)},
        queue_age_seconds=(clock.now() - oldest) / clock.SECOND if oldest else 0,
        workers=len(workers),
        concurrency=sum(workers),
        paused_batches=[batch for batch in tx.load(Batch, feed.ACTIVE) if batch.paused and batch.queued],
        webhooks_waiting=tx.value(_DELIVERIES),
    )


@dataclass
class Allowance:
    """Today's use of a daily cap or budget."""

    rule: str | None  # None for all rules.
    kind: Literal["daily_cap", "daily_budget"]
    timezone: str
    limit: int
    used: int  # Runs, or known costs.
    held: int = 0  # The worst cases of calls in flight and of calls whose cost is not known.
    in_flight: int = 0  # The part of that which is freed as those calls end.

    @property
    def share(self) -> float:
        return min((self.used + self.held) / self.limit, 1) if self.limit else 1


def allowances(tx: Tx, global_budget: int | None, only_rule: str | None = None) -> list[Allowance]:
    """Fullest first."""
    now = clock.now()
    limited = _LIMITED_RULES if only_rule is None else _LIMITED_RULES.where(col(Rules.id) == only_rule)
    rules = {counters.rule_day(rule.id, rule.timezone, now): rule for rule in tx.load(RuleLimits, limited)}
    today = counters.CounterChanges(tx)
    today.read([*rules, counters.global_day(now)])

    def of_budget(rule_id: str | None, timezone: str, amount: int, used: Counter) -> Allowance:
        return Allowance(
            rule_id, "daily_budget", timezone, amount, used.spent, used.reserved + used.unknown, used.reserved
        )

    found = []
    for day, rule in rules.items():
        if rule.daily_budget is not None:
            found.append(of_budget(rule.id, rule.timezone, rule.daily_budget, today[day]))
        if rule.daily_cap is not None:
            found.append(Allowance(rule.id, "daily_cap", rule.timezone, rule.daily_cap, today[day].runs))
    if global_budget is not None:
        found.append(of_budget(None, "UTC", global_budget, today[counters.global_day(now)]))
    return sorted(found, key=lambda allowance: -allowance.share)
