"""Pacing calls over all workers: a provider's configured limits, and the pace found for a model."""

from fullstop.common import clock
from fullstop.limits import pace
from fullstop.providers.presets import Provider
from fullstop.store.tables.limits import ArmState, RateLimit

UNLIMITED = 10**9
# A start this near is granted now and slept for by the job, so that fast rates need no polling.
_AHEAD = clock.SECOND // 4
# A model's turns that went unused within this time are made up for, so that busy workers lose none.
_CATCH_UP = clock.SECOND // 2


def is_limited(provider: Provider) -> bool:
    return bool(provider.max_concurrency or provider.requests_per_minute)


def provider_room(provider: Provider, use: RateLimit, now: int) -> int:
    """How many calls the provider's configured limits allow now."""
    free = provider.max_concurrency - use.in_flight if provider.max_concurrency else UNLIMITED
    return min(free, _starts(max(use.next_at, now), _provider_spacing(provider), now))


def arm_room(arm: ArmState, now: int) -> int:
    """How many calls the model's pace allows now."""
    return 0 if is_paused(arm, now) else _starts(_next_turn(arm, now), pace.spacing(arm, now), now)


def _next_turn(arm: ArmState, now: int) -> int:
    return max(arm.next_at, arm.paused_until, now - _CATCH_UP)


def _starts(next_at: int, between: int, now: int) -> int:
    if not between:
        return UNLIMITED
    return max((now + _AHEAD - next_at) // between + 1, 0)


def take_start(provider: Provider, use: RateLimit | None, arm: ArmState, now: int) -> int:
    """Count one call against both, and give the time at which it may leave."""
    arm_spacing = pace.spacing(arm, now)
    start = max(now, arm.next_at if arm_spacing else 0, use.next_at if use else 0)
    if arm_spacing:
        arm.next_at = _next_turn(arm, now) + arm_spacing
        pace.count_start(arm)
    if use:
        use.in_flight += bool(provider.max_concurrency)
        use.next_at = start + _provider_spacing(provider)
    return start


def _provider_spacing(provider: Provider) -> int:
    return int(clock.MINUTE / provider.requests_per_minute) if provider.requests_per_minute else 0


def is_paused(arm: ArmState, now: int) -> bool:
    return arm.paused_until > now


def provider_message(provider: Provider) -> str:
    settings = [name for name in ("max_concurrency", "requests_per_minute") if getattr(provider, name)]
    return f"It waits for its turn at {provider.name}, under {' and '.join(settings)}."


def arm_message(arm: ArmState) -> str:
    return f"{arm.model} is at its provider's rate limit, so calls to it are paused or spaced out."
