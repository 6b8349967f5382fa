"""What all wires need to read a response.

Content is read strictly, since a text block that is skipped would leave a cut-off answer looking whole.
Usage is read leniently, since odd usage must never cost us the row.
"""

import base64
import binascii
import json
import re
from typing import Any

import orjson

from fullstop.money import TICKS_PER_USD, ticks
from fullstop.prices import Usage

from ..completion import Completion, Fault, Image

Json = dict[str, Any]
_MOST_TOKENS = 2**31
_MOST_USD = 100_000
_IMAGE_TYPE = re.compile(r"image/[\w.+-]{1,40}", re.ASCII)


class Malformed(Exception):
    """The body is not the wire's."""


def _expect(parent: Json, name: str, kind: type, empty: Any) -> Any:
    if (value := parent.get(name)) is None:
        return empty
    if not isinstance(value, kind):
        raise Malformed(
            f"{name} is not {'text' if kind is str else 'an object' if kind is dict else 'a list'}"
        )
    return value


def text(parent: Json, name: str) -> str:
    return str(_expect(parent, name, str, ""))


def needed_text(parent: Json, name: str) -> str:
    if parent.get(name) is None:
        raise Malformed(f"a block has no {name}")
    return text(parent, name)


def child(parent: Json, name: str) -> Json:
    found: Json = _expect(parent, name, dict, {})
    return found


def children(parent: Json, name: str) -> list[Json]:
    found: list[Json] = _expect(parent, name, list, [])
    if not all(isinstance(item, dict) for item in found):
        raise Malformed(f"{name} holds something other than objects")
    return found


