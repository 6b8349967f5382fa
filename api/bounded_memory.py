"""Keeping the API's memory bounded. A request gets a share, and gives it back before a slow client reads the answer."""

import ctypes
import gc
from contextlib import ExitStack, suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fullstop.common import request_memory
from fullstop.common.request_memory import Budgets, Share
from fullstop.common.spool import IN_MEMORY, Spool

_VERY_LARGE = 32 * 2**20


class BoundedMemory:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._budgets = Budgets()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        share = Share(self._budgets)
        request_memory.current.set(share)
        spool: Spool | None = None

        async def send_or_spool(message: Message) -> None:
            nonlocal spool
            if message.get("more_body"):
                share.release()  # A stream can take hours, and makes room again for each page.
            elif len(message.get("body", b"")) > IN_MEMORY:
                spool = cleanup.enter_context(Spool())
                return await spool.write(message["body"])
            await send(message)

        with ExitStack() as cleanup:
            try:
                await self._app(scope, receive, send_or_spool)
            finally:
                if share.is_large:
                    _free_leftovers(share.used)
                share.release()
            if spool:
                async for piece in spool.pieces():
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
                await send({"type": "http.response.body"})


def _free_leftovers(used: int) -> None:
    """A refusal's traceback holds the body in a cycle, and glibc keeps freed memory that the next body may not fit."""
    if used < _VERY_LARGE:
        gc.collect(1)
    else:
        gc.collect()
        with suppress(
            AttributeError
        ):  # Other C libraries have no such function, and give memory back by themselves.
            ctypes.CDLL(None).malloc_trim(0)
