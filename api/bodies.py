"""Receiving a request's body. A large one waits in a file until there is memory to work on it."""

import asyncio
import codecs
import re

from fastapi import Request
from starlette.requests import ClientDisconnect

from fullstop.common import request_memory, sizes
from fullstop.common.spool import Spool
from fullstop.errors import Problem

_SILENCE_SECONDS = 60
_TINY = 4096
# A parsed value takes this much more memory than it does written.
_BYTES_PER_VALUE = 100
_STRING = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)
# The first byte of a character beyond U+FFFF, or the first half of its escape.
_WIDE = re.compile(rb"[\xf0-\xf4]|\\u[dD][89abAB]")


async def read_json_text(request: Request) -> bytes:
    body = (await read(request, sizes.BODY_BYTES, is_json=True)).removeprefix(codecs.BOM_UTF8)
    if (
        len(body) > sizes.WIDE_TEXT_BYTES
        and await asyncio.to_thread(_wide_bytes, body) > sizes.WIDE_TEXT_BYTES
    ):
        limit = sizes.WIDE_TEXT_BYTES >> 20
        raise Problem(413, "too_large", f"The body's texts that hold an emoji are over {limit} MiB together.")
    return body


def _wide_bytes(body: bytes) -> int:
    if body.isascii() and b"\\u" not in body:
        return 0
    spans = (string.span() for string in _STRING.finditer(body))
    return sum(end - start for start, end in spans if _WIDE.search(body, start, end))


async def read(request: Request, limit: int, is_json: bool = False) -> bytes:
    announced = int(request.headers.get("content-length", -1))
    if announced > limit:
        raise _too_large(limit)
    try:
        if 0 <= announced <= _TINY:
            return await request.body()
        with Spool() as spool:
            values = await _receive(request, spool, limit, is_json)
            await request_memory.make_room(request_memory.COPIES * spool.size + _BYTES_PER_VALUE * values)
            return spool.read()
    except ClientDisconnect:
        raise Problem(400, "bad_request", "The body was cut off.") from None
    except TimeoutError:
        raise Problem(400, "bad_request", f"No more of the body came for {_SILENCE_SECONDS} s.") from None
    except OSError as error:
        detail = f"The body could not be kept in a temporary file ({error.strerror}). Check the API's TMPDIR."
        raise Problem(503, "internal", detail) from None


async def _receive(request: Request, spool: Spool, limit: int, is_json: bool) -> int:
    """Gives the most JSON values that it can hold."""
    values, loop = 0, asyncio.get_running_loop()
    async with asyncio.timeout(_SILENCE_SECONDS) as silence:
        async for chunk in request.stream():
            if spool.size + len(chunk) > limit:
                raise _too_large(limit)
            if is_json and (values := values + sum(map(chunk.count, (b",", b"[", b"{")))) > sizes.JSON_VALUES:
                raise Problem(
                    413, "too_large", f"The body has over {sizes.JSON_VALUES:,} commas and brackets."
                )
            await spool.write(chunk)
            silence.reschedule(loop.time() + _SILENCE_SECONDS)
    return values


def _too_large(limit: int) -> Problem:
    return Problem(413, "too_large", f"The body is over the limit of {limit >> 20} MiB.")
