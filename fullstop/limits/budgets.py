"""Budgets: no call starts unless its worst case fits."""

from collections.abc import Collection
from dataclasses import dataclass

from fullstop.common.money import usd
from fullstop.store import counters
from fullstop.store.tables.limits import Counter
from fullstop.store.tables.rules import RuleLimits
from fullstop.store.tx import Tx


@dataclass(frozen=True, slots=True)
class Budget:
    scope: str  # A rule's id, or ALL_RULES.
    counter_id: str
    amount: int
    setting: str

    def refusal(self, need: int | None, used: Counter) -> str | None:
        """Why a call with this worst case cannot fit today, even if every call in flight costs nothing."""
        if need is None:
            return f"{self.setting} is set and the model has no known price. Give its arm a `price`."
        left = self.amount - used.spent - used.unknown
        if need <= left:
            return None
        return (
            f"The call needs up to ${usd(need)}, and ${usd(max(left, 0))} of today's ${usd(self.amount)} is left"
            f" (${usd(used.spent)} spent, ${usd(used.unknown)} held for calls of unknown cost)."
            f" Raise {self.setting}, lower max_tokens or wait for the next day."
        )

    def room(self, used: Counter) -> int:
        """What a new call may reserve now."""
        return self.amount - used.spent - used.unknown - used.reserved

    def waiting_message(self) -> str:
        return f"Calls in flight hold what is left of {self.setting}. This run goes on as they end."


def of_rule(rule: RuleLimits, global_budget: int | None, moment: int) -> list[Budget]:
    """The budgets that a call of this rule must fit."""
    found = []
    if rule.daily_budget is not None:
        day = counters.rule_day(rule.id, rule.timezone, moment)
        found.append(Budget(rule.id, day, rule.daily_budget, "daily_budget_usd"))
    if global_budget is not None:
        found.append(_global(global_budget, moment))
    return found


def by_scope(tx: Tx, scopes: Collection[str], global_budget: int | None, moment: int) -> dict[str, Budget]:
    """Those of the scopes that still have a budget."""
    found = [
        budget for rule in tx.fetch(RuleLimits, scopes).values() for budget in of_rule(rule, None, moment)
    ]
    if global_budget is not None and counters.ALL_RULES in scopes:
        found.append(_global(global_budget, moment))
    return {budget.scope: budget for budget in found}


def _global(amount: int, moment: int) -> Budget:
    return Budget(counters.ALL_RULES, counters.global_day(moment), amount, "FULLSTOP_DAILY_BUDGET_USD")