def dig(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def word(value: Any, *path: str) -> str | None:
    found = dig(value, *path)
    return found if isinstance(found, str) and found else None


def count(value: Any, *path: str) -> int | None:
    found = dig(value, *path)
    if isinstance(found, str) and found.isascii() and found.isdigit() and len(found) < 10:
        return int(found)
    return int(found) if type(found) in (int, float) and 0 <= found < _MOST_TOKENS else None


def listed(value: Any, *path: str) -> list[Any]:
    found = dig(value, *path)
    return found if isinstance(found, list) else []


def plus(first: int | None, *more: int | None) -> int | None:
    """The sum of the counts that were reported, if any was."""
    counts = [found for found in (first, *more) if found is not None]
    return sum(counts) if counts else None


def note_block(completion: Completion, kind: str) -> None:
    if kind not in completion.blocks[-20:]:
        completion.blocks.append(kind)


def add_image(completion: Completion, media_type: str, encoded: str) -> None:
    try:
        data = base64.b64decode("".join(encoded.split()), validate=True)
    except (binascii.Error, ValueError):
        raise Malformed("an image is not whole base64") from None
    if data and _IMAGE_TYPE.fullmatch(media_type):
        completion.images.append(Image(media_type, data))
        note_block(completion, "image")


def split_data_url(url: str) -> tuple[str, str] | None:
    """A data URL's media type and base64."""
    head, _, data = url.partition(",")
    return (head.removeprefix("data:").partition(";")[0], data) if head.startswith("data:") else None


def read_openai_usage(body: Json, completion: Completion) -> None:
    """The chat, Responses and images wires share one shape under two sets of names."""
    if not isinstance(given := body.get("usage") or dig(body, "x_groq", "usage"), dict):
        return
    chat = "prompt_tokens" in given or "completion_tokens" in given
    sent, received = ("prompt_tokens", "completion_tokens") if chat else ("input_tokens", "output_tokens")
    inputs, outputs = given.get(f"{sent}_details"), given.get(f"{received}_details")
    cached = count(inputs, "cached_tokens")
    usage = Usage(
        count(given, sent),
        count(given, received),
        count(given, "prompt_cache_hit_tokens") if cached is None else cached,
        count(outputs, "reasoning_tokens"),
        cache_write_tokens=count(inputs, "cache_write_tokens") or 0,
        input_image_tokens=count(inputs, "image_tokens") or 0,
        output_image_tokens=count(outputs, "image_tokens") or 0,
    )
    if usage.input_tokens is not None and usage.output_tokens is not None:
        # xAI and Gemini leave reasoning out of the output count. Mistral's surplus is audio input.
        surplus = (count(given, "total_tokens") or 0) - usage.input_tokens - usage.output_tokens
        if surplus > 0 and surplus == count(inputs, "audio_tokens"):
            usage.input_tokens += surplus
        elif surplus > 0:
            usage.output_tokens += surplus
            usage.reasoning_tokens = usage.reasoning_tokens or surplus
    completion.usage, completion.cost = [usage], _own_cost(given)


def _own_cost(usage: Json) -> int | None:
    def amount(value: Any) -> int | None:
        return ticks(value) if type(value) in (int, float) and 0 <= value < _MOST_USD else None

    if type(given := usage.get("cost_in_usd_ticks")) is int and 0 <= given < _MOST_USD * TICKS_PER_USD:
        return given  # xAI's ticks are the same size as ours.
    cost = usage.get("cost")
    cost = amount(cost.get("total_cost") if isinstance(cost, dict) else cost)
    if usage.get("is_byok") is True:
        # With the user's own key, OpenRouter's figure is only its fee.
        upstream = amount(dig(usage, "cost_details", "upstream_inference_cost"))
        return None if upstream is None else upstream + (cost or 0)
    return cost


def read_fault(body: Json, failed: bool) -> Fault | None:
    error = body.get("error") or (body if failed else None)
    if not error:
        return None
    if not isinstance(error, dict):
        return Fault(str(error)[:2000], None, (word(body, "code") or "").lower())
    message = str(error.get("message") or error.get("detail") or error)[:2000]
    if raw := word(error, "metadata", "raw"):
        message += f": {raw[:1000]}"
    numbers = (count(error, name) for name in ("code", "status_code", "status"))
    words = [word(error, name) or "" for name in ("type", "code", "status")]
    words += [
        word(error, "details", "error_code") or "",
        "failed_generation" * ("failed_generation" in error),
    ]
    delay = None
    for detail in listed(error, "details"):
        words += [word(violation, "quotaId") or "" for violation in listed(detail, "violations")]
        if found := re.fullmatch(r"(\d{1,9}(\.\d+)?)s", word(detail, "retryDelay") or "", re.ASCII):
            delay = float(found[1])
    return Fault(
        message, next((n for n in numbers if n and 400 <= n < 600), None), " ".join(words).lower(), delay
    )


class Stream:
    """Gathers a stream's events into the body that a plain call would have had."""

    def __init__(self) -> None:
        # Its terminal event has come.
        self.ended = False
        # Nothing more of use can follow.
        self.closed = False
        self.usage_is_final = True
        self.top: Json = {}

    def add(self, event: Json) -> None:
        raise Malformed("this wire has no stream")

    def done(self) -> None:
        """`data: [DONE]` arrived. It is the terminal event on the chat wire alone."""
        self.closed = True

    def fail(self, error: Any) -> None:
        self.top["error"] = error
        self.ended = True

    def body(self) -> Json:
        return self.top


class Events:
    """Splits server-sent events as their bytes arrive, so that only the answer is held in memory."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.malformed: str | None = None
        self.seen = False
        self._partial: list[bytes] = []
        self._data: list[bytes] = []
        self._is_error = False

    def feed(self, chunk: bytes) -> None:
        self._partial.append(chunk)
        if b"\n" in chunk:
            *lines, rest = b"".join(self._partial).split(b"\n")
            self._partial = [rest]
            for line in lines:
                self._line(line.rstrip(b"\r"))

    def finish(self) -> None:
        """The last event may lack its blank line. If it was cut, it is simply not there."""
        malformed = self.malformed
        self.feed(b"\n\n")
        if not self.stream.ended and self.seen:
            self.malformed = malformed
        elif not self.stream.closed and self.malformed != malformed:
            self.stream.usage_is_final = False

    def _line(self, line: bytes) -> None:
        if self.stream.closed:
            return
        if line.startswith(b"data:"):
            self.seen = True
            self._data.append(line[5:])
        elif line.startswith(b"event:"):
            self.seen = True
            self._is_error = line[6:].strip() == b"error"
        elif line.startswith((b":", b"id:", b"retry:")):
            self.seen = True
        elif line:
            self.malformed = (
                self.malformed or f"the body is not this wire's: {line[:80].decode(errors='replace')!r}"
            )
        elif self._data:
            data, self._data = b"\n".join(self._data).strip(), []
            try:
                self._event(data)
            except (Malformed, ValueError, RecursionError) as error:
                self.malformed = (
                    self.malformed or f"an event of the stream is not this wire's: {str(error)[:100]}"
                )
            self._is_error = False

    def _event(self, data: bytes) -> None:
        if data == b"[DONE]":
            return self.stream.done()
        if not data:
            return
        try:
            event = orjson.loads(data)
        except ValueError:
            event = json.loads(data)  # It takes the half of a surrogate pair that a delta can end in.
        if not isinstance(event, dict):
            raise Malformed("it is not a JSON object")
        if event.get("error") or self._is_error or event.get("type") == "error":
            self.stream.fail(event.get("error") or event)
        self.stream.add(event)
