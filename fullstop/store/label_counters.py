"""The counters of budgets by label: which of them a call counts on, and what they are named."""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import orjson
from sqlalchemy import select

from fullstop.common import clock
from fullstop.store.rows import columns_of
from fullstop.store.sql import among
from fullstop.store.tables.customers import LabelBudget, LabelBudgets, Period
from fullstop.store.tx import Tx

NO_LABELS = "{}"
EVERY_VALUE = "*"
# A commit that counts labelled calls shares this lock, and one that sets a budget holds it alone. So each change
# to a call is either in the ledger before the budget exists, or lands on the budget's counter.
BUDGETS_LOCK = "label_budgets"
# These counters' ids sort after the daily ones, and among themselves by the end of their period.
FIRST_ID = "~"
_OF_SCOPES = select(*columns_of(LabelBudget)).where(among(LabelBudgets.scope, "scopes"))


class Span(NamedTuple):
    start: int
    end: int


def scope_of(label: str, value: str) -> str:
    return f"{label}={value}"


def parse(scope: str) -> tuple[str, str]:
    """Its label and value. No label's name, and no rule's id, has an equals sign."""
    label, _, value = scope.partition("=")
    return label, value


def of_scopes(tx: Tx, scopes: Iterable[str]) -> list[LabelBudget]:
    return tx.load(LabelBudget, _OF_SCOPES, scopes=list(scopes))


def span_of(budget: LabelBudget, moment: int) -> Span:
    """The budget's local day or month that holds `moment`."""
    return _span(budget.period, budget.timezone, moment // clock.MINUTE)


@lru_cache(maxsize=1024)
def _span(period: Period, timezone: str, minute: int) -> Span:
    return Span(*clock.span_around(minute * clock.MINUTE, period, timezone))


def counter_id(budget: LabelBudget, value: str, moment: int) -> str:
    return f"{FIRST_ID}{span_of(budget, moment).end} {budget.id} {value}"


class Match(NamedTuple):
    label: str
    value: str
    # Its own first. The `*` budget counts a value that has its own too, so it is right if that one is deleted.
    budgets: list[LabelBudget]

    def in_force(self) -> LabelBudget | None:
        return next((budget for budget in self.budgets if budget.in_force), None)


def match(tx: Tx, scopes: Iterable[str]) -> dict[str, Match]:
    """Those of the scopes that have a budget."""
    asked = {scope: parse(scope) for scope in scopes}
    if not asked:
        return {}
    defaults = {label: scope_of(label, EVERY_VALUE) for label, _ in asked.values()}
    stored = defaultdict(list)
    for budget in of_scopes(tx, {*asked, *defaults.values()}):
        stored[budget.scope].append(budget)
    found = {}
    for scope, (label, value) in asked.items():
        if budgets := stored[scope] + (stored[defaults[label]] if value != EVERY_VALUE else []):
            found[scope] = Match(label, value, budgets)
    return found


class LabelMatches:
    """The budgets of runs' labels, as one transaction sees them. Labels are given as the JSON that rows hold."""

    def __init__(self, tx: Tx) -> None:
        self._tx = tx
        self._found: dict[str, list[Match]] = {NO_LABELS: []}

    def load(self, labels: Iterable[str], lock: bool) -> None:
        """With `lock`, no budget is set until the transaction ends. Take it before any counter's."""
        new = {
            text: [scope_of(*pair) for pair in orjson.loads(text).items()]
            for text in set(labels) - self._found.keys()
        }
        if new and lock:
            self._tx.share(BUDGETS_LOCK)
        matches = match(self._tx, {scope for scopes in new.values() for scope in scopes})
        for text, scopes in new.items():
            self._found[text] = [matches[scope] for scope in scopes if scope in matches]

    def __getitem__(self, labels: str) -> list[Match]:
        return self._found[labels]

    def counter_ids(self, labels: str, moment: int) -> list[str]:
        """Of the counters that a call with these labels counts on."""
        return [counter_id(budget, found.value, moment) for found in self[labels] for budget in found.budgets]
