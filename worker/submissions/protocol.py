"""What every provider's batch API has in common. Like a wire, a protocol decides nothing."""

import math
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import IO, ClassVar

from ..completion import Fault
from ..wires.reading import Json, word
from .api import ApiError, ProviderApi, unreadable

# How far a provider's clock may be behind ours when a listing is searched by time.
CLOCK_SKEW_SECONDS = 900


@dataclass(slots=True)
class Draft:
    """A submission that is about to be created, or that may have been."""

    id: str
    model: str
    # The path that each line would have been sent to alone.
    path: str
    lines: int
    sent_at_seconds: float
    file_id: str | None = None
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class Result:
    """What came of one line."""

    line_id: str
    status: int = 200
    # None if the provider says that it never ran the line.
    body: Json | None = None
    request_id: str | None = None
    # The provider bills no line that ended this way, whatever its status.
    unbilled: bool = False


@dataclass(slots=True)
class Status:
    # The provider's own word.
    state: str
    ended: bool
    # How many lines the provider says it has answered. Fewer results mean a download that broke off.
    answered: int = 0
    files: list[str] = field(default_factory=list)
    inline: list[Result] = field(default_factory=list)
    # Why the provider turned the whole submission away.
    fault: Fault | None = None
    # A line with no result was surely not billed.
    rest_unbilled: bool = False


@dataclass(slots=True)
class Search:
    """What a listing shows of a submission whose acknowledgement was lost."""

    handle: str | None = None
    # Some batch may be ours, and that cannot be told before it ends.
    undecided: bool = False


def line_id(submission_id: str, call_id: str) -> str:
    """It names the submission too, since on Anthropic nothing else can."""
    return f"{submission_id}-{call_id}"


def call_id_of(line: str) -> str:
    return line.rpartition("-")[2]


class Collectable(ABC):
    """Work that a provider keeps under a handle."""

    def __init__(self, api: ProviderApi) -> None:
        self.api = api

    @abstractmethod
    async def status(self, handle: str) -> Status: ...

    @abstractmethod
    async def cancel(self, handle: str) -> None: ...

    async def results(self, status: Status) -> AsyncIterator[Result]:
        for result in status.inline:
            yield result

    async def delete(self, handle: str | None, files: list[str]) -> None:
        """Remove prompts and answers from the provider. It can be repeated."""
        return


class BatchApi(Collectable):
    most_lines: ClassVar[int]
    most_bytes: ClassVar[int]
    # What stands between two lines in the file.
    separator: ClassVar[bytes] = b"\n"

    @abstractmethod
    def line(self, line_id: str, path: str, body: Json) -> Json: ...

    @abstractmethod
    async def upload(self, submission_id: str, file: IO[bytes], size: int) -> str | None:
        """Gives the file's id, if this API takes files. An upload costs nothing."""

    @abstractmethod
    async def create(self, draft: Draft, file: IO[bytes], size: int) -> str:
        """Gives the handle. No provider makes this idempotent, so it must never be repeated."""

    @abstractmethod
    async def find(self, draft: Draft) -> Search: ...

    async def _remove(self, path: str, headers: dict[str, str] | None = None) -> None:
        try:
            async with self.api.open("DELETE", path, headers):
                pass
        except ApiError as error:
            # It is gone already, or never can be deleted. Gemini answers 403 for a file that is gone.
            if error.status not in (400, 403, 404):
                raise


def needed_id(body: Json, *path: str) -> str:
    if (found := word(body, *path)) is None:
        raise unreadable(f"the provider's answer has no {path[-1]}")
    return found


def seconds_of(timestamp: str | None) -> float:
    """An RFC 3339 time. One that cannot be read counts as recent, so that a search does not stop at it."""
    with suppress(ValueError):
        return datetime.fromisoformat(timestamp or "").timestamp()
    return math.inf
