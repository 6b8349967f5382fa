"""Rate limits as providers enforce them. Each `take` gives the seconds to wait, 0 if the call is accepted."""

from collections import deque
from datetime import UTC, datetime, timedelta

from .replies import answer, failure


class Bucket:
    """It refills evenly, as OpenAI's and Anthropic's do. It starts empty, as in the midst of a catalogue."""

    def __init__(self, limit, seconds):
        self.limit, self.rate = limit, limit / seconds
        self.remaining, self._at = 0, None

    def take(self, units, now):
        self.remaining = min(self.remaining + (now - (self._at or now)) * self.rate, self.limit)
        self._at = now
        if units > self.remaining:
            return (units - self.remaining) / self.rate
        self.remaining -= units
        return 0

    def until_full(self, now):
        return (self.limit - self.remaining) / self.rate


class Window:
    """It counts what was accepted in the last `seconds`."""

    def __init__(self, limit, seconds):
        self.limit, self.rate, self._seconds = limit, limit / seconds, seconds
        self.remaining, self._taken = limit, deque()

    def take(self, units, now):
        while self._taken and self._taken[0][0] <= now:
            self.remaining += self._taken.popleft()[1]
        if units > self.remaining:
            return self._taken[0][0] - now
        self.remaining -= units
        self._taken.append((now + self._seconds, units))
        return 0

    def until_full(self, now):
        return self._taken[-1][0] - now


def headers(style, unit, limiter, now):
    values = {"limit": str(limiter.limit), "remaining": str(int(limiter.remaining))}
    seconds = limiter.until_full(now)
    if style == "anthropic":
        values["reset"] = (datetime.now(UTC) + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")
        name = "output-tokens" if unit == "tokens" else unit
        return {f"anthropic-ratelimit-{name}-{part}": value for part, value in values.items()}
    values["reset"] = f"{seconds:.3f}s"
    return (
        {f"x-ratelimit-{part}-{unit}": value for part, value in values.items()} if style == "openai" else {}
    )


class Limited:
    """A reply for a scripted provider. `style` is openai, anthropic, retry-after for that header alone, or None."""

    def __init__(self, limiter, unit, style, outputs=lambda: 20, delay=0.05):
        self.limiter, self.unit, self.style, self._outputs, self._delay = limiter, unit, style, outputs, delay
        self.accepted = []  # The time and the units of each call.

    def __call__(self, seen):
        output = self._outputs()
        units = 1 if self.unit == "requests" else output + (0 if self.style == "anthropic" else 100)
        wait = self.limiter.take(units, seen.at)
        said = headers(self.style, self.unit, self.limiter, seen.at)
        if wait:
            retry = {
                "openai": {"retry-after-ms": int(wait * 1000) + 1},
                "anthropic": {"retry-after": int(wait) + 1},
                "retry-after": {"retry-after": int(wait) + 1},
            }
            return failure(429, "Rate limit reached.", said | retry.get(self.style, {}))
        self.accepted.append((seen.at, units))
        wire = "anthropic" if self.style == "anthropic" else "chat"
        return answer(wire=wire, output=output, delay=self._delay, headers=said)

    def share_used(self):
        """Of what the limit allowed from the first call to the last, counting what it began with."""
        (first, _), (last, _) = self.accepted[0], self.accepted[-1]
        began_with = self.limiter.limit if isinstance(self.limiter, Window) else 0
        return sum(units for _, units in self.accepted) / (began_with + (last - first) * self.limiter.rate)
