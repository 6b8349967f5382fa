"""What fails next: everything that stops runs now, and then what soon will."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from fullstop.common.money import usd
from fullstop.ledger import reports
from fullstop.ledger.health import ArmHealth
from fullstop.limits import label_budgets
from fullstop.runs import overview
from fullstop.runs.overview import Activity, Allowance
from fullstop.runtime import Runtime

from .formats import count
from .pages import link

# Worst first. An arm's words are its verdicts.
_WORDS = ("stopped", "down", "used_up", "paused", "failing", "useless", "truncating", "nearly_used", "thin")
_NEARLY_USED = 0.9
_MOST_LABELS = 500


@dataclass
class State:
    activity: Activity
    allowances: list[Allowance]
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
    return State(
        await database.read(overview.activity),
        await database.report(overview.allowances, runtime.settings.global_budget),
        await database.report(label_budgets.fullest, _MOST_LABELS),
        await reports.arm_health(runtime),
    )


def worst_first(state: State) -> list[Trouble]:
    found = [*_of_activity(state.activity), *_of_arms(state.arms), *_of_allowances(state.allowances)]
    found += _of_labels(state.labels)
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


def _of_allowances(allowances: list[Allowance]) -> Iterator[Trouble]:
    for item in allowances:
        # Calls in flight hold their worst case only for a moment, so a full budget need not be used up.
        used_up = item.used >= item.limit
        if not used_up and item.share < _NEARLY_USED:
            continue
        if item.kind == "daily_cap":
            reason, setting = (
                f"It has used {item.used:,} of its {count(item.limit, 'run')} today.",
                "its daily cap",
            )
        else:
            reason = _use_in_words(item.used, item.held, item.limit, "day")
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
