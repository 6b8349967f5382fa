"""What users can ask for, done once for both the API and the dashboard."""

import json
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import fastapi

from fullstop import views
from fullstop.common import clock, jsontext
from fullstop.common.group_commit import GroupCommit
from fullstop.errors import Problem
from fullstop.queues import job_id
from fullstop.rules.plan import Plan
from fullstop.rules.schema import Generate
from fullstop.runtime import Runtime
from fullstop.store import rules, runs
from fullstop.store.admit import Admitted, Answer, Request, admit
from fullstop.store.database import Unavailable
from fullstop.store.text_sql import Row
from fullstop.store.unit_of_work import LIVE

from .backlog import Backlog
from .waiters import Waiters

_VERSIONS_KEPT = 20_000


class Desk:
    def __init__(self, runtime: Runtime) -> None:
        assert runtime.settings.api_key
        self.runtime = runtime
        self.database = runtime.database
        self.api_key = runtime.settings.api_key.get_secret_value()
        self.waiters = Waiters(runtime)
        self.backlog = Backlog(runtime)
        # A guess at each rule's version. Admit checks it under the rule's lock.
        self._versions: OrderedDict[str, str] = OrderedDict()
        self._admit = GroupCommit(self._admit_group)
        self._run = GroupCommit[str, Row | None](lambda ids: self.database.read(runs.by_ids, ids))
        self._latest = GroupCommit[tuple[str, str], tuple[bool, Row | None]](
            lambda asked: self.database.read(runs.latest, asked)
        )

    def links(self, request: fastapi.Request) -> views.Links:
        host = request.headers.get("host")
        base_url = f"{request.scope['scheme']}://{host}" if host else self.runtime.settings.url
        return views.Links(base_url, self.runtime.image_secret)

    async def plan(self, rule_id: str, fresh: bool = False) -> Plan:
        if fresh or (version := self._versions.get(rule_id)) is None:
            self._versions.pop(rule_id, None)
            version = self._versions[rule_id] = (await self.database.read(rules.get, rule_id, rules.LIMITS))[
                "version"
            ]
            if len(self._versions) > _VERSIONS_KEPT:
                self._versions.popitem(last=False)
        try:
            return await self.runtime.plan(version)
        except Problem:
            self._versions.pop(rule_id, None)
            raise

    async def admit(self, rule_id: str, request_for: Callable[[Plan], Request]) -> Admitted:
        fresh = False
        while True:
            answer = await self._admit(self.runtime.checked(request_for(await self.plan(rule_id, fresh))))
            if isinstance(answer, Problem):
                raise answer
            if isinstance(answer, Admitted):
                return answer
            fresh = True

    async def _admit_group(self, requests: list[Request]) -> list[Answer]:
        await self.backlog.refuse_excess(requests)
        answers = await self.database.write(admit, requests, self.runtime.global_budget)
        await self.runtime.queue.enqueue([a.job for a in answers if isinstance(a, Admitted) and a.job])
        return answers

    async def generate(self, rule_id: str, body: Generate, idempotency_key: str | None) -> Admitted:
        reuse = 0 if body.force else None
        return await self.admit(
            rule_id,
            lambda plan: Request(plan, body.inputs, body.key or "", body.labels, idempotency_key, reuse),
        )

    async def run(self, run_id: str) -> Row:
        if (run := await self._run(run_id)) is None:
            raise runs.unknown_run(run_id)
        return run

    async def until_ended(self, run: Row, seconds: float) -> Row:
        deadline = time.monotonic() + seconds
        # The run exists whatever happens now, so an outage must not turn its 202 into a 503.
        with suppress(Unavailable):
            while (
                run["status"] in LIVE
                and (left := deadline - time.monotonic()) > 0
                and not self.waiters.closing
            ):
                await self.waiters.wait(run["id"], left)
                run = await self.run(run["id"])
        return run

    async def latest(self, rule_id: str, key: str | None) -> Row | None:
        exists, run = await self._latest((rule_id, job_id(rule_id, key)))
        if not exists:
            raise rules.unknown_rule(rule_id)
        return run

    async def cancel(self, run_id: str) -> Row:
        await self.database.write(runs.cancel, [run_id])
        self.waiters.ended(run_id)
        return await self.run(run_id)

    async def resume(self, run_id: str) -> Admitted:
        run = await self.run(run_id)
        if run["status"] not in ("failed", "cancelled") or run["probe"] or run["digest"] is None:
            state = "a probe" if run["probe"] else "pruned" if run["digest"] is None else run["status"]
            raise Problem(
                409, "not_resumable", f"Only a failed or cancelled run can be resumed. This one is {state}."
            )
        old_steps = await self.steps_of(run["version"])
        return await self.admit(run["rule_id"], lambda plan: resumption(run, old_steps, plan, in_batch=False))

    async def steps_of(self, version: str) -> list[dict[str, Any]]:
        source = (await self.database.read(rules.version, version))["source"]
        return list(json.loads(source)["steps"])


def resumption(run: Row, old_steps: list[dict[str, Any]], plan: Plan, in_batch: bool) -> Request:
    """A new run on the rule as it is now. It keeps each finished step whose kind and schema are unchanged."""
    shapes = {step["name"]: (step["kind"], step.get("schema")) for step in old_steps}
    same = {
        step.name for step in plan.steps if shapes.get(step.name) == (step.spec.kind, step.spec.output_schema)
    }
    kept = {
        column: jsontext.dumps(
            {name: value for name, value in json.loads(run[column]).items() if name in same}
        )
        for column in ("outputs", "images")
    }
    return Request(
        plan,
        json.loads(run["inputs"]),
        run["key"],
        json.loads(run["labels"]),
        # A batch's row that has since succeeded elsewhere is not paid for again.
        reuse_seconds=(clock.now() - run["created_at"]) // clock.SECOND + 1 if in_batch else 0,
        batch_id=run["batch_id"],
        held=in_batch,
        resumes={"id": run["id"]} | kept,
    )


def desk_of(request: fastapi.Request) -> Desk:
    desk: Desk = request.app.state.desk
    return desk
