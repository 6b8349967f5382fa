"""A step's chain: each arm is tried once, and only the last is ever asked again."""

import random
import time

from fullstop.errors import DailyBudgetError, GenerationError
from fullstop.rules.plan import ArmPlan, StepPlan
from fullstop.rules.prompts import Prompt

from .call import make_call
from .guard import Verdict
from .live import LiveRun

_MOST_WAITS = 3


async def run_chain(run: LiveRun, step: StepPlan, prompt: Prompt) -> Verdict:
    failures: list[GenerationError] = []
    moves_on = step.spec.fallback_on
    for arm in step.arms:
        try:
            return await try_arm(run, step, arm, prompt, may_wait=arm is step.arms[-1])
        except GenerationError as failure:
            failures.append(failure)
            if (
                moves_on is not None
                and failure.code not in moves_on
                and not isinstance(failure, DailyBudgetError)
            ):
                break
    raise with_arms(failures)


async def try_arm(run: LiveRun, step: StepPlan, arm: ArmPlan, prompt: Prompt, may_wait: bool) -> Verdict:
    """Raises the arm's typed error. The request is repeated only if the provider surely did no work."""
    seconds_left, waits = step.spec.timeout_seconds, 0
    while True:
        verdict, error, seconds_used = await make_call(run, step, arm, prompt, seconds_left, waits)
        if error is None:
            return verdict
        wait = verdict.retry_after
        wait = 2**waits * random.uniform(0.5, 1) if wait is None else wait
        seconds_left -= seconds_used + wait
        if not (may_wait and verdict.may_repeat) or waits == _MOST_WAITS or seconds_left <= 0:
            raise error
        waits += 1
        due = time.monotonic() + wait
        await run.save()
        with run.context.lines.parking():
            await run.sleep(due - time.monotonic() + 0.002)


def with_arms(failures: list[GenerationError]) -> GenerationError:
    """The last arm's error, listing what each arm did."""
    *earlier, last = failures
    fields = {name: value for name, value in last.error.items() if name not in ("code", "message")}
    arms = [{"outcome": failure.code} | failure.error for failure in failures]
    before = "; ".join(f"{failure.provider}/{failure.model}: {failure.code}" for failure in earlier)
    message = f"{last} Before it: {before}." if earlier else str(last)
    return GenerationError.of(last.code, message, **fields, arms=arms)
