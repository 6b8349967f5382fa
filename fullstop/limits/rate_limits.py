"""Pacing calls over all workers: a provider's configured limits, and a model's slowdown after a 429."""

from fullstop.common import clock
from fullstop.providers.presets import Provider
from fullstop.store.tables.limits import ArmState, RateLimit

UNLIMITED = 10**9
# A start this near is granted now and slept for by the job, so that fast rates need no polling.
_AHEAD = clock.SECOND // 4
_LONGEST_PAUSE = 3600 * clock.SECOND
_FIRST_SPACING = clock.SECOND // 50
_WIDEST_SPACING = 2 * clock.SECOND
_HALF_LIFE = 10 * clock.SECOND


def is_limited(provider: Provider) -> bool:
    return bool(provider.max_concurrency or provider.requests_per_minute)


def provider_room(provider: Provider, use: RateLimit, now: int) -> int:
    """How many calls the provider's configured limits allow now."""
    free = provider.max_concurrency - use.in_flight if provider.max_concurrency else UNLIMITED
    return min(free, _starts(use.next_at, _provider_spacing(provider), now))


def arm_room(arm: ArmState, now: int) -> int:
    """How many calls the model's pace allows now."""
    return 0 if is_paused(arm, now) else _starts(arm.next_at, spacing(arm, now), now)


def _starts(next_at: int, between: int, now: int) -> int:
    if not between:
        return UNLIMITED
    return max((now + _AHEAD - max(next_at, now)) // between + 1, 0)


def take_start(provider: Provider, use: RateLimit | None, arm: ArmState, now: int) -> int:
    """Count one call against both, and give the time at which it may leave."""
    arm_spacing = spacing(arm, now)
    start = max(now, arm.next_at if arm_spacing else 0, use.next_at if use else 0)
    if arm_spacing:
        arm.next_at = start + arm_spacing
    if use:
        use.in_flight += bool(provider.max_concurrency)
        use.next_at = start + _provider_spacing(provider)
    return start


def _provider_spacing(provider: Provider) -> int:
    return int(60 * clock.SECOND / provider.requests_per_minute) if provider.requests_per_minute else 0


def is_paused(arm: ArmState, now: int) -> bool:
    return arm.paused_until > now


def spacing(arm: ArmState, now: int) -> int:
    """It doubles with each 429 and fades with time, so the pace settles near what the provider allows."""
    if not arm.spacing:
        return 0
    faded = int(arm.spacing * 0.5 ** (max(now - arm.slowed_at, 0) / _HALF_LIFE))
    return faded if faded > 500 else 0


def slow_down(arm: ArmState, sent_at: int, retry_after: float, now: int) -> None:
    arm.paused_until = max(arm.paused_until, now + min(int(retry_after * clock.SECOND), _LONGEST_PAUSE))
    # Calls that left before the last slowdown say nothing about the new pace.
    if sent_at > arm.slowed_at:
        arm.spacing = min(max(2 * spacing(arm, now), _FIRST_SPACING), _WIDEST_SPACING)
        arm.slowed_at = now


def provider_message(provider: Provider) -> str:
    settings = [name for name in ("max_concurrency", "requests_per_minute") if getattr(provider, name)]
    return f"It waits for its turn at {provider.name}, under {' and '.join(settings)}."


def arm_message(arm: ArmState) -> str:
    return f"{arm.model} answered 429, so calls to it are paused or spaced out."
