"""Lines of runs waiting for a turn or for budget. Only the head of a line asks the database."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

_MOST_PARKED = 5000


class Line:
    def __init__(self) -> None:
        self.head = asyncio.Lock()
        self.may_move = asyncio.Event()


class Lines:
    def __init__(self) -> None:
        # Keyed by gate and by how often the run has been turned away, so that a retry need not go to the back.
        self._lines: WeakValueDictionary[tuple[str, int], Line] = WeakValueDictionary()
        self._parked = 0
        self.room = asyncio.Event()

    def line(self, name: str, tries: int) -> Line:
        return self._lines.setdefault((name, tries), Line())

    def busy(self, names: tuple[str, ...], tries: int) -> str | None:
        for name in names if self._lines else ():
            if (line := self._lines.get((name, tries))) and line.head.locked():
                return name
        return None

    def nudge(self) -> None:
        """A call has been settled, which frees a turn and usually some budget."""
        for line in self._lines.values() if self._lines else ():
            line.may_move.set()

    @property
    def parked(self) -> int:
        return min(self._parked, _MOST_PARKED)

    @contextmanager
    def parking(self) -> Iterator[None]:
        """Let the worker take another job meanwhile, so that a slow provider starves no other."""
        self._parked += 1
        self.room.set()
        try:
            yield
        finally:
            self._parked -= 1
