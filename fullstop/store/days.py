"""The per-day counters behind daily caps and budgets."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache

from fullstop.common import clock
from fullstop.common.money import usd
from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx

_ALL_RULES = "*"
_ZERO = {"runs": 0, "started": 0, "spent": 0, "reserved": 0}


def rule_day(rule_id: str, timezone: str, moment: int) -> str:
    return _day(rule_id, timezone, moment // (60 * clock.SECOND))


def global_day(moment: int) -> str:
    return rule_day(_ALL_RULES, "UTC", moment)


@lru_cache(maxsize=1024)
def _day(scope: str, timezone: str, minute: int) -> str:
    return f"{scope} {clock.day_of(minute * 60 * clock.SECOND, timezone)}"


@dataclass(frozen=True, slots=True)
class Budget:
    day: str
    amount: int
    setting: str

    def refusal(self, need: int | None, day: Row) -> str | None:
        """Why a call with this worst case cannot fit today, even if every call in flight costs nothing."""
        if need is None:
            return f"{self.setting} is set and the model has no known price. Give its arm a `price`."
        if day["spent"] + need <= self.amount:
            return None
        return (
            f"The call needs up to ${usd(need)}, and ${usd(max(self.amount - day['spent'], 0))} of today's"
            f" ${usd(self.amount)} is left. Raise {self.setting}, lower max_tokens or wait for the next day."
        )


def budgets(rule: Row, global_budget: int | None, moment: int) -> list[Budget]:
    found = []
    if rule["daily_budget"] is not None:
        day = rule_day(rule["id"], rule["timezone"], moment)
        found.append(Budget(day, rule["daily_budget"], "daily_budget_usd"))
    if global_budget is not None:
        found.append(Budget(global_day(moment), global_budget, "FULLSTOP_DAILY_BUDGET_USD"))
    return found


def cap_message(rule: Row) -> str:
    return (
        f"Rule {rule['id']} has used its daily_cap of {rule['daily_cap']} runs for today ({rule['timezone']})."
        " Raise daily_cap or wait for the next day."
    )


class Days:
    """They are kept for every rule, so that a cap or budget set at noon knows the morning."""

    def __init__(self, tx: Tx) -> None:
        self._tx = tx
        self._stored: dict[str, Row] = {}
        self._changes: dict[str, Row] = defaultdict(_ZERO.copy)

    def lock(self, ids: Collection[str]) -> None:
        """Name every day the transaction may touch, since locking some now and others later can deadlock."""
        self._stored = self._tx.text_lock_counters("days", ids)

    def peek(self, ids: Collection[str]) -> None:
        self._stored = self._tx.text_fetch("days", ids) | self._stored

    def __getitem__(self, day: str) -> Row:
        stored, changes = self._stored.get(day, _ZERO), self._changes.get(day, _ZERO)
        return {name: stored[name] + changes[name] for name in _ZERO}

    def count_run(self, run: Row, sign: int) -> None:
        if not run["probe"] and (run["status"] not in ("failed", "cancelled") or run["billed_calls"]):
            day = self._changes[run["day"]]
            day["runs"] += sign
            day["started"] += sign if run["started_at"] else 0

    def count_call(self, call: Row, sign: int) -> None:
        """A call whose cost is not known keeps its worst case."""
        name = "reserved" if call["outcome"] == "pending" else "spent"
        amount = call["reserved"] if call["cost"] is None else call["cost"]
        for day in (call["day"], global_day(call["created_at"])):
            self._changes[day][name] += sign * amount

    def close(self) -> None:
        self._tx.text_add("days", ({"id": day} | row for day, row in self._changes.items() if row != _ZERO))
