"""The worker's loop: take jobs while there is room, watch the runs it holds, and drain at the end."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fullstop.common import clock
from fullstop.common.background import alongside, attempt, every
from fullstop.errors import GenerationError
from fullstop.queues import TakenJob
from fullstop.runs import fairness, leases, reading
from fullstop.runs.feed import feed_batches
from fullstop.runtime import Runtime
from fullstop.store.tables.runs import RunStatus

from .context import WorkerContext
from .job import run_job
from .live import LiveRun, Stop
from .submissions.collector import Collector

log = logging.getLogger("fullstop.worker")
_CANCEL_POLL_SECONDS = 0.5
_FAIRNESS_SECONDS = 0.25
_MOST_AT_ONCE = 200
# Time for interrupted jobs to settle their rows. Past it, the sweep does.
_LAST_WRITES_SECONDS = 10


class Worker:
    def __init__(self, runtime: Runtime, concurrency: int | None = None) -> None:
        self._runtime = runtime
        self._concurrency = runtime.settings.concurrency if concurrency is None else concurrency
        # Places beyond the concurrency, for providers that hold next to none, so that a slow one blocks no other.
        self._spare_places = max(self._concurrency // 10, 1)
        self.context = WorkerContext(runtime, self._concurrency)
        self._collector = Collector(self.context)
        self.live: dict[str, LiveRun] = {}  # By claim.
        self._jobs: dict[asyncio.Task[None], str] = {}  # With each one's job id.
        self._has_room = asyncio.Event()
        self._is_behind = False  # True if the queue may hold jobs that there is no room for.
        self._out_of_turn: deque[str] = deque()
        self._last_rule = ""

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
        async with self.leased(), alongside(self._runtime.queue.attend()), self._collector.running():
            log.info("worker_started", extra={"fields": {"concurrency": self._concurrency}})
            try:
                async with alongside(
                    every(0, self._take),
                    every(_FAIRNESS_SECONDS, self._look_past_the_queue),
                    every(self.context.lease.seconds / 2, self._drop_strays),
                ):
                    try:
                        yield
                    finally:
                        self.context.draining = True  # No call starts from here on.
            finally:
                await self._drain(hurry)

    async def _take(self) -> None:
        await self.context.lease.held()
        while (room := min(self._concurrency - len(self._jobs), _MOST_AT_ONCE)) <= 0:
            self._is_behind = True
            self._has_room.clear()
            await self._has_room.wait()
        if ids := [self._out_of_turn.popleft() for _ in range(min(room, len(self._out_of_turn)))]:
            return self._start(await self._runtime.queue.take_these(ids))
        taken = await self._runtime.queue.take(room)
        self._is_behind |= len(taken) == room
        self._start(taken)

    async def _look_past_the_queue(self) -> None:
        if not self._is_behind:
            return self._out_of_turn.clear()
        by_rule = Counter(run.row.rule_id for run in self.live.values())
        due = await self._runtime.database.read(fairness.due, by_rule, self._concurrency, self._last_rule)
        self._last_rule, self._is_behind = due.last_rule, len(self._jobs) >= self._concurrency
        taken = set(self._jobs.values())
        candidates = [job for job in due.jobs if job.job_id not in taken]
        spare = self._for_spare_places(candidates) if self._is_behind else []
        self._out_of_turn = deque(job.job_id for job in candidates if job.job_id not in spare)
        if spare:
            self._start(await self._runtime.queue.take_these(spare))

    def _for_spare_places(self, candidates: list[fairness.Candidate]) -> list[str]:
        by_provider = Counter(run.provider for run in self.live.values())
        # A job that has yet to make a call could be any provider's.
        unknown = len(self._jobs) - len(self.live) + by_provider[None]
        chosen: list[str] = []
        for job_id, provider in candidates:
            has_room = len(self._jobs) + len(chosen) < self._concurrency + self._spare_places
            if has_room and by_provider[provider] + unknown < self._spare_places:
                by_provider[provider] += 1
                chosen.append(job_id)
        return chosen

    def _start(self, jobs: list[TakenJob]) -> None:
        for job in jobs:
            self._jobs[asyncio.create_task(self._run(job))] = job.job_id

    async def _run(self, job: TakenJob) -> None:
        try:
            await run_job(self.context, job, self.live)
        except Exception as error:
            job.error = error
            if not isinstance(error, GenerationError):
                log.exception("job_failed", extra={"fields": {"job_id": job.job_id}})
        self._runtime.queue.finish(job)
        del self._jobs[asyncio.current_task()]  # type: ignore[arg-type]
        self._has_room.set()

    async def _drop_cancelled(self) -> None:
        """A run that was only swept keeps its call, whose answer is still worth having."""
        if runs := {run.id: run for run in self.live.values()}:
            for run_id in await self._runtime.database.read(
                reading.with_status, list(runs), [RunStatus.CANCELLED]
            ):
                runs[run_id].stop(Stop.CANCELLED)

    async def _drop_strays(self) -> None:
        """A job that could record nothing would leave its run live for as long as this worker's lease."""
        database, worker_id = self._runtime.database, self.context.lease.worker_id
        held = await database.read(leases.held_by, worker_id)
        busy = set(self._jobs.values())
        if strays := [run_id for job_id, run_id in held if job_id not in busy]:
            jobs, _ = await database.write(
                leases.drop, worker_id, strays, lambda job_id: job_id in list(self._jobs.values())
            )
            await self._runtime.queue.enqueue(jobs)

    async def _drain(self, hurry: asyncio.Event) -> None:
        """Each job hands its run back as soon as it has no call in flight."""
        if not (busy := {*self._jobs, *self._collector.creating()}):
            return
        seconds = self._runtime.settings.drain_seconds
        log.info("draining", extra={"fields": {"jobs": len(self._jobs), "seconds": seconds}})
        waits = [asyncio.create_task(hurry.wait()), asyncio.create_task(asyncio.wait(busy))]
        await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        for run in self.live.values():
            run.stop(Stop.SHUTDOWN)
        await asyncio.wait(waits[1:], timeout=_LAST_WRITES_SECONDS)
        for wait in waits:
            wait.cancel()


async def work_one(runtime: Runtime, job_id: str) -> None:
    """One job from start to end, for a stock RQ worker."""
    worker = Worker(runtime, concurrency=0)
    try:
        async with worker.leased():
            await run_job(worker.context, TakenJob(job_id, clock.new_id()), worker.live)
    finally:
        if runtime.batch_has_room.is_set():
            await attempt(lambda: feed_batches(runtime))
