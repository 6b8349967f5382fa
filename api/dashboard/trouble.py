"""What fails next: everything that stops runs now, and then what soon will."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from fullstop.common.money import usd
from fullstop.ledger import reports
from fullstop.ledger.health import ArmHealth
from fullstop.limits import label_budgets
from fullstop.runs import leases, overview
from fullstop.runs.overview import Activity, Allowance
from fullstop.runtime import Runtime
from fullstop.store.tables.rules import RuleLimits

from . import bulk
from .formats import count
from .pages import link

# Worst first. An arm's words are its verdicts.
_WORDS = ("stopped", "down", "used_up", "paused", "failing", "useless", "truncating", "nearly_used", "thin")
_NEARLY_USED = 0.9
# Of the rules' budgets and of the labels', only this many of the fullest are looked at closely.
_MOST_JUDGED = 200


@dataclass
class State:
    activity: Activity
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
    return State(
        await database.read(overview.activity),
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
        plan.rule_id: min(filter(None, (await bulk.worst_cases(runtime, plan))[0]), default=0)
        for plan in plans.values()
    }


def worst_first(state: State) -> list[Trouble]:
    found = [
        *_of_activity(state.activity),
        *(
            Trouble("stopped", "A worker cannot store its work", None, words)
            for words in state.worker_troubles
        ),
        *_of_arms(state.arms),
        *_of_allowances(state.allowances, state.needs),
        *_of_labels(state.labels),
    ]
    return sorted(found, key=lambda trouble: _WORDS.index(trouble.word))


def _of_activity(activity: Activity) -> Iterator[Trouble]:
    if not activity.workers:
        yield Trouble(
            "stopped", "No worker is live", None, "Runs wait until one starts.", "Run fullstop worker."
        )
    for batch in activity.paused_batches:
        yield Trouble("paused", f"A batch of {batch.rule_id}", f"/ui/batches/{batch.id}", batch.pause_reason)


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
            "used_up" if used_up else "nearly_used",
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
    return f"Of this {period}'s ${usd(amount)}, ${usd(spent)} is spent" + (
        f" and ${usd(held)} held." if held else "."
    )
