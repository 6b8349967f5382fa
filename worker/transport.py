"""Sending a request and collecting its response. It never retries and never follows a redirect."""

import asyncio
import codecs
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime

import aiohttp
import httpx
from pydantic_core import to_json

from fullstop.common import sizes
from fullstop.common.http_client import HttpClient
from fullstop.common.memory import Hold, Memory
from fullstop.rules.plan import ArmPlan
from fullstop.rules.prompts import Prompt

from . import allowances, wires
from .completion import Completion
from .connections import note_failure
from .google_tokens import GoogleTokens
from .response import read_bytes, read_events
from .wires.streams import Events

_HEADERS = {"content-type": "application/json", "accept-encoding": "identity", "user-agent": "fullstop"}
_ID_HEADERS = (
    *("x-generation-id", "x-request-id", "request-id"),
    *("mistral-correlation-id", "x-ds-trace-id", "apim-request-id"),
)
_CHUNK = 16 * 2**10
_PIECE = 128 * 2**10
_SMALL_ANSWER = 128 * 2**10
_USUAL_LARGE_ANSWER = 6 * 2**20
# An answer is held as bytes, as text, as parsed and as decoded.
_ANSWER_COPIES = 4
Untimed = Callable[[Awaitable[None]], Awaitable[None]]


class Transport:
    def __init__(self, answer_memory: Memory) -> None:
        self.answer_memory = answer_memory
        self.client = HttpClient()
        self.google = GoogleTokens()

    async def prepare(self, arm: ArmPlan, prompt: Prompt, request: wires.Request, memory: Hold) -> "Exchange":
        """Whatever is wrong with the request is raised here, before its usage row is opened."""
        path, body, headers = request
        content = to_json(body)
        memory.resize(max(memory.size, len(content)))
        await self.google.token(arm)
        # After the upload only the prompt's text is still held, for the guard.
        upload = _Upload(content, memory, sum(map(len, prompt.texts())))
        return Exchange(self, arm, arm.provider.url(path), headers, upload)

    async def close(self) -> None:
        await self.client.aclose()


class _Upload:
    """A request's body. A large one is sent in pieces and then let go, since the answer may take minutes."""

    def __init__(self, content: bytes, memory: Hold, left_after: int) -> None:
        self.size = len(content)
        self._content, self._memory, self._left_after = content, memory, left_after

    def content(self) -> bytes | AsyncIterator[bytes]:
        self._memory.resize(self.size + self._left_after)
        return self._content if self.size <= _PIECE else self._pieces()

    async def _pieces(self) -> AsyncIterator[bytes]:
        for start in range(0, self.size, _PIECE):
            yield self._content[start : start + _PIECE]
        self.let_go()

    def let_go(self) -> None:
        self._content = b""
        self._memory.resize(self._left_after)


class Exchange:
    """Fills a Completion. After `send`, however that ended, `read` makes the most of what arrived.

    Use it in a `with` block that lasts until the answer is stored, which gives its memory back.
    """

    def __init__(
        self, transport: Transport, arm: ArmPlan, url: httpx.URL, headers: dict[str, str], upload: _Upload
    ) -> None:
        self.completion = Completion()
        self.started = False
        self._transport, self._arm, self._wire = transport, arm, wires.named(arm.wire)
        self._url, self._headers, self._upload = url, headers, upload
        self._memory = transport.answer_memory.hold()
        self._chunks: list[bytes] = []
        self._events: Events | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.completion, self._events = Completion(), None
        self._upload.let_go()
        self._memory.resize(0)

    async def send(self, untimed: Untimed) -> None:
        """`untimed` is given each wait for memory, which must not count against the call."""
        completion = self.completion
        try:
            # Asked for again now, since a token can expire while the call is being opened.
            completion.token = await self._transport.google.token(self._arm)
            headers = _HEADERS | self._headers | self._arm.provider.request_headers(completion.token)
            headers["content-length"] = str(self._upload.size)
            posted = self._transport.client.post_once(self._url, headers, self._upload.content())
            self.started = True
            async with posted as response:
                await self._collect(response, untimed)
        except Exception as error:
            note_failure(completion, error, self._url, self.started)

    async def _collect(self, response: aiohttp.ClientResponse, untimed: Untimed) -> None:
        completion, headers = self.completion, _headers_of(response)
        completion.status = response.status
        completion.request_id = next((headers[name] for name in _ID_HEADERS if name in headers), None)
        completion.retry_after = _retry_after(headers)
        completion.allowances = allowances.nearly_spent(headers)
        size = 0
        async for chunk in response.content.iter_chunked(_CHUNK):
            if (size := size + len(chunk)) > sizes.RESPONSE_BYTES:
                self._chunks.clear()
                return completion.break_off(
                    "too_large", f"the response is over {sizes.RESPONSE_BYTES >> 20} MiB"
                )
            if self._events is None and not self._chunks:
                if not (chunk := chunk.removeprefix(codecs.BOM_UTF8).lstrip()):
                    continue
                # Servers answer in either form whatever was asked, so the body itself decides.
                if 200 <= response.status < 300 and _starts_an_event(chunk):
                    self._events = Events(self._wire.Stream(self._arm.provider))
            # A stream of text is many times its text, and is bounded by the cap.
            if size > _SMALL_ANSWER and (self._events is None or self._arm.images_asked):
                await self._make_room(size, headers.get("content-length", ""), untimed)
            if self._events is None:
                self._chunks.append(chunk)
            else:
                self._events.feed(chunk)
                if self._events.stream.closed:
                    return
                await asyncio.sleep(0)  # A fast stream must not keep the loop to itself.

    async def _make_room(self, size: int, announced: str, untimed: Untimed) -> None:
        """Until there is room the answer stays with the provider, since nothing more is read."""
        if not self._memory.size:
            expected = int(announced) if announced.isdecimal() else _USUAL_LARGE_ANSWER
            await untimed(self._memory.take(_ANSWER_COPIES * expected))
        self._memory.resize(max(self._memory.size, _ANSWER_COPIES * size))

    async def read(self) -> Completion:
        if self._memory.size:
            await asyncio.to_thread(self._read)
        else:
            self._read()
        return self.completion

    def _read(self) -> None:
        if self._events:
            read_events(self._events, self._arm, self.completion)
        else:
            raw, self._chunks = b"".join(self._chunks), []
            read_bytes(raw, self._arm, self.completion)


def _headers_of(response: aiohttp.ClientResponse) -> dict[str, str]:
    return {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in response.raw_headers}


def _starts_an_event(chunk: bytes) -> bool:
    """True for the first letter of `data`, `event`, `id` or `retry`, or the colon of a comment. No JSON starts so."""
    return chunk.startswith((b"d", b"e", b"i", b"r", b":"))


def _retry_after(headers: dict[str, str]) -> float | None:
    """Milliseconds win, unless they are 0: Azure sends that beside a wait of 1 s."""
    waits = {}
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if name in headers:
            try:
                waits[name] = float(headers[name]) / per_second
            except ValueError:
                with suppress(ValueError, TypeError, OverflowError):
                    waits[name] = parsedate_to_datetime(headers[name]).timestamp() - time.time()
    found = [max(wait, 0) for wait in waits.values() if math.isfinite(wait)]
    return next((wait for wait in found if wait), 0) if found else None
