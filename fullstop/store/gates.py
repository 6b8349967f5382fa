"""Turns at a provider, shared by all workers: its configured limits, and the slowdown after a 429."""

from collections import Counter
from collections.abc import Collection

from fullstop.common import clock
from fullstop.providers.presets import Provider
from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx

# A turn this near is handed out now and waited for by the job, so that fast rates need no polling.
_AHEAD = clock.SECOND // 10
_POLL = clock.SECOND // 5
# Only the run that was told to wait sits out a long Retry-After. The rest pause, then trickle.
_LONGEST_PAUSE = 10 * clock.SECOND
_FIRST_SPACING = clock.SECOND // 50
_WIDEST_SPACING = 2 * clock.SECOND
_HALF_LIFE = 10 * clock.SECOND


def is_limited(provider: Provider) -> bool:
    return bool(provider.max_concurrency or provider.requests_per_minute)


class Gates:
    def __init__(self, tx: Tx) -> None:
        self._tx = tx
        self._gates: dict[str, Row] = {}
        self._changed: set[str] = set()
        self._given_back: Counter[str] = Counter()
        self._rate_limited: list[tuple[str, int, float]] = []

    def lock(self, providers: Collection[Provider], models: Collection[str]) -> None:
        limited = {provider.name for provider in providers if is_limited(provider)}
        self._gates = self._tx.text_fetch("gates", [*limited, *models], lock=True)
        self._gates |= self._tx.text_lock_counters("gates", limited - self._gates.keys())

    def wait(self, provider: Provider, model: str) -> tuple[str, int] | None:
        """The gate that is shut, and how long to wait before asking again."""
        if provider.max_concurrency and self._gates[provider.name]["in_flight"] >= provider.max_concurrency:
            return provider.name, _POLL
        for name in (provider.name, model):
            if name in self._gates and (early := self._gates[name]["next_at"] - clock.now()) > _AHEAD:
                return name, min(early - _AHEAD // 2, clock.SECOND)
        return None

    def take(self, provider: Provider, model: str) -> int:
        """Take a turn, and give the time at which it starts."""
        now = clock.now()
        spacings = {}
        if is_limited(provider):
            self._gates[provider.name]["in_flight"] += bool(provider.max_concurrency)
            rate = provider.requests_per_minute
            spacings[provider.name] = int(60 * clock.SECOND / rate) if rate else 0
        if model in self._gates and (spacing := _spacing(self._gates[model], now)):
            spacings[model] = spacing
        start = max([now, *(self._gates[name]["next_at"] for name in spacings)])
        for name, spacing in spacings.items():
            self._gates[name]["next_at"] = start + spacing
            self._changed.add(name)
        return start

    def give_back(self, provider: str) -> None:
        self._given_back[provider] += 1

    def slow_down(self, model: str, sent_at: int, retry_after: float) -> None:
        self._rate_limited.append((model, sent_at, retry_after))

    def close(self) -> None:
        if touched := {*self._given_back, *(model for model, _, _ in self._rate_limited)}:
            self._gates |= self._tx.text_lock_counters("gates", touched)
        for provider, count in self._given_back.items():
            self._gates[provider]["in_flight"] -= count
        now = clock.now()
        for model, sent_at, retry_after in self._rate_limited:
            gate = self._gates[model]
            gate["next_at"] = max(gate["next_at"], now + min(int(retry_after * clock.SECOND), _LONGEST_PAUSE))
            # Calls that left before the last slowdown say nothing about the new pace.
            if sent_at > gate["slowed_at"]:
                gate["spacing"] = min(max(2 * _spacing(gate, now), _FIRST_SPACING), _WIDEST_SPACING)
                gate["slowed_at"] = now
        self._tx.text_update("gates", (self._gates[name] for name in self._changed | touched))


def _spacing(gate: Row, now: int) -> int:
    """It doubles with each 429 and fades with time, so the pace settles near what the provider allows."""
    spacing = int(gate["spacing"] * 0.5 ** (max(now - gate["slowed_at"], 0) / _HALF_LIFE))
    return spacing if spacing > 500 else 0
