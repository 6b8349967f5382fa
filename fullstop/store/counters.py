"""The counters behind caps and budgets.

The daily ones are kept for every rule, so that a limit set at noon knows the morning. A label has counters only
while it has a budget.
"""

from collections.abc import Collection
from functools import lru_cache

from fullstop.common import clock
from fullstop.store.label_counters import NO_LABELS, LabelMatches
from fullstop.store.tables.ledger import Call, Outcome
from fullstop.store.tables.limits import Counter
from fullstop.store.tables.runs import LIVE, CapPlace, Run
from fullstop.store.tx import Tx

ALL_RULES = "*"


def rule_day(rule_id: str, timezone: str, moment: int) -> str:
    """The id of a rule's counter for the local day of `moment`."""
    return _day(rule_id, timezone, moment // clock.MINUTE)


def global_day(moment: int) -> str:
    return rule_day(ALL_RULES, "UTC", moment)


@lru_cache(maxsize=1024)
def _day(scope: str, timezone: str, minute: int) -> str:
    return f"{scope} {clock.day_of(minute * clock.MINUTE, timezone)}"


def holds_a_place(run: Run) -> bool:
    """True if it counts against the daily cap: it is live, or may have been billed."""
    placed = run.cap_place in (CapPlace.RESERVED, CapPlace.TAKEN)
    return placed and (run.status in LIVE or run.billed_calls > 0)


class CounterChanges:
    """The counters as one transaction sees them: what it has read, plus its own changes."""

    def __init__(self, tx: Tx) -> None:
        self._tx = tx
        self._stored: dict[str, Counter] = {}
        self._changes: dict[str, Counter] = {}
        self.labels = LabelMatches(tx)
        # Their budgets are looked up together, when a counter is next needed.
        self._labelled: list[tuple[Call, int]] = []

    def lock(self, ids: Collection[str]) -> None:
        """Name every counter that the transaction may touch, since locking some now and others later can deadlock."""
        self._tx.add(Counter(id=counter_id) for counter_id in ids)
        self._stored = self._tx.fetch(Counter, ids)

    def read(self, ids: Collection[str]) -> None:
        """Read without a lock, for an answer that need not be exact."""
        self._stored |= self._tx.fetch(Counter, set(ids) - self._stored.keys())

    def __getitem__(self, counter_id: str) -> Counter:
        self._count_labelled()
        total = self._change(counter_id).clone()
        if stored := self._stored.get(counter_id):
            total.runs += stored.runs
            total.started += stored.started
            total.spent += stored.spent
            total.reserved += stored.reserved
            total.unknown += stored.unknown
        return total

    def count_run(self, run: Run, sign: int) -> None:
        if holds_a_place(run):
            change = self._change(run.day)
            change.runs += sign
            if run.cap_place is CapPlace.TAKEN:
                change.started += sign

    def count_call(self, call: Call, sign: int) -> None:
        self._count_call(call, sign, (call.day, global_day(call.created_at)))
        if call.labels != NO_LABELS:
            self._labelled.append((call.clone(), sign))

    def _count_labelled(self) -> None:
        if self._labelled:
            self.labels.load((call.labels for call, _ in self._labelled), lock=True)
            for call, sign in self._labelled:
                self._count_call(call, sign, self.labels.counter_ids(call.labels, call.created_at))
            self._labelled = []

    def _count_call(self, call: Call, sign: int, counter_ids: Collection[str]) -> None:
        for counter_id in counter_ids:
            change = self._change(counter_id)
            if call.outcome is Outcome.PENDING:
                change.reserved += sign * call.reserved
            elif call.cost is not None:
                change.spent += sign * call.cost
            elif not call.failed_fast:
                change.unknown += sign * call.reserved

    def _change(self, counter_id: str) -> Counter:
        if (change := self._changes.get(counter_id)) is None:
            change = self._changes[counter_id] = Counter(id=counter_id)
        return change

    def write(self) -> None:
        self._count_labelled()
        self._tx.add(
            c for c in self._changes.values() if c.runs or c.started or c.spent or c.reserved or c.unknown
        )
