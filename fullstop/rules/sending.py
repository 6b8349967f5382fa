"""How an arm's calls can be sent: as lines of its provider's batch API, or in the background."""

from collections.abc import Container, Iterable

from fullstop.rules.plan import ArmPlan

# Each asks for a tier of its own, which a batch does not have.
_TIER_PARAMS = ("service_tier", "serviceTier", "speed", "background_options")


def why_no_economy(arm: ArmPlan) -> str | None:
    """None if economy sends this arm's calls in batches. Otherwise they go as usual, for this reason."""
    if not arm.provider.batches:
        return f"Fullstop sends no batches to {arm.provider.name}"
    if tier := next((name for name in _TIER_PARAMS if name in arm.spec.params), None):
        return f"params sets {tier}"
    if arm.wire == "images" and arm.name.startswith("dall-e"):
        return "OpenAI's batches do not take DALL-E"
    return None


def economy_notes(arms: Iterable[ArmPlan]) -> list[str]:
    reasons = {arm.model: reason for arm in arms if (reason := why_no_economy(arm))}
    return [f"In economy, {model} is sent as usual: {reason}." for model, reason in reasons.items()]


def in_background(arm: ArmPlan, seen_reasoning: Container[str] = ()) -> bool:
    """Unless the arm says, only for a reasoning model at OpenAI itself: other servers may ignore the flag."""
    if arm.wire != "responses":
        return False
    asked = arm.spec.params.get("background", arm.spec.background)
    if asked is not None:
        return bool(asked)
    at_openai = arm.provider.url("").host == "api.openai.com"
    return at_openai and not arm.spec.stream and arm.reasons(seen_reasoning)
