"""The limit on runs that have not ended."""

import time

from fullstop.errors import refusal
from fullstop.runs import reading
from fullstop.runs.request import RunRequest
from fullstop.runtime import Runtime

_RECOUNT_SECONDS = 10


class Backlog:
    """Counting on every request would cost more than admitting it, so the count is kept between recounts."""

    def __init__(self, runtime: Runtime) -> None:
        self._database = runtime.database
        self._limit = runtime.settings.max_queued
        self._count = 0
        self._counted_at = -float(_RECOUNT_SECONDS)

    async def refuse_excess(self, requests: list[RunRequest]) -> None:
        age = time.monotonic() - self._counted_at
        near = self._count + len(requests) > self._limit
        # Near the limit, a recount may take about a tenth of the time.
        if age > _RECOUNT_SECONDS or (near and age > self._limit / 1e6):
            self._count = await self._database.read(reading.live_count, self._limit)
            self._counted_at = time.monotonic()
        for request in requests:
            if self._count < self._limit:
                self._count += 1
            elif request.refusal is None:
                detail = f"{self._limit:,} runs are queued or running (FULLSTOP_MAX_QUEUED). Try again later."
                request.refusal = refusal("queue_full", detail)
