"""Starting, watching, cancelling and resuming runs, for the API and the dashboard alike."""

import json
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from fullstop.common.group_commit import GroupCommit
from fullstop.errors import Problem, refusal
from fullstop.queues import job_id
from fullstop.rules.plan import Plan
from fullstop.rules.schema import Generate
from fullstop.rules.stored import unknown_rule
from fullstop.runs import abandon, inputs, next_runs, reading
from fullstop.runs.admit import Admitted, Answer, admit
from fullstop.runs.backlog import Backlog
from fullstop.runs.reading import RunRecord
from fullstop.runs.request import Preparer, RunRequest
from fullstop.runs.waiters import Waiters
from fullstop.runtime import Runtime
from fullstop.store.database import Unavailable
from fullstop.store.tables.rules import RuleLimits
from fullstop.store.tables.runs import Run, RunKind, RunStatus
from fullstop.store.tx import Tx

# Makes a prepared request for the rule as it is thought to be. It is called again if that was out of date.
RequestFor = Callable[[RuleLimits, Plan], Awaitable[RunRequest]]


class RunService:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.database = runtime.database
        self.waiters = Waiters(runtime)
        self.preparer = Preparer(runtime)
        self._backlog = Backlog(runtime)
        self._admit = GroupCommit(self.admit_together)
        self._read = GroupCommit[str, RunRecord | None](
            lambda ids: self.database.read(reading.each_by_id, ids)
        )
        self._latest = GroupCommit[tuple[str, str], tuple[bool, RunRecord | None]](
            lambda asked: self.database.read(reading.latest, asked)
        )

    async def generate(self, rule_id: str, body: Generate, idempotency_key: str | None) -> Admitted:
        def request_for(rule: RuleLimits, plan: Plan) -> Awaitable[RunRequest]:
            reuse_seconds = 0 if body.force else None
            request = RunRequest(
                rule, plan, body.key or "", body.labels, idempotency_key, reuse_seconds, economy=body.economy
            )
            return self.preparer.prepare(request, body.inputs)

        return await self._admit_one(rule_id, request_for)

    async def probe(
        self, rule_id: str, given: Mapping[str, Any], hard: bool, idempotency_key: str | None
    ) -> Admitted:
        kind, labels = (RunKind.HARD_PROBE, {"probe": "hard"}) if hard else (RunKind.PROBE, {"probe": "real"})

        def request_for(rule: RuleLimits, plan: Plan) -> Awaitable[RunRequest]:
            request = RunRequest(rule, plan, "", labels, idempotency_key, reuse_seconds=0, kind=kind)
            return self.preparer.prepare(request, given)

        return await self._admit_one(rule_id, request_for)

    async def resume(self, run_id: str) -> Admitted:
        """A new run on the rule as it is now. Its worker keeps each step that still asks the same."""
        run = (await self.get(run_id)).run
        if state := why_not_resumable(run):
            raise refusal(
                "not_resumable", f"Only a failed or cancelled run can be resumed. This one is {state}."
            )
        return await self._admit_one(
            run.rule_id, lambda rule, plan: self.resumption(run, rule, plan, held=False)
        )

    def resumption(self, run: Run, rule: RuleLimits, plan: Plan, held: bool) -> Awaitable[RunRequest]:
        labels = json.loads(run.labels)
        request = RunRequest(rule, plan, run.key, labels, batch_id=run.batch_id, held=held, resumes=run)
        return self.preparer.prepare_resume(request)

    async def _admit_one(self, rule_id: str, request_for: RequestFor) -> Admitted:
        fresh = False
        while True:
            answer = await self._admit(await request_for(*await self.runtime.rules.current(rule_id, fresh)))
            if isinstance(answer, Problem):
                raise answer
            if isinstance(answer, Admitted):
                return answer
            fresh = True

    async def admit_together(
        self, requests: list[RunRequest], then: Callable[[Tx, list[Answer]], None] | None = None
    ) -> list[Answer]:
        """`then` writes what must be in the same commit."""

        def write(tx: Tx) -> list[Answer]:
            answers = admit(tx, requests, self.runtime.settings.global_budget)
            if then:
                then(tx, answers)
            return answers

        await self._backlog.refuse_excess(requests)
        answers = await self.database.write(write)
        await self.runtime.queue.enqueue([a.job for a in answers if isinstance(a, Admitted) and a.job])
        if any(isinstance(answer, Admitted) and answer.record.wait for answer in answers):
            self.runtime.line_may_move.set()
        unused = [
            request.run_id
            for request, answer in zip(requests, answers, strict=True)
            if request.inputs.blobs != inputs.NO_BLOBS
            and not (isinstance(answer, Admitted) and answer.created)
        ]
        if unused:
            with suppress(Problem):  # What is left, a prune removes.
                await self.runtime.blobs.release(unused)
        return answers

    async def get(self, run_id: str) -> RunRecord:
        if (record := await self._read(run_id)) is None:
            raise reading.unknown_run(run_id)
        return record

    async def latest(self, rule_id: str, key: str | None) -> RunRecord | None:
        """The live run of a rule and key, or else the latest."""
        exists, record = await self._latest((rule_id, job_id(rule_id, key)))
        if not exists:
            raise unknown_rule(rule_id)
        return record

    async def until_ended(self, record: RunRecord, seconds: float) -> RunRecord:
        deadline = time.monotonic() + seconds
        # The run exists whatever happens now, so an outage must not turn its 202 into a 503.
        with suppress(Unavailable):
            while record.is_live and (left := deadline - time.monotonic()) > 0 and not self.waiters.closing:
                await self.waiters.wait(record.run.id, left)
                record = await self.get(record.run.id)
        return record

    async def cancel(self, run_id: str) -> RunRecord:
        await self.database.write(abandon.cancel, [run_id])
        self.waiters.ended(run_id)
        return await self.get(run_id)


def why_not_resumable(run: Run) -> str | None:
    if run.kind is not RunKind.GENERATE:
        return "a probe"
    if run.pruned:
        return "pruned"
    if next_runs.is_superseded(run):
        return "superseded by a newer request"
    return None if run.status in (RunStatus.FAILED, RunStatus.CANCELLED) else run.status
