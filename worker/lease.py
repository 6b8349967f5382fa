"""The worker's lease. While it is renewed, the worker's runs are its own, however long a call takes."""

import asyncio
import time

from fullstop.common import clock
from fullstop.common.background import attempt
from fullstop.runs import leases
from fullstop.runtime import Runtime
from fullstop.store.pools import LEASE

from .write_watch import WriteWatch


class Lease:
    def __init__(self, runtime: Runtime, concurrency: int) -> None:
        self.worker_id = clock.new_id()
        self.seconds = runtime.settings.lease_seconds
        self.writes = WriteWatch()
        self._database = runtime.database
        self._concurrency = concurrency
        self._good_until = 0.0
        self._renewed = asyncio.Event()

    async def keep(self) -> None:
        while True:
            await attempt(self._renew)
            await asyncio.sleep(self.seconds / 4)

    async def _renew(self) -> None:
        asked, trouble = time.monotonic(), self.writes.trouble(self.seconds / 3)
        await self._database.run(
            LEASE, leases.renew, self.worker_id, self._concurrency, self.seconds, trouble, retry_forever=True
        )
        self._good_until = asked + self.seconds
        self._renewed.set()

    async def held(self) -> None:
        """Wait out a lapse, so that no run is claimed only to be swept at once."""
        while time.monotonic() > self._good_until:
            self._renewed.clear()
            await self._renewed.wait()

    async def release(self) -> None:
        await attempt(lambda: self._database.run(LEASE, leases.release, self.worker_id))
