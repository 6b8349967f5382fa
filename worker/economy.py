"""A job's part in economy: it leaves its run in the line of a model's next submission."""

from fullstop.common import clock
from fullstop.limits import lines
from fullstop.rules.plan import ArmPlan
from fullstop.rules.prompts import Prompt
from fullstop.rules.sending import why_no_economy
from fullstop.store.tables.runs import Wait, WaitReason

from .live import LiveRun

_SHORTEST_WAIT, _LONGEST_WAIT = clock.SECOND, clock.MINUTE


def queue_of(arm: ArmPlan, prompt: Prompt) -> str | None:
    """A submission takes one model and one endpoint. None if the arm has no cheaper way."""
    if why_no_economy(arm):
        return None
    return lines.of_economy(arm.model, "edits" if arm.wire == "images" and prompt.images else arm.wire)


async def queue_for(run: LiveRun, arm: ArmPlan, prompt: Prompt) -> str | None:
    """None if this call is sent as usual."""
    if not run.row.economy or (queue := queue_of(arm, prompt)) is None:
        return None
    return None if run.row.batch_id and await run.context.is_proving(run.row.batch_id) else queue


async def wait_for_earlier_call(run: LiveRun, fingerprints: list[str]) -> Wait | None:
    """A cancelled run's call can still be at the provider. A run that may keep its answer must not buy another."""
    context = run.context
    may_keep = run.row.reuse_since < run.row.created_at
    if not (may_keep and (run.row.resumed_from or context.has_submissions)):
        return None
    if await context.find_submitted(fingerprints) is None:
        return None
    now = clock.now()
    delay = min(max((now - run.row.created_at) // 10, _SHORTEST_WAIT), _LONGEST_WAIT)
    message = "An earlier run's call for the same answer is still at the provider, so this run waits for it."
    return Wait(
        run_id=run.id, line=lines.RETRIES, reason=WaitReason.ECONOMY, message=message, wake_at=now + delay
    )
