"""Accepting a rule, and showing one."""

import re
from typing import Any

from fullstop import views
from fullstop.common import clock
from fullstop.errors import Problem, invalid
from fullstop.rules.plan import Plan
from fullstop.rules.schema import RULE_ID, Rule
from fullstop.runtime import Runtime
from fullstop.store import rules
from fullstop.store.text_sql import Row

from .web import checked


def compile_rule(runtime: Runtime, rule_id: str, document: Any) -> tuple[Rule, Plan]:
    """Everything that can be found wrong with a rule before it runs is found here."""
    if not re.fullmatch(RULE_ID, rule_id):
        raise invalid("id", "must be 1 to 64 letters, digits, _ or -, and start with a letter or digit")
    if isinstance(document, dict) and document.get("id") == rule_id:
        document = {name: value for name, value in document.items() if name not in views.DERIVED_RULE_FIELDS}
    rule = checked(Rule, document)
    plan = Plan(rule_id, rule, runtime.settings)
    if rule.webhook and runtime.settings.webhook_secret is None:
        raise invalid("webhook", "needs FULLSTOP_WEBHOOK_SECRET to be set, so that deliveries can be signed")
    if rule.schedule:
        try:
            plan.check(rule.inputs)
        except Problem as problem:
            raise invalid(
                "schedule", f"a scheduled run has only the rule's default inputs. {problem.detail}"
            ) from None
    if rule.daily_budget_usd is not None or runtime.global_budget is not None:
        for step in plan.steps:
            for arm in step.arms:
                if arm.worst_case(step.sketch(rule.inputs), 1) is None:
                    price = (
                        "{image: USD each}"
                        if arm.images_asked
                        else "{input: …, output: …} in USD per million tokens"
                    )
                    reason = f"a daily budget needs a price, and none is known for {arm.model}"
                    raise invalid(
                        arm.field, f"{reason}. Give this arm `price: {price}`, or set one in fullstop.toml"
                    )
    return rule, plan


async def put(runtime: Runtime, rule_id: str, document: Any) -> tuple[Row, bool]:
    rule, plan = compile_rule(runtime, rule_id, document)
    return await runtime.database.write(rules.put, rule, plan, clock.new_id())


async def show(runtime: Runtime, rows: list[Row]) -> list[Row]:
    await runtime.learn_reasoners()
    plans = await runtime.plans(row["version"] for row in rows)
    return [views.rule(row, plans.get(row["version"]), runtime.reasoners) for row in rows]
