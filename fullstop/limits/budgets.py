"""Budgets: no call starts unless its worst case fits."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from fullstop.common.money import usd
from fullstop.errors import BudgetError, DailyBudgetError, GenerationError
from fullstop.limits import lines
from fullstop.store import counters, label_counters
from fullstop.store.label_counters import Match
from fullstop.store.tables.customers import Period
from fullstop.store.tables.limits import Counter
from fullstop.store.tables.rules import RuleLimits
from fullstop.store.tx import Tx


@dataclass(frozen=True, slots=True)
class Budget:
    line: str  # Where runs wait for it.
    counter_id: str
    amount: int
    setting: str
    period: Period = Period.DAY
    error: type[GenerationError] = DailyBudgetError

    def can_fit(self, need: int, used: Counter) -> bool:
        """True if a call with this worst case would fit, were every call in flight to cost nothing."""
        return need <= self.room(used) + used.reserved

    def refusal(self, need: int | None, used: Counter) -> str | None:
        """Why a call with this worst case cannot fit in this period."""
        if need is None:
            return f"The model has no known price, and {self.setting} is set. Give its arm a `price`."
        if self.can_fit(need, used):
            return None
        left = max(self.room(used) + used.reserved, 0)
        whose = "today's" if self.period is Period.DAY else "this month's"
        return (
            f"The call needs up to ${usd(need)}, and ${usd(left)} of {whose} ${usd(self.amount)} is left"
            f" (${usd(used.spent)} spent, ${usd(used.unknown)} held for calls of unknown cost)."
            f" Raise {self.setting}, lower max_tokens or wait for the next {self.period}."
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
        found.append(Budget(lines.of_budget(rule.id), day, rule.daily_budget, "daily_budget_usd"))
    if global_budget is not None:
        found.append(_global(global_budget, moment))
    return found


def of_labels(matches: Iterable[Match], moment: int) -> list[Budget]:
    """The budgets that a call with these labels must fit."""
    found = []
    for match in matches:
        if stored := match.in_force():
            scope = label_counters.scope_of(match.label, match.value)
            counter_id = label_counters.counter_id(stored, match.value, moment)
            setting = f"the budget for {scope}"
            found.append(
                Budget(lines.of_label(scope), counter_id, stored.amount, setting, stored.period, BudgetError)
            )
    return found


def by_line(
    tx: Tx, rule_ids: Collection[str], label_scopes: Collection[str], global_budget: int | None, moment: int
) -> dict[str, Budget]:
    """Of those that still have a budget. `rule_ids` may include ALL_RULES."""
    found = [
        budget for rule in tx.fetch(RuleLimits, rule_ids).values() for budget in of_rule(rule, None, moment)
    ]
    if global_budget is not None and counters.ALL_RULES in rule_ids:
        found.append(_global(global_budget, moment))
    found += of_labels(label_counters.match(tx, label_scopes).values(), moment)
    return {budget.line: budget for budget in found}


def _global(amount: int, moment: int) -> Budget:
    line = lines.of_budget(counters.ALL_RULES)
    return Budget(line, counters.global_day(moment), amount, "FULLSTOP_DAILY_BUDGET_USD")
