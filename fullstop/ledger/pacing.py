"""Long loops stop often, so that the process answers its other requests meanwhile."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from sqlalchemy.util import await_

from fullstop.store.tx import Tx

T = TypeVar("T")
# A request needs about ten turns of the event loop, and may wait for one part at each.
_PART = 200


def parts(items: Iterable[T], size: int = _PART) -> Iterator[list[T]]:
    remaining = iter(items)
    while part := list(islice(remaining, size)):
        yield part


async def in_turns(items: Iterable[T], size: int = _PART) -> AsyncIterator[list[T]]:
    for part in parts(items, size):
        yield part
        await asyncio.sleep(0)
        _let_threads_run()


def paced(tx: Tx, items: Iterable[T], size: int = _PART) -> Iterator[T]:
    """The same inside a store function, which runs on the event loop for PostgreSQL and on a thread for SQLite."""
    for number, item in enumerate(items, 1):
        yield item
        if number % size:
            continue
        if tx.postgres:
            await_(asyncio.sleep(0))
        else:
            _let_threads_run()


def _let_threads_run() -> None:
    """A thread that lets go of the interpreter's lock for only an instant gets it back, and starves the others."""
    time.sleep(0.00005)
