"""A budget of bytes, so that work on large values slows down instead of filling the memory."""

import asyncio
from collections import deque
from typing import Self

# Work this small does not queue behind large work unless the budget is far overdrawn.
_SMALL = 512 * 2**10


class Memory:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._waiting: deque[tuple[Hold, int, asyncio.Future[None]]] = deque()

    def hold(self) -> "Hold":
        return Hold(self)

    async def take(self, hold: "Hold", size: int) -> None:
        """More than the whole budget is given when little else is held."""
        size = min(size, self.limit)
        passes = size <= _SMALL and self.used < self.limit * 1.25
        if passes or (not self._waiting and self.used + size <= self.limit):
            return hold.resize(size)
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.append((hold, size, turn))
        self.change(0)
        await turn

    def change(self, difference: int) -> None:
        self.used += difference
        while self._waiting:
            hold, size, turn = self._waiting[0]
            # Small work never stops, so a request for the whole budget cannot wait for all of it to end.
            if not turn.cancelled() and self.used + size > self.limit and self.used > self.limit // 8:
                return
            self._waiting.popleft()
            if not turn.cancelled():
                hold.size += size
                self.used += size
                turn.set_result(None)


class Hold:
    """One piece of work's share. It is given back when the block ends."""

    __slots__ = ("_memory", "size")

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.size = 0

    async def take(self, size: int) -> None:
        """Wait for room. Call it once, holding nothing of this budget, or two holders could wait for each other."""
        await self._memory.take(self, size)

    def resize(self, size: int) -> None:
        """Say what is really held now. It never waits, so it can overdraw the budget."""
        difference, self.size = size - self.size, size
        self._memory.change(difference)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)
