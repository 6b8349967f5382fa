"""A worker's duty to submissions: it gathers the lines that are ready, and looks at what is due."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from fullstop.common import clock
from fullstop.common.background import alongside, attempt, cancel_all, every, wait_for
from fullstop.common.group_commit import GroupCommit
from fullstop.limits import lines
from fullstop.providers.presets import Provider
from fullstop.store.pools import WRITE
from fullstop.store.tables.submissions import Submission, SubmissionKind, SubmissionState
from fullstop.store.tx import Tx
from fullstop.submissions import gathering, tending

from ..context import WorkerContext
from . import collect, gather
from .held import HeldSubmission

log = logging.getLogger("fullstop.worker")
_BUSY_SECONDS, _IDLE_SECONDS = 0.2, 1
_MOST_HELD = 200
# Each has a temporary file of up to 500 MB.
_MOST_GATHERED = 2


class Collector:
    def __init__(self, context: WorkerContext) -> None:
        self._context, self._database = context, context.runtime.database
        self._providers, self._worker_id = context.runtime.settings.providers, context.lease.worker_id
        self._held: dict[str, tuple[HeldSubmission, asyncio.Task[None]]] = {}
        self._may_hold_more = False
        self._let_go = GroupCommit[tuple[Submission, int], None](
            lambda tended: self._database.write(tending.let_go, tended, self._worker_id), retry_forever=True
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """What is broken off at the end is taken up by another worker, as after a crash."""
        try:
            async with alongside(every(0, self._round)):
                yield
        finally:
            await cancel_all([task for _, task in self._held.values()])

    def creating(self) -> set[asyncio.Task[None]]:
        """The tasks that are worth waiting for in a drain, since they may be about to learn a handle."""
        return {task for held, task in self._held.values() if held.is_creating}

    async def _round(self) -> None:
        context = self._context
        await wait_for(context.submission_is_due, _BUSY_SECONDS if context.has_submissions else _IDLE_SECONDS)
        context.submission_is_due.clear()
        await context.lease.held()
        is_due, queues, context.has_submissions = await self._database.read(_what_is_due)
        if context.draining:
            return
        if (is_due or self._may_hold_more) and (room := _MOST_HELD - len(self._held)) > 0:
            # One that is let go while this is asked may come back as it was before, so it is asked for again.
            busy, self._may_hold_more = set(self._held), False
            for row in await self._database.run(
                WRITE, tending.take_due, self._worker_id, room, retry_forever=True
            ):
                if row.id not in busy:
                    self._start(row, self._look)
                self._may_hold_more |= row.id not in self._held
        for queue in queues:
            await self._gather(queue)

    def _usable(self, name: str) -> Provider | None:
        provider = self._providers.get(name)
        return provider if provider and not provider.missing_setting() else None

    async def _look(self, held: HeldSubmission) -> None:
        if self._usable(held.row.provider):
            return await collect.look(held)
        held.note(f"A worker has no key or address for {held.row.provider}, so it could not look.")

    async def _gather(self, queue: str) -> None:
        name, _, model = lines.model_of(queue).partition("/")
        states = [held.row.state for held, _ in self._held.values()]
        if (provider := self._usable(name)) is None or states.count(
            SubmissionState.GATHERING
        ) >= _MOST_GATHERED:
            return
        row = Submission(
            id=clock.new_id(),
            kind=SubmissionKind.BATCH,
            state=SubmissionState.GATHERING,
            provider=name,
            model=model,
            queue=queue,
            worker_id=self._worker_id,
        )
        limit = provider.batch_queued_tokens
        if room := await self._database.run(WRITE, gathering.start, row, limit, retry_forever=True):
            self._start(row, lambda held: gather.gather(held, room))

    def _start(self, row: Submission, work: Callable[[HeldSubmission], Awaitable[None]]) -> None:
        provider = self._providers.get(row.provider) or Provider(name=row.provider, env="")
        held = HeldSubmission(self._context, row, provider)
        self._held[row.id] = held, asyncio.create_task(self._tend(held, work))

    async def _tend(self, held: HeldSubmission, work: Callable[[HeldSubmission], Awaitable[None]]) -> None:
        row, before = held.row, held.row.state
        try:
            await attempt(lambda: work(held))
            await self._let_go((row, collect.next_look(row, clock.now())))
        finally:
            del self._held[row.id]
        if row.state is not before:
            self._context.runtime.batch_has_room.set()
            self._context.runtime.line_may_move.set()
            if row.kind is SubmissionKind.BATCH:
                # The row's message is left out, since a provider's error can quote a prompt.
                fields = {"id": row.id, "model": row.model, "state": row.state, "lines": row.lines}
                log.info("submission", extra={"fields": fields | {"provider_id": row.handle}})


def _what_is_due(tx: Tx) -> tuple[bool, list[str], bool]:
    """Whether a submission is due, the lines that can be gathered, and whether there is any such work at all."""
    is_due, any_unfinished = tending.any_due(tx)
    queues, any_waiting = gathering.ready_queues(tx)
    return is_due, queues, any_unfinished or any_waiting
