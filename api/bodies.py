"""Receiving a request's body. A large one waits in a file until there is memory to work on it."""

import asyncio
import codecs
import re
from collections import Counter

from fastapi import Request
from starlette.requests import ClientDisconnect

from fullstop.common import request_memory, sizes
from fullstop.common.spool import Spool
from fullstop.errors import Problem

_SILENCE_SECONDS = 60
_TINY = 4096
# What a body takes once parsed, beyond its bytes. An object takes twice what another value does.
_BYTES_PER_MARK = {b",": 100, b"[": 100, b"{": 200}
# One emoji makes Python keep four bytes for each character of its text, and such a text is copied more often.
_BYTES_PER_WIDE_BYTE = 12
_STRING = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)
# The first byte of a character beyond U+FFFF, or the first half of its escape.
_WIDE = re.compile(rb"[\xf0-\xf4]|\\u[dD][89abAB]")


async def read_json_text(request: Request) -> bytes:
    if 0 <= int(request.headers.get("content-length", -1)) <= _TINY:
        return (await read(request, _TINY)).removeprefix(codecs.BOM_UTF8)
    marks: Counter[bytes] = Counter()
    body = (await read(request, sizes.BODY_BYTES, marks)).removeprefix(codecs.BOM_UTF8)
    room = sizes.PARSED_BYTES - len(body) - _parsed_bytes(marks)
    if room < 0:
        raise Problem(413, "too_large", "The body has too many commas and brackets for its size. Split it.")
    most = room // _BYTES_PER_WIDE_BYTE
    if len(body) > most and await asyncio.to_thread(_wide_bytes, body) > most:
        raise Problem(
            413, "too_large", f"The body has over {most >> 20} MiB in texts that hold an emoji. Split it."
        )
    return body


def _parsed_bytes(marks: Counter[bytes] | None) -> int:
    return sum(_BYTES_PER_MARK[mark] * count for mark, count in (marks or {}).items())


def _wide_bytes(body: bytes) -> int:
    if body.isascii() and b"\\u" not in body:
        return 0
    spans = (string.span() for string in _STRING.finditer(body))
    return sum(end - start for start, end in spans if _WIDE.search(body, start, end))


async def read(request: Request, limit: int, marks: Counter[bytes] | None = None) -> bytes:
    """For JSON, `marks` counts the commas and brackets."""
    announced = int(request.headers.get("content-length", -1))
    if announced > limit:
        raise _too_large(limit)
    try:
        if 0 <= announced <= _TINY:
            return await request.body()
        with Spool() as spool:
            await _receive(request, spool, limit, marks)
            await request_memory.make_room(request_memory.COPIES * spool.size + _parsed_bytes(marks))
            return spool.read()
    except ClientDisconnect:
        raise Problem(400, "bad_request", "The body was cut off.") from None
    except TimeoutError:
        raise Problem(400, "bad_request", f"No more of the body came for {_SILENCE_SECONDS} s.") from None
    except OSError as error:
        detail = f"The body could not be kept in a temporary file ({error.strerror}). Check the API's TMPDIR."
        raise Problem(503, "internal", detail) from None


async def _receive(request: Request, spool: Spool, limit: int, marks: Counter[bytes] | None) -> None:
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(_SILENCE_SECONDS) as silence:
        async for chunk in request.stream():
            if spool.size + len(chunk) > limit:
                raise _too_large(limit)
            if marks is not None:
                marks.update({mark: chunk.count(mark) for mark in _BYTES_PER_MARK})
                if marks.total() > sizes.JSON_VALUES:
                    detail = f"The body has over {sizes.JSON_VALUES:,} commas and brackets."
                    raise Problem(413, "too_large", detail)
            await spool.write(chunk)
            silence.reschedule(loop.time() + _SILENCE_SECONDS)


def _too_large(limit: int) -> Problem:
    return Problem(413, "too_large", f"The body is over the limit of {limit >> 20} MiB.")
