"""The rules as one process knows them: saving one, showing one, and the compiled plans."""

import asyncio
import json
import re
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from fullstop.common import clock
from fullstop.common.documents import checked
from fullstop.errors import Problem, invalid
from fullstop.rules import stored, views
from fullstop.rules.checks import check_new_rule
from fullstop.rules.plan import Plan
from fullstop.rules.sandbox import without_blocking
from fullstop.rules.schema import RULE_ID, Rule
from fullstop.settings import Settings
from fullstop.store.database import Database, Unavailable
from fullstop.store.tables.rules import RuleLimits, StoredRule, Version
from fullstop.store.tx import Tx

_PLANS_KEPT = 2000
_RULES_KEPT = 20_000


class RuleRegistry:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database, self._settings = database, settings
        # The models that have reported reasoning tokens.
        self.reasoners: set[str] = set()
        self._plans: OrderedDict[str, Plan] = OrderedDict()
        self._last_seen: OrderedDict[str, RuleLimits] = OrderedDict()

    async def learn_reasoners(self) -> None:
        self.reasoners.update(await self._database.read(stored.reasoners))

    async def current(self, rule_id: str, fresh: bool = False) -> tuple[RuleLimits, Plan]:
        """Unless `fresh`, the rule as it was last seen. Admitting a run checks that under the rule's lock."""
        rule = self._last_seen.get(rule_id)
        if fresh or rule is None:
            self._last_seen.pop(rule_id, None)
            rule = await self._database.read(stored.limits, rule_id)
        plan = await self.plan(rule.version)
        self._last_seen[rule_id] = rule
        if len(self._last_seen) > _RULES_KEPT:
            self._last_seen.popitem(last=False)
        return rule, plan

    async def plan(self, version: str) -> Plan:
        if plan := self._plans.get(version):
            self._plans.move_to_end(version)
            return plan
        return await self._database.read(self.load_plan, version)

    async def plans(self, versions: Iterable[str]) -> dict[str, Plan]:
        """Those that compile here. One may name a provider that this process was not told about."""
        found = {}
        for version in set(versions):
            try:
                found[version] = await self.plan(version)
            except Unavailable:
                raise
            except Problem:
                continue
        return found

    def load_plan(self, tx: Tx, version: str) -> Plan:
        row = tx.fetch(Version, [version])[version]
        if (plan := self._plans.get(version)) is None:
            plan = Plan(row.rule_id, Rule.model_validate(json.loads(row.source)), self._settings)
            plan.version = version  # A later release may word the same rule differently.
            self._plans[version] = plan
            if len(self._plans) > _PLANS_KEPT:
                self._plans.popitem(last=False)
        return plan

    async def compile(self, rule_id: str, document: Any) -> tuple[Rule, Plan]:
        """Everything that can be found wrong with a rule before it runs is found here."""
        return await asyncio.to_thread(self._compile, rule_id, document)

    def _compile(self, rule_id: str, document: Any) -> tuple[Rule, Plan]:
        if not re.fullmatch(RULE_ID, rule_id):
            raise invalid("id", "must be 1 to 64 letters, digits, _ or -, and start with a letter or digit")
        if isinstance(document, dict) and document.get("id") == rule_id:
            document = {name: value for name, value in document.items() if name not in views.DERIVED_FIELDS}
        rule = checked(Rule, document)
        plan = Plan(rule_id, rule, self._settings)
        check_new_rule(plan)
        if rule.webhook and self._settings.webhook_secret is None:
            raise invalid(
                "webhook", "needs FULLSTOP_WEBHOOK_SECRET to be set, so that deliveries can be signed"
            )
        if rule.schedule:
            _check_schedule(rule, plan)
        if rule.daily_budget_usd is not None or self._settings.global_budget is not None:
            _check_prices(rule, plan)
        return rule, plan

    async def put(
        self, rule_id: str, document: Any, condition: stored.Precondition = stored.ALWAYS
    ) -> tuple[StoredRule, bool]:
        """Gives the stored row, and whether the rule is new."""
        rule, plan = await self.compile(rule_id, document)
        return await self._database.write(stored.put, rule, plan, clock.new_id(), condition)

    async def show(self, rows: list[StoredRule]) -> list[dict[str, Any]]:
        await self.learn_reasoners()
        plans = await self.plans(row.version for row in rows)
        return [
            await without_blocking(views.rule, row, plans.get(row.version), self.reasoners) for row in rows
        ]


def _check_schedule(rule: Rule, plan: Plan) -> None:
    try:
        plan.check(rule.inputs)
    except Problem as problem:
        raise invalid(
            "schedule", f"a scheduled run has only the rule's default inputs. {problem.detail}"
        ) from None


def _check_prices(rule: Rule, plan: Plan) -> None:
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
