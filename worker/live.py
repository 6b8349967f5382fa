"""A claimed run in a worker's hands: the steps it has so far, and how its call is stopped."""

import asyncio
from collections.abc import Awaitable, Callable
from enum import Enum
from typing import TypeVar

from fullstop.rules.plan import Plan, StepPlan
from fullstop.rules.prompts import Prompt
from fullstop.runs import context as run_context
from fullstop.runs import inputs, outputs, rendering, reuse
from fullstop.runs.claim import Claimed
from fullstop.runs.inputs import StoredInputs
from fullstop.runs.progress import Entry, Progress
from fullstop.store.tables.runs import Step, StepState

from .context import WorkerContext

T = TypeVar("T")


class Stop(Enum):
    CANCELLED = "the run was cancelled"
    SHUTDOWN = "the worker was shut down"


class Stopped(Exception):
    def __init__(self, why: Stop) -> None:
        self.why = why


class LiveRun:
    def __init__(self, context: WorkerContext, claimed: Claimed, claim: str) -> None:
        self.context, self.row, self.claim = context, claimed.run, claim
        self.id = claimed.run.id
        self.steps = {step.name: step for step in claimed.steps}
        self.resumed_answers = reuse.by_fingerprint(claimed.resumed_steps)
        self.provider: str | None = None  # Of its latest call.
        self.stopped: Stop | None = None
        self.may_free_others = claimed.run.in_line  # True if its leaving may let a waiting run move.
        self.warming: list[str] = []  # The prefixes that other calls wait for its call to cache.
        self._deadline: asyncio.Timeout | None = None

    async def plan(self) -> Plan:
        return await self.context.despite_outages(lambda: self.context.runtime.rules.plan(self.row.version))

    def step_row(self, step: StepPlan, position: int) -> Step:
        """A copy, which becomes the run's own when it is recorded."""
        if row := self.steps.get(step.name):
            return row.clone()
        return Step(run_id=self.id, name=step.name, position=position)

    def answered_steps(self) -> list[Step]:
        return [step for step in self.steps.values() if step.state is StepState.SUCCEEDED]

    def prompt_size(self, step: StepPlan) -> int:
        """Of what the step's prompt is made from."""
        return self.row.input_size + sum(
            row.size for row in rendering.needed_outputs(step, self.answered_steps())
        )

    async def render(self, step: StepPlan, defaults: dict[str, object]) -> Prompt:
        """Large inputs are loaded for each call and then dropped, so a run holds them only while it sends."""
        blobs, stored = self.context.runtime.blobs, StoredInputs.of(self.row)

        async def render() -> Prompt:
            values = defaults | await inputs.load(blobs, stored)
            given = await run_context.load(self.context.runtime, self.row, step)
            return await rendering.render(blobs, step, values, self.answered_steps(), given)

        return await self.context.despite_outages(render)

    async def record(self, progress: Progress) -> None:
        steps = self.steps | {progress.step.name: progress.step} if progress.step else self.steps
        size = len(self.row.inputs) + outputs.shown_size(steps.values())
        await self.context.record(Entry(self.id, self.claim, size, progress))
        self.steps = steps

    def stop(self, why: Stop) -> None:
        """Break off the call in progress. A write is never broken off, so no row is left half known."""
        self.stopped = self.stopped or why
        if self._deadline and not self._deadline.expired():
            self._deadline.reschedule(0)

    async def within(self, seconds: float | None, work: Callable[[], Awaitable[T]]) -> T:
        """Raises TimeoutError after `seconds`, and Stopped as soon as the run is stopped."""
        try:
            if self.stopped is None:
                async with asyncio.timeout(seconds) as self._deadline:
                    return await work()
        except TimeoutError:
            if self.stopped is None:
                raise
        finally:
            self._deadline = None
        raise Stopped(self.stopped)

    async def untimed(self, waiting: Awaitable[None]) -> None:
        """Inside `within`: wait without using up its time."""
        deadline, loop = self._deadline, asyncio.get_running_loop()
        if deadline is None or self.stopped or (when := deadline.when()) is None:
            return await waiting
        left = when - loop.time()
        deadline.reschedule(None)
        await waiting
        if not self.stopped:
            deadline.reschedule(loop.time() + left)
