"""What a finished call cost."""

from fullstop.rules.plan import ArmPlan

from .completion import Completion
from .guard import Verdict


def call_cost(arm: ArmPlan, completion: Completion, verdict: Verdict) -> int | None:
    """In the ledger's units. None if it cannot be known."""
    if verdict.unbilled:
        return 0
    if completion.cost is not None:
        return completion.cost
    # The counts of a call that broke off are those of its start, so they would price it too low.
    if not completion.usage_is_final:
        return None
    images = len(completion.images) if arm.images_asked else 0
    return arm.tariff.cost(completion.usage, images, completion.served)
