"""What the jobs of one worker share: its lease, its group commits, its lines and its HTTP client."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from fullstop.common.group_commit import GroupCommit
from fullstop.rules.plan import Plan
from fullstop.runtime import Runtime
from fullstop.store import calls
from fullstop.store.claim import Claimed, claim
from fullstop.store.pools import READ, WRITE
from fullstop.store.tx import Tx

from .lease import Lease
from .lines import Lines
from .transport import Transport

if TYPE_CHECKING:
    from .live import LiveRun

In = TypeVar("In")
Out = TypeVar("Out")


class WorkerContext:
    def __init__(self, runtime: Runtime, concurrency: int) -> None:
        self.runtime = runtime
        self.lease = Lease(runtime, concurrency)
        self.lines = Lines()
        self.transport = Transport()
        self.live: dict[str, LiveRun] = {}
        self.draining = self.shut_down = False
        # Runs that wait for a provider give up their place to new jobs, but calls stay within the limit.
        self.call_slots = asyncio.Semaphore(concurrency or 1)
        self.claim: GroupCommit[tuple[str, str], Claimed | None] = self._grouped(
            lambda tx, jobs: claim(tx, jobs, self.lease.worker_id)
        )
        self.open = self._grouped(calls.open_calls)
        self.record = self._grouped(calls.record)

    def _grouped(self, write: Callable[[Tx, list[In]], list[Out]]) -> GroupCommit[In, Out]:
        # Patient, so that a paid answer outwaits a database outage.
        return GroupCommit(lambda items: self.runtime.database.run(WRITE, write, items, retry_forever=True))

    async def read(self, work: Callable[..., Out], *args: Any) -> Out:
        return await self.runtime.database.run(READ, work, *args, retry_forever=True)

    async def plan(self, version: str) -> Plan:
        return self.runtime.cached_plan(version) or await self.read(self.runtime.load_plan, version)
