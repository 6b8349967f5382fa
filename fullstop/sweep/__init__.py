"""The sweep. Every process runs it, and each duty is a conditional write, so it needs no leader."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, bindparam, func, select

from fullstop.common import clock
from fullstop.common.background import alongside, every, whenever
from fullstop.ledger import label_sums
from fullstop.ledger.fold import HAS_DELTAS, fold_all
from fullstop.limits.release import ANY_WAITING
from fullstop.queues import Job
from fullstop.runs import feed, leases
from fullstop.runtime import Runtime
from fullstop.store.tables.rules import Reasoners
from fullstop.store.tx import Tx
from fullstop.sweep import rescue, schedules, tidy, waiting, webhooks

log = logging.getLogger(__name__)
_NOW = bindparam("now", type_=BigInteger)
_REASONERS = select(func.count()).select_from(Reasoners).scalar_subquery()


@dataclass
class _Duty:
    is_due: ColumnElement[Any]
    work: Callable[[], Awaitable[object]]
    wanted: asyncio.Event = field(default_factory=asyncio.Event)


class Sweep:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._lease = runtime.settings.lease_seconds
        self._contact_since = self._last_contact = time.monotonic()
        self._webhooks = webhooks.Webhooks(runtime)
        self._duties = [
            _Duty(rescue.OLDEST_QUEUED < _NOW - rescue.GRACE, lambda: rescue.enqueue_lost(runtime)),
            _Duty(leases.ANY_ORPHANS, self._expire),
            _Duty(ANY_WAITING, lambda: waiting.release_waiting(runtime), runtime.line_may_move),
            _Duty(feed.ANY_TO_FEED, lambda: feed.feed_batches(runtime), runtime.batch_has_room),
            _Duty(schedules.NEXT_TICK <= _NOW, lambda: schedules.fire_due(runtime)),
            _Duty(webhooks.NEXT_DUE <= _NOW, self._webhooks.send_due),
            _Duty(HAS_DELTAS, lambda: fold_all(runtime.database)),
            _Duty(label_sums.NEXT_DUE_AT <= _NOW, lambda: label_sums.sum_due(runtime.database)),
            _Duty(tidy.IS_DUE, lambda: runtime.database.write(tidy.tidy)),
            _Duty(bindparam("reasoners", type_=BigInteger) < _REASONERS, runtime.rules.learn_reasoners),
        ]
        # One cheap question says which duties have anything to do, so that an idle process stays idle.
        self._due = select(*(duty.is_due for duty in self._duties))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        # Each duty has its own task, so that a slow one delays no other.
        duties = (whenever(duty.wanted, duty.work) for duty in self._duties)
        async with self._webhooks.running(), alongside(every(min(1, self._lease / 6), self.check), *duties):
            yield

    async def check(self) -> None:
        reasoners = len(self._runtime.rules.reasoners)
        (due,) = await self._runtime.database.read(
            lambda tx: tx.execute(self._due, now=clock.now(), reasoners=reasoners)
        )
        now = time.monotonic()
        if now - self._last_contact > 0.7 * self._lease:
            self._contact_since = now
        self._last_contact = now
        for duty, is_due in zip(self._duties, due, strict=True):
            if is_due:
                duty.wanted.set()

    async def _expire(self) -> None:
        """An outage outlasts every lease, so live workers get a full lease to renew before any is judged."""
        database = self._runtime.database

        def expire(tx: Tx) -> tuple[list[Job], list[str]]:
            now = time.monotonic()
            unbroken = now - max(self._contact_since, database.failed_at) >= self._lease
            return (
                leases.expire(tx) if unbroken and now - self._last_contact < 0.7 * self._lease else ([], [])
            )

        while True:
            jobs, interrupted = await database.write(expire)
            await self._runtime.queue.enqueue(jobs)
            if interrupted:
                log.warning("runs_interrupted", extra={"fields": {"run_ids": interrupted}})
            if not jobs and not interrupted:
                return
