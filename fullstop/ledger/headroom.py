"""Headroom: how near each arm's answers come to the cap that the rule would send now."""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass

from sqlalchemy import func, select
from sqlmodel import col

from fullstop.common import clock, sizes
from fullstop.ledger.sums import total
from fullstop.rules.plan import ArmPlan, Plan
from fullstop.store.rows import columns_of, shape_of
from fullstop.store.tables.ledger import Peak, Peaks
from fullstop.store.tables.rules import Rules
from fullstop.store.tx import Tx

_ORDER = ("truncating", "thin", "safe")


@dataclass
class Headroom:
    rule: str
    step: str
    provider: str
    model: str
    calls: int
    max_tokens: int
    peak_output_tokens: int
    headroom: float
    reasoning_share: float
    suggested_max_tokens: int
    verdict: str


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
    for row in tx.execute(statement if rule is None else statement.where(col(Peaks.rule_id) == rule)):
        found[row[-1]].append(shape_of(Peak).row(row))
    return found


def judge(
    by_version: Mapping[str, list[Peak]], plans: Mapping[str, Plan], seen_reasoning: Container[str]
) -> list[Headroom]:
    """`plans` holds each rule as it is now, by version. Arms that a rule no longer has are left out."""
    answered = defaultdict(list)
    for version, rows in by_version.items():
        for row in rows:
            if row.max_tokens and (row.peak or row.outcome == "truncated"):
                answered[version, row.step, f"{row.provider}/{row.model}"].append(row)
    items = []
    for (version, step_name, model), found in answered.items():
        steps = plans[version].steps if version in plans else []
        arms = [arm for step in steps if step.name == step_name for arm in step.arms if arm.model == model]
        # A chain can name a model twice, to try again with more room. The roomier arm decides.
        if arms := [arm for arm in arms if arm.wire != "images"]:
            items.append(
                _item(max(arms, key=lambda arm: arm.cap(1, seen_reasoning) or 0), found, seen_reasoning)
            )
    return sorted(items, key=lambda item: (_ORDER.index(item.verdict), item.headroom, item.rule))


def _item(arm: ArmPlan, rows: list[Peak], seen_reasoning: Container[str]) -> Headroom:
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
