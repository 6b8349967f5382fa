"""Noticing that the worker cannot store. Its lease carries the news to `/readyz` and `doctor`."""

import time
from collections.abc import Awaitable
from typing import TypeVar

from fullstop.store.database import Unavailable

T = TypeVar("T")


class WriteWatch:
    def __init__(self) -> None:
        # For each kind of write: since when none has succeeded, and what is known of why.
        self._unfinished: dict[str, tuple[float, str]] = {}

    async def over(self, kind: str, write: Awaitable[T]) -> T:
        since, _ = self._unfinished.setdefault(kind, (time.monotonic(), "the write does not finish"))
        try:
            result = await write
        except Exception as error:
            # Other errors can quote what was being stored.
            reason = error.reason if isinstance(error, Unavailable) else type(error).__name__
            self._unfinished[kind] = (since, reason)
            raise
        self._unfinished.pop(kind, None)
        return result

    def trouble(self, seconds: float) -> str:
        """Empty unless some kind of write has not succeeded for this long."""
        now = time.monotonic()
        for kind, (since, reason) in self._unfinished.items():
            if now - since > seconds:
                return f"it has stored no {kind} for {now - since:.0f} s ({reason[:200]})"
        return ""
