"""The worker's loop: take jobs while there is room, watch for cancels, and drain at the end."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fullstop.common import clock
from fullstop.common.background import alongside, attempt, every
from fullstop.errors import GenerationError
from fullstop.queues import Delivery
from fullstop.runtime import Service
from fullstop.store import runs

from .context import Crew
from .job import run_job
from .live import Stop

log = logging.getLogger("fullstop.worker")
_CANCEL_POLL_SECONDS = 0.5
_MOST_AT_ONCE = 200
# Time for interrupted jobs to settle their rows. Past it, the sweep does.
_LAST_WRITES_SECONDS = 10


class Worker:
    def __init__(self, service: Service, concurrency: int | None = None) -> None:
        self._service = service
        self._concurrency = service.settings.concurrency if concurrency is None else concurrency
        self.crew = Crew(service, self._concurrency)
        self._jobs: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def leased(self) -> AsyncIterator[None]:
        try:
            async with alongside(self.crew.lease.keep(), every(_CANCEL_POLL_SECONDS, self._drop_cancelled)):
                yield
        finally:
            await self.crew.lease.release()
            await self.crew.transport.close()

    @asynccontextmanager
    async def working(self, hurry: asyncio.Event) -> AsyncIterator[None]:
        async with self.leased(), alongside(self._service.queue.attend()):
            log.info("worker_started", extra={"fields": {"concurrency": self._concurrency}})
            try:
                async with alongside(every(0, self._take)):
                    yield
            finally:
                await self._drain(hurry)

    async def _take(self) -> None:
        lines = self.crew.lines
        await self.crew.lease.held()
        while (room := self._concurrency + lines.parked - len(self._jobs)) <= 0:
            lines.room.clear()
            await lines.room.wait()
        for delivery in await self._service.queue.take(min(room, _MOST_AT_ONCE)):
            self._jobs.add(asyncio.create_task(self._run(delivery)))

    async def _run(self, delivery: Delivery) -> None:
        try:
            await run_job(self.crew, delivery)
        except Exception as error:
            delivery.error = error
            if not isinstance(error, GenerationError) and delivery.run_id is None:
                log.exception("claim_failed", extra={"fields": {"job_id": delivery.job_id}})
        self._service.queue.finish(delivery)
        self._jobs.discard(asyncio.current_task())
        self.crew.lines.room.set()

    async def _drop_cancelled(self) -> None:
        """A run that was only swept keeps its call, whose answer still tells the true cost."""
        if live := self.crew.live:
            for run_id in await self._service.database.read(runs.with_status, list(live), ["cancelled"]):
                if run_id in live:
                    live[run_id].stop(Stop.CANCELLED)

    async def _drain(self, hurry: asyncio.Event) -> None:
        self.crew.draining = True
        if not self._jobs:
            return
        seconds = self._service.settings.drain_seconds
        log.info("draining", extra={"fields": {"jobs": len(self._jobs), "seconds": seconds}})
        waits = [asyncio.create_task(hurry.wait()), asyncio.create_task(asyncio.wait(set(self._jobs)))]
        await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        self.crew.shut_down = True
        for run in self.crew.live.values():
            run.stop(Stop.SHUTDOWN)
        await asyncio.wait(waits[1:], timeout=_LAST_WRITES_SECONDS)
        for wait in waits:
            wait.cancel()


async def work_one(service: Service, job_id: str) -> None:
    """One job from start to end, for a stock RQ worker."""
    worker = Worker(service, concurrency=0)
    try:
        async with worker.leased():
            await run_job(worker.crew, Delivery(job_id, clock.new_id()))
    finally:
        if service.hungry.is_set():
            await attempt(service.feed)
