"""What the parts of one server process share."""

import asyncio
import json
import secrets
from collections import OrderedDict
from collections.abc import Iterable

from fullstop.common.money import to_units
from fullstop.errors import ConfigError, Problem
from fullstop.ledger.fold import fold_all
from fullstop.queues import Queue
from fullstop.queues.local import LocalQueue
from fullstop.rules.plan import Plan
from fullstop.rules.schema import Rule
from fullstop.settings import Settings
from fullstop.store import batches, calls, images, rules, schema
from fullstop.store.admit import Request
from fullstop.store.database import Database, Unavailable
from fullstop.store.tx import Tx

_PLANS_KEPT = 2000


class Runtime:
    def __init__(self, settings: Settings, has_worker: bool = False) -> None:
        self.settings = settings
        self.database = Database(settings)
        self.queue: Queue = LocalQueue(has_worker)
        if settings.redis_url:
            from fullstop.queues.rq import RedisQueue

            self.queue = RedisQueue(settings.redis_url.get_secret_value())
        self.global_budget = (
            None if settings.daily_budget_usd is None else to_units(settings.daily_budget_usd)
        )
        self.reasoners: set[str] = set()
        self.image_secret = ""
        # Set when a batch may have room for more runs.
        self.batch_has_room = asyncio.Event()
        self._plans: OrderedDict[str, Plan] = OrderedDict()

    async def start(self, migrate: bool = False) -> None:
        try:
            if migrate:
                await self.database.with_sqlalchemy(schema.migrate)
            elif await self.database.with_sqlalchemy(schema.is_behind):
                raise ConfigError("The database's schema is not up to date. Run `fullstop migrate`.")
            self.image_secret = await self.database.write(images.signing_secret, secrets.token_hex(32))
        except ConfigError:
            raise
        except Exception as error:
            reason = Unavailable.reason_of(error)
            raise ConfigError(f"DATABASE_URL: the database cannot be used: {reason}") from None
        await self.learn_reasoners()

    async def close(self) -> None:
        await self.queue.close()
        await self.database.close()

    async def feed(self) -> None:
        """Release the batch runs that there is room for."""
        await self.queue.enqueue(await self.database.write(batches.feed, self.settings.providers))

    async def fold(self) -> None:
        """Bring the rollups up to every commit made so far."""
        await fold_all(self.database)

    async def learn_reasoners(self) -> None:
        self.reasoners.update(await self.database.read(calls.reasoners))

    async def plan(self, version: str) -> Plan:
        return self.cached_plan(version) or await self.database.read(self.load_plan, version)

    async def plans(self, versions: Iterable[str]) -> dict[str, Plan]:
        """Those that compile here. One may name a provider that this process was not told about."""
        found = {}
        for version in set(versions):
            try:
                found[version] = await self.plan(version)
            except Problem as problem:
                if isinstance(problem, Unavailable):
                    raise
        return found

    def cached_plan(self, version: str) -> Plan | None:
        if plan := self._plans.get(version):
            self._plans.move_to_end(version)
        return plan

    def load_plan(self, tx: Tx, version: str) -> Plan:
        row = rules.version(tx, version)
        if (plan := self._plans.get(version)) is None:
            plan = Plan(row["rule_id"], Rule.model_validate(json.loads(row["source"])), self.settings)
            plan.version = version  # A later release may word the same rule differently.
            self._plans[version] = plan
            if len(self._plans) > _PLANS_KEPT:
                self._plans.popitem(last=False)
        return plan

    def checked(self, request: Request) -> Request:
        """Note on a request what admit needs to know of its templates, before any lock is taken."""
        plan = request.plan
        if request.probe == "hard":
            return request  # It brings its own prompt.
        try:
            prompt = plan.check(plan.defaults | request.inputs)
        except Problem as problem:
            request.refusal = problem
            return request
        if not request.resumes and not request.probe:
            arms = plan.steps[0].arms
            costs = [arm.worst_case(prompt, arm.cap(prompt.items, self.reasoners)) for arm in arms]
            request.worst_case = min((cost for cost in costs if cost is not None), default=None)
        return request
