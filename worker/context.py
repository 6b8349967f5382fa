"""What the jobs of one worker share: its lease, its group commits, its memory and its HTTP client."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fullstop.common.group_commit import GroupCommit
from fullstop.common.memory import Memory
from fullstop.limits.reserve import Answer, Reservation, reserve_calls
from fullstop.runs import prefixes, progress, proof, reuse
from fullstop.runs.claim import Claimed, claim
from fullstop.runtime import Runtime
from fullstop.store.database import Unavailable
from fullstop.store.tables.runs import Step
from fullstop.submissions import tending

from .lease import Lease
from .transport import Transport

T = TypeVar("T")
# With the process itself, these keep a worker well under 512 MB.
_REQUEST_BYTES = 96 * 2**20
_ANSWER_BYTES = 128 * 2**20
_DOWNLOADS_AT_ONCE = 2


class WorkerContext:
    def __init__(self, runtime: Runtime, concurrency: int) -> None:
        self.runtime = runtime
        self.lease = Lease(runtime, concurrency)
        # Two budgets, so that a paid answer never waits for requests that are yet to be sent.
        self.request_memory = Memory(_REQUEST_BYTES)
        self.transport = Transport(Memory(_ANSWER_BYTES))
        self.draining = False
        # The arms whose answers are news to the other workers.
        self.watched_arms: set[str] = set()

        # A stock RQ worker runs one job and ends, so it can tend no submission.
        self.has_collector = concurrency > 0
        # False only while the collector has just seen none, and no run that waits for one.
        self.has_submissions = True
        self.submission_is_due = asyncio.Event()
        self.downloads = asyncio.Semaphore(_DOWNLOADS_AT_ONCE)

        # These outwait an outage of the database, so that no paid answer is lost to one.
        database, settings, watch = runtime.database, runtime.settings, self.lease.writes.over
        self.claim = GroupCommit[tuple[str, str], Claimed | None](
            lambda jobs: watch("claim", database.write(claim, jobs, self.lease.worker_id)), retry_forever=True
        )
        self.find_answer = GroupCommit[list[str], Step | None](
            lambda asked: database.read(reuse.newest_answers, asked), retry_forever=True
        )
        self.reserve = GroupCommit[Reservation, Answer](
            lambda reservations: watch("call", database.write(reserve_calls, reservations, settings)),
            retry_forever=True,
        )
        self.record = GroupCommit(self._record, retry_forever=True)
        self.advise_caching = GroupCommit[prefixes.Sending, prefixes.Advice](
            lambda asked: database.write(prefixes.advise, asked), retry_forever=True
        )
        self.find_submitted = GroupCommit[list[str], str | None](
            lambda asked: database.read(tending.still_out, asked), retry_forever=True
        )
        self.is_proving = GroupCommit[str, bool](
            lambda batch_ids: database.read(proof.under_way, batch_ids), retry_forever=True
        )

    def expect_submissions(self) -> None:
        if not self.has_submissions:
            self.has_submissions = True
            self.submission_is_due.set()

    async def _record(self, entries: list[progress.Entry]) -> list[None]:
        runtime = self.runtime
        recording = runtime.database.write(progress.record, entries, runtime.settings.outage_seconds)
        jobs = await self.lease.writes.over("answer", recording)
        await runtime.queue.enqueue([job for job in jobs if job])
        return [None] * len(entries)

    async def despite_outages(self, work: Callable[[], Awaitable[T]]) -> T:
        """Try again while the database does not answer."""
        while True:
            try:
                return await work()
            except Unavailable:
                await asyncio.sleep(0.5)
