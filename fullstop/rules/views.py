"""A stored rule as users see it. `fullstop.client.results` declares the same shape."""

import json
from collections.abc import Container
from typing import Any

from fullstop.common import clock
from fullstop.common.money import usd
from fullstop.rules.plan import Plan
from fullstop.store.tables.rules import StoredRule

# A shown rule can be sent back by PUT, which ignores these.
DERIVED_FIELDS = (
    *("id", "version", "updated_at", "next_run_at", "last_tick", "skipped_ticks"),
    *("input_names", "arms", "warnings"),
)


def rule(row: StoredRule, plan: Plan | None, seen_reasoning: Container[str]) -> dict[str, Any]:
    """The stored rule, and what follows from it."""
    return {
        "id": row.id,
        **dict.fromkeys(("daily_cap", "daily_budget_usd", "schedule", "webhook")),
        **json.loads(row.spec),
        "version": row.version,
        "updated_at": clock.rfc3339(row.updated_at),
        "next_run_at": clock.rfc3339(row.next_run_at),
        "last_tick": row.last_tick and json.loads(row.last_tick),
        "skipped_ticks": row.skipped_ticks,
        "input_names": plan.input_names if plan else [],
        "arms": _arms(plan, seen_reasoning) if plan else [],
        "warnings": _warnings(plan),
    }


def _arms(plan: Plan, seen_reasoning: Container[str]) -> list[dict[str, Any]]:
    shown = []
    for step in plan.steps:
        prompt = step.sketch(plan.defaults)
        for arm in step.arms:
            cap = arm.cap(prompt.items, seen_reasoning)
            worst_case = usd(arm.worst_case(prompt, cap))
            shown.append(
                {"step": step.name, "model": arm.model, "max_tokens": cap, "worst_case_usd": worst_case}
            )
    return shown


def _warnings(plan: Plan | None) -> list[str]:
    if plan is None:
        return ["This process cannot compile the rule. Check the providers in fullstop.toml."]
    providers = {arm.provider.name: arm.provider for arm in plan.arms}
    return [
        f"{missing} is not set here. The worker needs it for {name}."
        for name, provider in providers.items()
        if (missing := provider.missing_setting())
    ]
