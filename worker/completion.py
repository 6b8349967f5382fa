"""A Completion: all that came of one request, in the same words for every wire."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fullstop.providers.prices import Usage

from .allowances import Allowance

# "skipped" is a line that its provider surely never ran.
Break = Literal["unsent", "skipped", "lost", "timeout", "too_large"]


class Image(NamedTuple):
    media_type: str
    data: bytes


@dataclass(slots=True)
class Fault:
    """An error that the provider itself reported, with a failure status or inside a 200."""

    message: str
    status: int | None
    # Its type, code and status words and its details, in lower case.
    words: str
    retry_after: float | None = None
    # What a content filter objected to.
    category: str | None = None
    # What the model wrote, where the provider turned its answer into this error.
    rejected_text: str = ""


@dataclass(slots=True)
class Completion:
    status: int | None = None
    # Set when the exchange did not run to its end, with the cause in words.
    broken: Break | None = None
    cause: str = ""
    # Set when the body is not what the wire's makers say it is.
    malformed: str | None = None
    fault: Fault | None = None
    retry_after: float | None = None
    # The rate limits that its headers show to be nearly spent.
    allowances: list[Allowance] = field(default_factory=list)

    text: str = ""
    images: list[Image] = field(default_factory=list)
    blocks: list[str] = field(default_factory=list)
    finish_reason: str | None = None
    # A router's word for the same thing, from the model behind it.
    native_finish_reason: str | None = None
    refused: bool = False
    explanation: str | None = None
    category: str | None = None

    # One entry per model that worked on the answer.
    usage: list[Usage] = field(default_factory=list)
    usage_is_final: bool = True
    cost: int | None = None
    # The `service_tier`, `speed` and `inference_geo` that the response names.
    served: dict[str, str | None] = field(default_factory=dict)
    # Ollama answers even when it has cut the prompt, or given up on the answer.
    from_ollama: bool = False
    # Set when a model other than the arm's answered.
    model: str | None = None
    request_id: str | None = None
    # Set when the provider is still at work, and the answer can be fetched under this id.
    handle: str | None = None
    # The short-lived credential that was sent, to be kept out of messages.
    token: str | None = None

    def break_off(self, how: Break, cause: str) -> None:
        self.broken, self.cause = how, cause

    def total_usage(self) -> Usage:
        if len(self.usage) == 1:
            return self.usage[0]
        total = Usage()
        for name in ("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens"):
            if counts := [count for part in self.usage if (count := getattr(part, name)) is not None]:
                setattr(total, name, sum(counts))
        return total
