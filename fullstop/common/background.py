"""Tasks that live as long as a block."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

from fullstop.errors import Problem

log = logging.getLogger(__name__)


@asynccontextmanager
async def alongside(*duties: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(duty) for duty in duties]
    try:
        yield
    finally:
        await cancel_all(tasks)


async def cancel_all(tasks: Collection[asyncio.Task[None]]) -> None:
    """A library's own time limit can lose a cancellation, so it is repeated, for five seconds at most."""
    for _ in range(20):
        if not (running := [task for task in tasks if task.cancel()]):
            return
        await asyncio.wait(running, timeout=0.25)


async def attempt(duty: Callable[[], Awaitable[object]]) -> None:
    """A duty that fails is logged and left for its next turn."""
    try:
        await duty()
    except Exception as error:
        is_outage = isinstance(error, Problem) and error.status == 503
        if not is_outage:
            log.exception("duty_failed")


async def every(seconds: float, duty: Callable[[], Awaitable[object]]) -> None:
    while True:
        await attempt(duty)
        await asyncio.sleep(seconds)


async def whenever(wanted: asyncio.Event, duty: Callable[[], Awaitable[object]]) -> None:
    while True:
        await wanted.wait()
        wanted.clear()
        await attempt(duty)


async def wait_for(event: asyncio.Event, seconds: float | None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
