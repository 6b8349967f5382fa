"""Requests to a provider that are not generations: uploads, listings, polls and downloads."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import IO, Any

import aiohttp
import httpx

from fullstop.common import sizes
from fullstop.providers.presets import Provider

from ..completion import Completion
from ..connections import note_failure
from ..wires.reading import Json, read_fault

# A large upload or download may take any time, but must not stall.
_TIMEOUT = httpx.Timeout(300, connect=10)
_HEADERS = {"accept-encoding": "identity", "user-agent": "fullstop"}
_CHUNK_BYTES = 2**18


class ApiError(Exception):
    """A request failed. The completion says how, so the guard can tell a refusal from a lost answer."""

    def __init__(self, completion: Completion) -> None:
        # The provider's words can echo a key or a prompt, so they are kept out of what a traceback prints.
        super().__init__(f"HTTP {completion.status}" if completion.status else "no response")
        self.completion = completion

    @property
    def words(self) -> str:
        fault = self.completion.fault
        return fault.message if fault else self.completion.cause or self.completion.malformed or str(self)

    @property
    def status(self) -> int | None:
        return self.completion.status


def unreadable(why: str) -> ApiError:
    return ApiError(Completion(status=200, malformed=why))


class ProviderApi:
    def __init__(self, client: httpx.AsyncClient, provider: Provider) -> None:
        self._client = client
        self.provider = provider

    @asynccontextmanager
    async def open(
        self, method: str, path: str, headers: dict[str, str] | None = None, **options: Any
    ) -> AsyncIterator[httpx.Response]:
        """A successful response whose body is still to be read. Nothing is ever retried."""
        url = self.provider.url(path)
        headers = _HEADERS | (headers or {}) | self.provider.request_headers(None)
        request = self._client.build_request(method, url, headers=headers, timeout=_TIMEOUT, **options)
        try:
            async with aclosing(await self._client.send(request, stream=True)) as response:
                if not response.is_success:
                    raise await _refusal(response)
                yield response
        except (httpx.HTTPError, aiohttp.ClientError) as error:
            completion = Completion()
            note_failure(completion, error, url)
            raise ApiError(completion) from None

    async def json(
        self, method: str, path: str, headers: dict[str, str] | None = None, **options: Any
    ) -> Json:
        async with self.open(method, path, headers, **options) as response:
            return parse_object(await _whole_body(response))

    async def lines(self, path: str, headers: dict[str, str] | None = None) -> AsyncGenerator[Json, None]:
        """The objects of a JSONL file, one at a time. A line that is no object is an empty one."""
        async with self.open("GET", path, headers) as response:
            partial = bytearray()
            # httpx's own aiter_lines also splits at U+2028, which JSON text may hold.
            async for chunk in response.aiter_bytes():
                *ends, rest = chunk.split(b"\n")
                for end in ends:
                    line, partial = partial + end, bytearray()
                    if line.strip():
                        yield _line(line)
                partial += rest
                _check_size(partial)
            if partial.strip():
                yield parse_object(partial)


async def file_chunks(file: IO[bytes], before: bytes = b"", after: bytes = b"") -> AsyncIterator[bytes]:
    """A request body that is read from disk as it is sent."""
    file.seek(0)
    if before:
        yield before
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk
    if after:
        yield after


def _line(raw: bytearray) -> Json:
    """One bad line must not keep the rest from being read."""
    try:
        return parse_object(raw)
    except ApiError:
        return {}


def parse_object(raw: bytes | bytearray) -> Json:
    try:
        found = json.loads(raw.decode(errors="replace"))
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise unreadable(f"the provider sent {raw[:200].decode(errors='replace')!r}, not a JSON object")
    return found


async def _whole_body(response: httpx.Response) -> bytearray:
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        _check_size(body)
    return body


def _check_size(body: bytearray) -> None:
    if len(body) > sizes.RESPONSE_BYTES:
        raise unreadable(f"the response is over {sizes.RESPONSE_BYTES >> 20} MiB")


async def _refusal(response: httpx.Response) -> ApiError:
    completion = Completion(status=response.status_code)
    try:
        completion.fault = read_fault(parse_object(await _whole_body(response)), failed=True)
    except ApiError as error:
        completion.malformed = error.words
    return ApiError(completion)
