"""The sweep. Every process runs it, and each duty is a conditional write, so it needs no leader."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fullstop.common import clock
from fullstop.common.background import alongside, every, whenever
from fullstop.runtime import Runtime
from fullstop.store import batches, leases
from fullstop.store.admit import IDEMPOTENCY_LIFE
from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx
from fullstop.sweep import rescue, schedules
from fullstop.sweep.webhooks import Webhooks

log = logging.getLogger(__name__)
_STALE_WORKERS = "workers WHERE lease_until < DATABASE_NOW - 600000000"
_STALE_REQUESTS = "requests WHERE created_at < :expired"
# One cheap question a tick says which duties have anything to do, so that an idle process stays idle.
_DUE = f"""SELECT
    (SELECT min(enqueued_at) FROM markers WHERE state = 'queued') < :late AS rescue,
    EXISTS ({leases.ORPHANS}) AS expire,
    (SELECT min(next_run_at) FROM rules WHERE next_run_at IS NOT NULL) <= :now AS schedules,
    (SELECT min(due_at) FROM deliveries) <= :now AS webhooks,
    EXISTS ({batches.ACTIVE} AND paused IS NULL AND queued > 0) AS feed,
    (SELECT min(id) FROM deltas) IS NOT NULL AS fold,
    (SELECT min(created_at) FROM requests) < :expired OR EXISTS (SELECT 1 FROM {_STALE_WORKERS}) AS tidy,
    (SELECT count(*) FROM reasoners) AS reasoners"""


class Sweep:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._lease = runtime.settings.lease_seconds
        self._contact_since = self._last_contact = time.monotonic()
        self._reasoners = 0
        self._webhooks = Webhooks(runtime)
        self._duties = {
            "rescue": lambda: rescue.enqueue_lost(runtime),
            "expire": self._expire,
            "schedules": lambda: schedules.fire_due(runtime),
            "webhooks": self._webhooks.send_due,
            "feed": runtime.feed,
            "fold": runtime.fold,
            "tidy": lambda: runtime.database.write(_tidy),
        }
        self._wanted = {name: asyncio.Event() for name in self._duties} | {"feed": runtime.batch_has_room}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        # Each duty has its own task, so that a slow one delays no other.
        duties = (whenever(self._wanted[name], duty) for name, duty in self._duties.items())
        async with self._webhooks.running(), alongside(every(min(1, self._lease / 6), self._tick), *duties):
            yield

    async def _tick(self) -> None:
        found = await self._runtime.database.read(due)
        now = time.monotonic()
        if now - self._last_contact > 0.7 * self._lease:
            self._contact_since = now
        self._last_contact = now
        for name, wanted in self._wanted.items():
            if found[name]:
                wanted.set()
        if found["reasoners"] != self._reasoners:
            await self._runtime.learn_reasoners()
            self._reasoners = found["reasoners"]

    async def _expire(self) -> None:
        """An outage outlasts every lease. Live workers get a full lease to renew before any is judged."""
        database = self._runtime.database

        def expire(tx: Tx) -> list[str]:
            now = time.monotonic()
            unbroken = now - max(self._contact_since, database.failed_at) >= self._lease
            return leases.expire(tx) if unbroken and now - self._last_contact < 0.7 * self._lease else []

        while lost := await database.write(expire):
            log.warning("runs_interrupted", extra={"fields": {"run_ids": lost}})


def due(tx: Tx) -> Row:
    now = clock.now()
    return tx.text_rows(_DUE, now=now, late=now - rescue.GRACE, expired=now - IDEMPOTENCY_LIFE)[0]


def _tidy(tx: Tx) -> None:
    tx.text_run(f"DELETE FROM {_STALE_WORKERS}")
    oldest = f"SELECT id FROM {_STALE_REQUESTS} LIMIT 5000 FOR UPDATE SKIP LOCKED"
    tx.text_run(f"DELETE FROM requests WHERE id IN ({oldest})", expired=clock.now() - IDEMPOTENCY_LIFE)
