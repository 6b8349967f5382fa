"""An API request's share of its process's memory. Outside a request these functions do nothing.

A request waits for room at most once in each budget, and never for the small one after the large one, so two
requests cannot wait for each other.
"""

import asyncio
from contextvars import ContextVar

from fullstop.common import sizes
from fullstop.common.memory import Hold, Memory

# A value is held as received or stored, as parsed, and as written out again.
COPIES = 4
_FREE = 64 * 2**10
_SMALL = 2 * 2**20
# What is read from the database comes piece by piece, so its first large piece makes room for a whole page.
_PAGE = COPIES * sizes.PAGE_BYTES


class Budgets:
    """Two, so that a small request never waits behind large ones."""

    def __init__(self) -> None:
        self.small = Memory(32 * 2**20)
        self.large = Memory(128 * 2**20)


class Share:
    __slots__ = ("_budgets", "_hold", "_turn", "is_large", "used")

    def __init__(self, budgets: Budgets) -> None:
        self._budgets = budgets
        self._hold: Hold | None = None
        self._turn = asyncio.Lock()  # One request can run several tasks.
        self.is_large = False
        self.used = 0

    async def add(self, size: int, more_may_follow: bool) -> None:
        self.used += size
        if self.used <= _FREE:
            return
        async with self._turn:
            if self._hold and self.is_large:
                self._hold.resize(max(self._hold.size, size))
            elif self.used > _SMALL:
                await self._take(self._budgets.large, max(self.used, _PAGE if more_may_follow else 0))
                self.is_large = True
            elif self._hold:
                self._hold.resize(self.used)
            else:
                await self._take(self._budgets.small, self.used)

    async def _take(self, budget: Memory, size: int) -> None:
        if self._hold:
            self._hold.resize(0)
        self._hold = hold = budget.hold()
        try:
            await hold.take(size)
        finally:
            # It may have been released while this waited.
            hold.resize(size if self._hold is hold else 0)

    def release(self) -> None:
        if self._hold:
            self._hold.resize(0)
        self._hold, self.is_large, self.used = None, False, 0


current: ContextVar[Share | None] = ContextVar("request_memory", default=None)


async def make_room(size: int) -> None:
    """Wait until `size` more bytes may be used."""
    if share := current.get():
        await share.add(size, more_may_follow=False)


async def make_room_to_read(stored_size: int) -> None:
    if share := current.get():
        await share.add(COPIES * stored_size, more_may_follow=True)


async def make_room_for_a_page() -> None:
    """After it the request waits no more, so it may then take a lock that other requests want."""
    await make_room_to_read(sizes.PAGE_BYTES)


def release() -> None:
    if share := current.get():
        share.release()
