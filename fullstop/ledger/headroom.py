"""Headroom: how near each arm's answers come to the cap that the rule would send now."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from sqlalchemy import func, select
from sqlmodel import col

from fullstop.client.results import Headroom
from fullstop.common import clock, sizes
from fullstop.ledger.pacing import paced
from fullstop.ledger.sums import total
from fullstop.rules.plan import ArmPlan, Plan, StepPlan
from fullstop.store.rows import columns_of, shape_of
from fullstop.store.tables.ledger import Peak, Peaks
from fullstop.store.tables.rules import Rules
from fullstop.store.tx import Tx

# Worst first.
Verdict = Literal["truncating", "thin", "safe"]
_ORDER: tuple[Verdict, ...] = get_args(Verdict)


@dataclass
class ArmCalls:
    """An arm as its rule has it now, and the calls that its model has had in that step."""

    rule: str
    step: StepPlan
    step_field: str
    arm: ArmPlan
    peaks: list[Peak]


def peaks(tx: Tx, rule: str | None, since: int) -> dict[str, list[Peak]]:
    """Each arm's calls since the UTC day of `since`, by outcome and cap, under its rule's present version."""
    day, *groups, calls, output, reasoning, peak, last_at = columns_of(Peak)
    measures = (total(calls), total(output), total(reasoning), func.max(peak), func.max(last_at))
    statement = (
        select(func.max(day), *groups, *measures, col(Rules.version))
        .join_from(Peaks, Rules, col(Rules.id) == Peaks.rule_id)
        .where(day >= since // clock.DAY, ~col(Rules.deleted))
        .group_by(*groups, Rules.version)
    )
    found = defaultdict(list)
    if rule is not None:
        statement = statement.where(col(Peaks.rule_id) == rule)
    for row in paced(tx, tx.execute(statement), 500):
        found[row[-1]].append(shape_of(Peak).row(row))
    return found


def arms(
    by_version: Mapping[str, list[Peak]], plans: Mapping[str, Plan], seen_reasoning: Container[str]
) -> Iterator[ArmCalls]:
    """`plans` holds each rule as it is now, by version. Arms that a rule no longer has are left out."""
    for version, plan in plans.items():
        called = defaultdict(list)
        for row in by_version.get(version, ()):
            called[row.step, f"{row.provider}/{row.model}"].append(row)
        for index, step in enumerate(plan.steps):
            # A chain can name a model twice, to try again with more room. The roomier arm decides.
            by_room = sorted(step.arms, key=lambda arm: arm.cap(1, seen_reasoning) or 0)
            for model, arm in {arm.model: arm for arm in by_room}.items():
                yield ArmCalls(plan.rule_id, step, f"steps.{index}", arm, called[step.name, model])


def worst_first(items: list[Headroom]) -> list[Headroom]:
    return sorted(items, key=lambda item: (_ORDER.index(item.verdict), item.headroom, item.rule))


def judge_arm(called: ArmCalls, seen_reasoning: Container[str]) -> Headroom | None:
    """None if the arm takes no cap, or has given no answer."""
    arm = called.arm
    rows = [row for row in called.peaks if row.max_tokens and (row.peak or row.outcome == "truncated")]
    if not rows or arm.wire == "images":
        return None
    verdict: Verdict
    judged = []
    for row in rows:
        cap = arm.cap(row.items or 1, seen_reasoning) or 1
        cut = row.outcome == "truncated"
        used = row.peak or row.max_tokens
        if (cut and cap <= row.max_tokens) or used > cap:
            verdict = "truncating"
        elif used * 2 > cap:
            verdict = "thin"
        else:
            verdict = "safe"
        # A cut-off answer shows only that it needed more, so it gets twice the margin.
        judged.append((-_ORDER.index(verdict), used / cap, cap, 4 * row.max_tokens if cut else 2.5 * used))
    worst, share, cap, _ = max(judged)
    needed = int(-(-max(item[3] for item in judged) // 100) * 100)
    output = sum(row.output_tokens for row in rows)
    return Headroom(
        rule=rows[0].rule_id,
        step=rows[0].step,
        provider=rows[0].provider,
        model=rows[0].model,
        calls=sum(row.calls for row in rows),
        max_tokens=cap,
        peak_output_tokens=max(row.peak for row in rows),
        headroom=round(max(1 - share, 0), 3),
        reasoning_share=round(min(sum(row.reasoning_tokens for row in rows) / (output or 1), 1), 3),
        suggested_max_tokens=max(
            cap, min(needed, arm.family.output_limit or sizes.MAX_TOKENS) if worst > -2 else 0
        ),
        verdict=_ORDER[-worst],
    )
