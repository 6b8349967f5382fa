"""A claimed run in a worker's hands: its outputs so far, what it has yet to record, and how it is stopped."""

import asyncio
import base64
import json
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from enum import Enum
from typing import Any, Self, TypeVar

from fullstop.common import jsontext
from fullstop.errors import GenerationError
from fullstop.rules.plan import Plan, StepPlan
from fullstop.rules.prompts import Prompt
from fullstop.store import images
from fullstop.store.calls import Progress
from fullstop.store.claim import Claimed, give_back
from fullstop.store.pools import WRITE

from .context import WorkerContext
from .guard import Verdict

log = logging.getLogger("fullstop.worker")
T = TypeVar("T")


class Stop(Enum):
    CANCELLED = "The run was cancelled"
    LOST = "The run was ended elsewhere"
    SHUTDOWN = "The worker was shut down"
    HAND_BACK = "The run was left for the next worker"


class Stopped(Exception):
    def __init__(self, why: Stop) -> None:
        self.why = why


class LiveRun:
    def __init__(self, context: WorkerContext, claimed: Claimed, token: str) -> None:
        row = self.row = claimed.run
        self.context, self.rule, self.token = context, claimed.rule, token
        self.id: str = row["id"]
        self.version: str = row["version"]
        self.probe: str | None = row["probe"]
        self.inputs: dict[str, Any] = json.loads(row["inputs"])
        self.outputs: dict[str, Any] = json.loads(row["outputs"])
        self.pictures: dict[str, list[str]] = json.loads(row["images"])
        self.calls_in_step = 0
        self.stopped = Stop.HAND_BACK if context.shut_down else None
        # Saved before the run next waits for anything, so a call's row and its result share a commit.
        self.unsaved = Progress(self.id, token)
        self._deadline: asyncio.Timeout | None = None

    def __enter__(self) -> Self:
        self.context.live[self.id] = self
        return self

    def __exit__(self, *_: object) -> None:
        self.context.live.pop(self.id, None)
        if self.row["batch_id"]:
            self.context.runtime.batch_has_room.set()

    def has_finished(self, step: StepPlan) -> bool:
        return step.name in self.outputs or step.name in self.pictures

    async def render(self, step: StepPlan, plan: Plan) -> Prompt:
        await self.save()
        self.calls_in_step = 0
        urls = {}
        for name in step.image_steps.values():
            stored = await self.context.read(images.of_step, self.id, name, len(self.pictures.get(name, ())))
            urls[name] = [
                f"data:{i['media_type']};base64,{base64.b64encode(i['data']).decode()}" for i in stored
            ]
        return step.render(plan.defaults | self.inputs, self.outputs, urls)

    def keep(self, step: StepPlan, verdict: Verdict) -> None:
        if step.spec.kind == "image":
            self.pictures[step.name] = [image.media_type for image in verdict.output]
            self.unsaved.results["images"] = jsontext.dumps(self.pictures)
            self.unsaved.images += [
                {"id": images.image_id(self.id, step.name, i), "run_id": self.id, **image._asdict()}
                for i, image in enumerate(verdict.output)
            ]
        else:
            self.outputs[step.name] = verdict.output
            outputs = jsontext.dumps(self.outputs)
            self.unsaved.results |= {"outputs": outputs, "size": len(self.row["inputs"]) + len(outputs)}

    async def save(self) -> None:
        if self.unsaved.call_id or self.unsaved.status or self.unsaved.results:
            await self.context.record(self.unsaved)
            self.unsaved = Progress(self.id, self.token)
            self.context.lines.nudge()

    async def finish(self, error: GenerationError | None = None) -> None:
        self.unsaved.status = status = "failed" if error else "succeeded"
        self.unsaved.error = error.error if error else None
        try:
            await self.save()
        except Exception as refusal:
            if error is None:
                raise
            await self.give_up(
                GenerationError(f"The run's error could not be stored ({type(refusal).__name__}).")
            )
        fields = {
            "run_id": self.id,
            "rule_id": self.row["rule_id"],
            "status": status,
            "code": error and error.code,
        }
        log.log(
            logging.ERROR if error else logging.INFO, "run_ended", exc_info=error, extra={"fields": fields}
        )

    async def give_up(self, error: GenerationError) -> None:
        """The marker must clear and the row must settle, even if what the call returned cannot be stored."""
        whole = replace(self.unsaved, status="failed", error=error.error)
        numbers = {name: value for name, value in whole.call.items() if not isinstance(value, str)}
        bare = Progress(self.id, self.token, whole.call_id, status="failed", error=error.error)
        bare.call = {"outcome": "error", "message": str(error)}
        for progress in (whole, replace(bare, call=numbers | bare.call)):
            with suppress(Exception):
                return await self.context.record(progress)
        await self.context.record(bare)

    async def hand_back(self) -> None:
        await self.context.runtime.database.run(WRITE, give_back, self.id, self.token, retry_forever=True)

    def stop(self, why: Stop) -> None:
        """Break off the call or wait in progress. A write is never broken off, so no row is left half known."""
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

    async def sleep(self, seconds: float) -> None:
        await self.within(None, lambda: asyncio.sleep(seconds))
