"""The worker's loop: take jobs while there is room, watch for cancels, and drain at the end."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fullstop.common import clock
from fullstop.common.background import alongside, attempt, every
from fullstop.errors import GenerationError
from fullstop.queues import TakenJob
from fullstop.runtime import Runtime
from fullstop.store import runs

from .context import WorkerContext
from .job import run_job
from .live import Stop

log = logging.getLogger("fullstop.worker")
_CANCEL_POLL_SECONDS = 0.5
_MOST_AT_ONCE = 200
# Time for interrupted jobs to settle their rows. Past it, the sweep does.
_LAST_WRITES_SECONDS = 10


class Worker:
    def __init__(self, runtime: Runtime, concurrency: int | None = None) -> None:
        self._runtime = runtime
        self._concurrency = runtime.settings.concurrency if concurrency is None else concurrency
        self.context = WorkerContext(runtime, self._concurrency)
        self._jobs: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def leased(self) -> AsyncIterator[None]:
        try:
            async with alongside(
                self.context.lease.keep(), every(_CANCEL_POLL_SECONDS, self._drop_cancelled)
            ):
                yield
        finally:
            await self.context.lease.release()
            await self.context.transport.close()

    @asynccontextmanager
    async def working(self, hurry: asyncio.Event) -> AsyncIterator[None]:
        async with self.leased(), alongside(self._runtime.queue.attend()):
            log.info("worker_started", extra={"fields": {"concurrency": self._concurrency}})
            try:
                async with alongside(every(0, self._take)):
                    yield
            finally:
                await self._drain(hurry)

    async def _take(self) -> None:
        lines = self.context.lines
        await self.context.lease.held()
        while (room := self._concurrency + lines.parked - len(self._jobs)) <= 0:
            lines.room.clear()
            await lines.room.wait()
        for taken in await self._runtime.queue.take(min(room, _MOST_AT_ONCE)):
            self._jobs.add(asyncio.create_task(self._run(taken)))

    async def _run(self, taken: TakenJob) -> None:
        try:
            await run_job(self.context, taken)
        except Exception as error:
            taken.error = error
            if not isinstance(error, GenerationError) and taken.run_id is None:
                log.exception("claim_failed", extra={"fields": {"job_id": taken.job_id}})
        self._runtime.queue.finish(taken)
        self._jobs.discard(asyncio.current_task())
        self.context.lines.room.set()

    async def _drop_cancelled(self) -> None:
        """A run that was only swept keeps its call, whose answer still tells the true cost."""
        if live := self.context.live:
            for run_id in await self._runtime.database.read(runs.with_status, list(live), ["cancelled"]):
                if run_id in live:
                    live[run_id].stop(Stop.CANCELLED)

    async def _drain(self, hurry: asyncio.Event) -> None:
        self.context.draining = True
        if not self._jobs:
            return
        seconds = self._runtime.settings.drain_seconds
        log.info("draining", extra={"fields": {"jobs": len(self._jobs), "seconds": seconds}})
        waits = [asyncio.create_task(hurry.wait()), asyncio.create_task(asyncio.wait(set(self._jobs)))]
        await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        self.context.shut_down = True
        for run in self.context.live.values():
            run.stop(Stop.SHUTDOWN)
        await asyncio.wait(waits[1:], timeout=_LAST_WRITES_SECONDS)
        for wait in waits:
            wait.cancel()


async def work_one(runtime: Runtime, job_id: str) -> None:
    """One job from start to end, for a stock RQ worker."""
    worker = Worker(runtime, concurrency=0)
    try:
        async with worker.leased():
            await run_job(worker.context, TakenJob(job_id, clock.new_id()))
    finally:
        if runtime.batch_has_room.is_set():
            await attempt(runtime.feed)
