"""A stored rule as users see it. `fullstop.client.results` declares the same shape."""

import json
from collections.abc import Container
from typing import Any

from fullstop.common import clock
from fullstop.common.money import usd
from fullstop.rules import stored
from fullstop.rules.plan import HARD_PROMPT, Plan, StepPlan
from fullstop.rules.prompts import Prompt
from fullstop.rules.sending import economy_notes, in_background, why_no_economy
from fullstop.store.tables.rules import StoredRule

# A shown rule can be sent back by PUT, which ignores these.
DERIVED_FIELDS = (
    *("id", "version", "etag", "updated_at", "next_run_at", "last_tick", "skipped_ticks"),
    *("input_names", "reads", "arms", "warnings"),
)


def rule(row: StoredRule, plan: Plan | None, seen_reasoning: Container[str]) -> dict[str, Any]:
    """The stored rule, and what follows from it."""
    return {
        "id": row.id,
        **dict.fromkeys(("daily_cap", "daily_budget_usd", "schedule", "webhook")),
        "history": 0,  # A rule stored by 0.1.0 does not say.
        "economy": False,
        "on_conflict": "refuse",
        **json.loads(row.spec),
        "version": row.version,
        "etag": stored.etag(row),
        "updated_at": clock.rfc3339(row.updated_at),
        "next_run_at": clock.rfc3339(row.next_run_at),
        "last_tick": row.last_tick and json.loads(row.last_tick),
        "skipped_ticks": row.skipped_ticks,
        "input_names": plan.input_names if plan else [],
        "reads": inputs_read(plan.steps if plan else []),
        "arms": _arms(plan, seen_reasoning) if plan else [],
        "warnings": _warnings(plan),
    }


def probe_estimate(
    plan: Plan, given: dict[str, Any], hard: bool, seen_reasoning: Container[str]
) -> dict[str, Any]:
    """Raises a Problem for inputs that the probe could not be sent with."""
    inputs = plan.defaults | given
    if not hard:
        plan.check(inputs)
    prompts = [(step, HARD_PROMPT if hard else step.sketch(inputs)) for step in plan.probed_steps(hard)]
    arms, total = _estimates(prompts, seen_reasoning)
    return {"arms": arms, "worst_case_usd": usd(total)}


def inputs_read(steps: list[StepPlan]) -> dict[str, Any]:
    """The inputs that templates name, those that a run cannot do without, and whether any reads them all."""
    return {
        "inputs": list(dict.fromkeys(name for step in steps for name in step.input_names)),
        "needed": sorted({name for step in steps for name in step.needed_inputs}),
        "all": any(step.reads_all_inputs for step in steps),
    }


def _arms(plan: Plan, seen_reasoning: Container[str]) -> list[dict[str, Any]]:
    return _estimates([(step, step.sketch(plan.defaults)) for step in plan.steps], seen_reasoning)[0]


def _estimates(
    prompts: list[tuple[StepPlan, Prompt]], seen_reasoning: Container[str]
) -> tuple[list[dict[str, Any]], int | None]:
    """What each arm will be sent and may cost, and the sum if every cost is known."""
    shown, costs = [], []
    for step, prompt in prompts:
        for arm in step.arms:
            cap = arm.cap(prompt.items, seen_reasoning)
            costs.append(arm.worst_case(prompt, cap))
            sent = {"max_tokens": cap, "effort": arm.effort, "schema": arm.schema_use(prompt.schema)}
            sent |= {"economy": why_no_economy(arm) is None, "background": in_background(arm, seen_reasoning)}
            shown.append({"step": step.name, "model": arm.model, **sent, "worst_case_usd": usd(costs[-1])})
    return shown, None if None in costs else sum(filter(None, costs))


def _warnings(plan: Plan | None) -> list[str]:
    if plan is None:
        return ["This process cannot compile the rule. Check the providers in fullstop.toml."]
    providers = {arm.provider.name: arm.provider for arm in plan.arms}
    missing_settings = [
        f"{missing} is not set here. The worker needs it for {name}."
        for name, provider in providers.items()
        if (missing := provider.missing_setting())
    ]
    return missing_settings + (economy_notes(plan.arms) if plan.economy else [])
