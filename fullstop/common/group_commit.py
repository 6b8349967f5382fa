"""Sharing one round trip among concurrent callers."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from fullstop.errors import Problem

In = TypeVar("In")
Out = TypeVar("Out")
_LARGEST = 500


class GroupCommit(Generic[In, Out]):
    """Whatever arrives while one group is in flight goes into the next. A lone caller waits for no timer."""

    def __init__(self, handle: Callable[[list[In]], Awaitable[Sequence[Out]]]) -> None:
        self._handle = handle
        self._waiting: list[tuple[In, asyncio.Future[Out]]] = []
        self._task: asyncio.Task[None] | None = None

    def __call__(self, item: In) -> asyncio.Future[Out]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Out] = loop.create_future()
        self._waiting.append((item, future))
        if self._task is None:
            self._task = loop.create_task(self._drain())
        return future

    async def _drain(self) -> None:
        try:
            while self._waiting:
                group, self._waiting = self._waiting[:_LARGEST], self._waiting[_LARGEST:]
                await self._send(group)
        finally:
            self._task = None

    async def _send(self, group: list[tuple[In, asyncio.Future[Out]]]) -> None:
        try:
            results = await self._handle([item for item, _ in group])
        except Exception as error:
            if len(group) > 1 and not isinstance(error, Problem):
                # One bad item must not fail its neighbours, so halve the group until it stands alone.
                await self._send(group[: len(group) // 2])
                await self._send(group[len(group) // 2 :])
                return
            for _, future in group:
                if not future.done():
                    future.set_exception(error)
            return
        for (_, future), result in zip(group, results, strict=True):
            if not future.done():
                future.set_result(result)

    async def idle(self) -> None:
        if self._task:
            await asyncio.shield(self._task)
