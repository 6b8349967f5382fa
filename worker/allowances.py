"""What a response's rate-limit headers say of the pace that the provider can keep up.

OpenAI and those who follow it send `x-ratelimit-{limit,remaining,reset}-{requests,tokens}`, and Anthropic sends
`anthropic-ratelimit-{requests,input-tokens,output-tokens}-{limit,remaining,reset}`. In both, `reset` says when
the allowance would be full again: as a duration such as `6m0s`, or as a time.
"""

import re
import time
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from fullstop.providers.prices import Usage

_PARTS = ("limit", "remaining", "reset")
_HEADERS = {
    **{unit: [f"x-ratelimit-{part}-{unit}" for part in _PARTS] for unit in ("requests", "tokens")},
    **{
        unit: [f"anthropic-ratelimit-{name}-{part}" for part in _PARTS]
        for unit, name in {"calls": "requests", "input": "input-tokens", "output": "output-tokens"}.items()
    },
}
_NEARLY_SPENT = 0.1
# A day's allowance is not spread over the day. Its 429 says how long to wait.
_LONGEST_RESET = 120
# The pace settles where this share of the allowance is in use, since the headers are a call's length out of date.
_IN_USE = 0.97
_DURATION = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h|$)")
_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600}


class Allowance(NamedTuple):
    unit: str
    per_second: float


def nearly_spent(headers: Mapping[str, str]) -> list[Allowance]:
    """A provider with room to spare gives none, and so costs no write."""
    found = []
    for unit, (limit_name, remaining_name, reset_name) in _HEADERS.items():
        if limit_name in headers:
            try:
                limit, remaining = int(headers[limit_name]), int(headers[remaining_name])
                if 0 <= remaining < _NEARLY_SPENT * limit:
                    seconds = _seconds(headers[reset_name])
                    if 0 < seconds <= _LONGEST_RESET:
                        found.append(Allowance(unit, _IN_USE * limit / seconds))
            except (KeyError, ValueError, OverflowError):
                continue  # Then its 429s set the pace.
    return found


def _seconds(reset: str) -> float:
    if "T" in reset:
        return datetime.fromisoformat(reset).timestamp() - time.time()
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION.findall(reset))


def seconds_per_call(allowances: list[Allowance], usage: Usage) -> float:
    """How long the tightest of them takes to refill by what this call used."""
    sent, received = usage.input_tokens or 0, usage.output_tokens or 0
    used = {
        "requests": 1,
        "calls": 1,
        "tokens": sent + received,
        "input": sent - (usage.cached_tokens or 0),  # Anthropic does not count what it read from its cache.
        "output": received,
    }
    return max((used[unit] / per_second for unit, per_second in allowances), default=0)
