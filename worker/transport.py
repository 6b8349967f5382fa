"""Sending a request and collecting its response. It never retries and never follows a redirect."""

import asyncio
import math
import time
from contextlib import aclosing, suppress
from email.utils import parsedate_to_datetime

import aiohttp
import httpx
from httpx_aiohttp import HttpxAiohttpClient
from pydantic_core import to_json

from fullstop.common import sizes
from fullstop.rules.plan import ArmPlan
from fullstop.rules.prompts import Prompt

from . import wires
from .completion import Completion
from .google_tokens import GoogleTokens
from .response import read_bytes, read_events
from .wires.streams import Events

# Only connecting has its own limit. The step's time is one total deadline, which no byte extends.
_TIMEOUT = {"timeout": httpx.Timeout(None, connect=10).as_dict()}
# A connection that the server is just closing makes a call `unknown`, so idle ones are dropped early.
_LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=2)
_HEADERS = {"content-type": "application/json", "accept-encoding": "identity", "user-agent": "fullstop"}
_ID_HEADERS = (
    *("x-request-id", "request-id", "x-generation-id"),
    *("mistral-correlation-id", "x-ds-trace-id", "apim-request-id"),
)
_READ_ON_A_THREAD = 2**20


class Transport:
    def __init__(self) -> None:
        # Passing `transport=` to a plain client would drop HTTPS_PROXY. This client keeps it.
        self.client = HttpxAiohttpClient(limits=_LIMITS)
        self.google = GoogleTokens()

    async def prepare(self, arm: ArmPlan, prompt: Prompt, cap: int | None) -> "Exchange":
        """Build the request. Whatever is wrong with it is raised here, before its usage row is opened."""
        path, body, headers = wires.request(arm, prompt, cap)
        await self.google.token(arm)
        content = to_json(body)
        return Exchange(self, arm, arm.provider.url(path), headers, content)

    async def close(self) -> None:
        await self.client.aclose()


class Exchange:
    """Fills a Completion. After `send`, however that ended, `read` makes the most of what arrived."""

    def __init__(
        self, transport: Transport, arm: ArmPlan, url: httpx.URL, headers: dict[str, str], content: bytes
    ) -> None:
        self.completion = Completion()
        self.started = False
        self._transport, self._arm, self._wire = transport, arm, wires.named(arm.wire)
        self._url, self._headers, self._content = url, headers, content
        self._chunks: list[bytes] = []
        self._events: Events | None = None

    async def send(self) -> None:
        completion = self.completion
        try:
            # Asked for again now, since a token can expire while the call waits for its turn.
            completion.token = await self._transport.google.token(self._arm)
            headers = _HEADERS | self._headers | self._arm.provider.request_headers(completion.token)
            request = httpx.Request(
                "POST", self._url, headers=headers, content=self._content, extensions=_TIMEOUT
            )
            self.started = True
            async with aclosing(await self._transport.client.send(request, stream=True)) as response:
                await self._collect(response)
        except Exception as error:
            # httpx.ConnectError is also raised when the server read the whole request and hung up.
            cause, host = error.__cause__ or error, self._url.netloc.decode()
            if not self.started or isinstance(
                cause, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError
            ):
                why = getattr(cause, "strerror", None) or type(cause).__name__
                completion.break_off("unsent", f"no connection to {host} ({why})")
            else:
                completion.break_off("lost", f"the connection to {host} broke ({type(cause).__name__})")

    async def _collect(self, response: httpx.Response) -> None:
        completion, headers = self.completion, dict(response.headers.multi_items())
        completion.status = response.status_code
        completion.request_id = next((headers[name] for name in _ID_HEADERS if name in headers), None)
        completion.retry_after = _retry_after(headers)
        size = 0
        async for chunk in response.aiter_bytes():
            if (size := size + len(chunk)) > sizes.RESPONSE_BYTES:
                self._chunks.clear()
                return completion.break_off(
                    "too_large", f"the response is over {sizes.RESPONSE_BYTES >> 20} MiB"
                )
            # Servers answer in either form whatever was asked, so the first byte that counts decides.
            if self._events is None and not self._chunks:
                if not (chunk := chunk.removeprefix(b"\xef\xbb\xbf").lstrip()):
                    continue
                if response.is_success and chunk[:1] in b"deir:":
                    self._events = Events(self._wire.Stream(self._arm.provider))
            if self._events is None:
                self._chunks.append(chunk)
            else:
                self._events.feed(chunk)
                if self._events.stream.closed:
                    return
                await asyncio.sleep(0)  # A fast stream must not keep the loop to itself.

    async def read(self) -> None:
        if sum(map(len, self._chunks)) > _READ_ON_A_THREAD:
            await asyncio.to_thread(self._read)
        else:
            self._read()

    def _read(self) -> None:
        if self._events:
            read_events(self._events, self._arm, self.completion)
        else:
            raw, self._chunks = b"".join(self._chunks), []
            read_bytes(raw, self._arm, self.completion)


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
