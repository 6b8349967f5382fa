"""What fails next: everything that stops runs now, and then what soon will."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fullstop.client.results import ArmHealth
from fullstop.common.money import usd
from fullstop.ledger import reports
from fullstop.limits import label_budgets
from fullstop.runs import batch_views, leases, overview
from fullstop.runs.overview import Activity, Allowance
from fullstop.runtime import Runtime
from fullstop.store.tables.rules import RuleLimits

from . import forecast
from .formats import count
from .pages import link

# Worst first. An arm's words are its verdicts.
_WORDS = (
    "stopped",
    "down",
    "used_up",
    "too_low",
    "paused",
    "failing",
    "useless",
    "truncating",
    "nearly_used",
    "thin",
)
_NEARLY_USED = 0.9
# Of the rules' budgets and of the labels', only this many of the fullest are looked at closely.
_MOST_JUDGED = 200


@dataclass
class State:
    activity: Activity
    paused_batches: list[dict[str, Any]]
    worker_troubles: list[str]
    allowances: list[Allowance]
    needs: dict[str, int]  # By rule, the least that its first call needs of a budget.
    labels: list[label_budgets.Use]
    arms: list[ArmHealth]


@dataclass
class Trouble:
    word: str
    title: str
    link: str | None
    reason: str
    remedy: str | None = None


async def read(runtime: Runtime) -> State:
    database = runtime.database
    allowances = await database.report(overview.allowances, runtime.settings.global_budget)
    activity = await database.read(overview.activity)
    return State(
        activity,
        await database.report(batch_views.shown, activity.paused_batches),
        await database.read(leases.troubles),
        allowances,
        await _needs(runtime, allowances[:_MOST_JUDGED]),
        await database.report(label_budgets.fullest, _MOST_JUDGED),
        await reports.arm_health(runtime),
    )


async def _needs(runtime: Runtime, allowances: list[Allowance]) -> dict[str, int]:
    ids = [item.rule for item in allowances if item.rule and item.kind == "daily_budget"]
    rules = await runtime.database.report(lambda tx: tx.fetch(RuleLimits, ids))
    plans = await runtime.rules.plans(rule.version for rule in rules.values())
    return {
        plan.rule_id: min(filter(None, (await forecast.worst_cases(runtime, plan, {}))[0]), default=0)
        for plan in plans.values()
    }


def worst_first(state: State) -> list[Trouble]:
    found = [
        *_of_workers(state),
        *map(_of_paused_batch, state.paused_batches),
        *_of_arms(state.arms),
        *_of_allowances(state.allowances, state.needs),
        *_of_labels(state.labels),
    ]
    return sorted(found, key=lambda trouble: _WORDS.index(trouble.word))


def _of_workers(state: State) -> Iterator[Trouble]:
    if not state.activity.workers:
        yield Trouble(
            "stopped", "No worker is live", None, "Runs wait until one starts.", "Run fullstop worker."
        )
    for words in state.worker_troubles:
        yield Trouble("stopped", "A worker cannot store its work", None, words)


def _of_paused_batch(batch: dict[str, Any]) -> Trouble:
    address = f"/ui/batches/{batch['id']}"
    return Trouble("paused", f"The batch {batch['name']}", address, batch["paused_reason"])


def _of_arms(arms: list[ArmHealth]) -> Iterator[Trouble]:
    """A model that is down is one trouble, however many rules use it."""
    down = defaultdict(list)
    for arm in arms:
        if arm.verdict == "down":
            down[f"{arm.provider}/{arm.model}"].append(arm)
        elif arm.verdict != "safe":
            title = f"{arm.rule} / {arm.step}"
            reason = f"{arm.provider}/{arm.model}: {arm.reason}"
            yield Trouble(arm.verdict, title, f"/ui/rules/{arm.rule}#arms", reason, arm.remedy)
    for model, (first, *others) in down.items():
        rules = {arm.rule for arm in others} - {first.rule}
        title = f"{model}, in {first.rule}" + (f" and {count(len(rules), 'other rule')}" if rules else "")
        yield Trouble("down", title, f"/ui/rules/{first.rule}#arms", first.reason, first.remedy)


def _of_allowances(allowances: list[Allowance], needs: dict[str, int]) -> Iterator[Trouble]:
    """A budget is used up once a call no longer fits, which can be long before it is all spent."""
    for item in allowances:
        need = needs.get(item.rule or "", 0) if item.kind == "daily_budget" else 0
        used_up = item.limit - item.used - (item.held - item.in_flight) < max(need, 1)
        if not used_up and item.share < _NEARLY_USED:
            continue
        if item.kind == "daily_cap":
            reason = f"It has used {item.used:,} of its {count(item.limit, 'run')} today."
            setting = "its daily cap"
        else:
            reason = _use_in_words(item.used, item.held, item.limit, "day")
            reason += f" A call needs up to ${usd(need)}." if need else ""
            setting = "its daily budget" if item.rule else "FULLSTOP_DAILY_BUDGET_USD"
        yield Trouble(
            "nearly_used" if not used_up else "used_up" if item.used or item.held else "too_low",
            item.rule or "All rules",
            item.rule and f"/ui/rules/{item.rule}",
            reason,
            f"Raise {setting}, or wait for midnight in {item.timezone}.",
        )


def _of_labels(uses: list[label_budgets.Use]) -> Iterator[Trouble]:
    for use in uses:
        if use.share >= _NEARLY_USED:
            yield Trouble(
                "used_up" if use.spent >= use.amount else "nearly_used",
                f"{use.label}={use.value}",
                link("/ui/budgets", {"label": use.label, "value": use.value}),
                _use_in_words(use.spent, use.held, use.amount, use.period),
                f"Raise its budget, or wait for the next {use.period} in {use.timezone}.",
            )


def _use_in_words(spent: int, held: int, amount: int, period: str) -> str:
    whose = "today's" if period == "day" else "this month's"
    also = f" and ${usd(held)} is held" if held else ""
    return f"Of {whose} ${usd(amount)}, ${usd(spent)} is spent{also}."
