"""A step's chain: an answer that was paid for is kept, each arm is tried once, and only the last is asked again."""

import json
import random
from dataclasses import dataclass
from typing import Any

from fullstop.common import clock, jsontext
from fullstop.common.memory import Hold
from fullstop.errors import BudgetError, DailyBudgetError, DailyCapError, GenerationError, RateLimitedError
from fullstop.limits import lines, pace
from fullstop.limits.reserve import Refused, Skipped
from fullstop.rules.plan import ArmPlan, Plan, StepPlan
from fullstop.rules.prompts import Prompt
from fullstop.runs import outputs, reuse
from fullstop.runs.progress import End, HandBack, Leaving, PauseBatch, Progress
from fullstop.store.tables.ledger import Outcome
from fullstop.store.tables.limits import ArmState
from fullstop.store.tables.runs import Step, StepState, Wait, WaitReason
from fullstop.submissions import gathering

from . import call, economy
from .call import Opened
from .live import LiveRun
from .settle import Sent, Settled

_MOST_REPEATS = 3
_ALL_OUTCOMES = tuple(Outcome)


async def advance(run: LiveRun, plan: Plan, step: StepPlan, row: Step) -> Progress:
    """Keep an answer, or make the step's next call. `row` is the step as it was last recorded."""
    with run.context.request_memory.hold() as memory:
        await memory.take(call.bytes_to_prepare(run, plan, step))
        opened = await _keep_or_open(run, plan, step, row, memory)
        if isinstance(opened, Progress):
            return opened
        settled = await call.make(run, opened, row)
    if isinstance(settled.error, RateLimitedError):
        outage_seconds = run.context.runtime.settings.outage_seconds
        settled.limit_refills = pace.is_worth_waiting_for(opened.granted.arm, clock.now(), outage_seconds)
    return conclude(opened.sent, opened.granted.arm, row, settled)


def conclude(sent: Sent, arm: ArmState, row: Step, settled: Settled) -> Progress:
    """Where a settled call leaves its step."""
    progress = settled.progress
    if row.state is StepState.SUCCEEDED:
        progress.step = row
    elif settled.error and progress.leaving is None:
        progress.step, progress.leaving = row, _after_failure(sent.step, arm, row, settled, settled.error)
    return progress


async def _keep_or_open(
    run: LiveRun, plan: Plan, step: StepPlan, row: Step, memory: Hold
) -> Opened | Progress:
    if run.context.draining:
        return Progress(leaving=HandBack())
    prompt = await run.render(step, plan.defaults)
    fingerprints = reuse.fingerprints(run.row.job_id, step, prompt, run.answered_steps())
    # Asked first, since the commit that collects that call is the one that stores its answer.
    if wait := await economy.wait_for_earlier_call(run, fingerprints):
        return Progress(leaving=wait)
    if answer := await _paid_answer(run, fingerprints):
        return Progress(step=reuse.kept(answer, run.id, row.name, row.position))
    return await _open_first_available(run, step, row, prompt, fingerprints, memory)


async def _paid_answer(run: LiveRun, fingerprints: list[str]) -> Step | None:
    """The resumed run's own answer comes first, so that a resume keeps what the user has already seen."""
    answer = reuse.newest_of(fingerprints, run.resumed_answers)
    if answer is None and run.row.reuse_since < run.row.created_at:
        answer = await run.context.find_answer(fingerprints)
        answer = answer if reuse.is_recent(answer, run.row.reuse_since) else None
    if answer and (ids := outputs.blob_ids(answer)):
        shared = await run.context.despite_outages(lambda: run.context.runtime.blobs.share(run.id, ids))
        return answer if shared else None
    return answer


@dataclass(slots=True)
class _Passed:
    """An arm that got no call."""

    index: int
    why: Skipped | Refused


async def _open_first_available(
    run: LiveRun, step: StepPlan, row: Step, prompt: Prompt, fingerprints: list[str], memory: Hold
) -> Opened | Progress:
    """Passing an arm is recorded only with the call of a later one, so a run that waits can still use any."""
    passed: list[_Passed] = []
    last = len(step.arms) - 1
    index = row.arm
    while True:
        if queue := await economy.queue_for(run, step.arms[index], prompt):
            _move_past_all(step, row, passed)
            return Progress(step=row if passed else None, leaving=gathering.wait_in(queue, run.id))
        skipped = [step.arms[p.index] for p in passed if isinstance(p.why, Skipped)]
        moves_on = _moves_on(step) if index < last else ()
        answer = await call.open_call(run, step, step.arms[index], prompt, memory, moves_on, skipped)
        if isinstance(answer, Progress):
            return answer
        if isinstance(answer, Opened):
            _move_past_all(step, row, passed)
            row.fingerprint = fingerprints[index]
            return answer
        passed.append(_Passed(index, answer))
        if index < last and answer.error is not DailyCapError:
            index += 1
        elif skipped and answer.error in (DailyBudgetError, BudgetError):
            # The arms after the one that is down are too dear, so the run waits for that one.
            index = last = step.arms.index(skipped[-1])
            passed = [each for each in passed if each.index < index]
        else:
            return _refused(run, step, row, passed)


def _move_past_all(step: StepPlan, row: Step, passed: list[_Passed]) -> None:
    for each in passed:
        _move_past(row, unsent_error(step, step.arms[each.index], each.why))


def after_refusal(run: LiveRun, step: StepPlan, row: Step, refused: Refused) -> Progress:
    """For a line that a cap or a budget keeps out of its submission."""
    passed = [_Passed(row.arm, refused)]
    if row.arm == len(step.arms) - 1 or refused.error is DailyCapError:
        return _refused(run, step, row, passed)
    _move_past_all(step, row, passed)
    return Progress(step=row, leaving=HandBack(to_batch=True))


def _refused(run: LiveRun, step: StepPlan, row: Step, passed: list[_Passed]) -> Progress:
    errors = [unsent_error(step, step.arms[each.index], each.why) for each in passed]
    if run.row.batch_id and isinstance(errors[-1], DailyCapError | DailyBudgetError):
        return Progress(leaving=PauseBatch(str(errors[-1])))
    if isinstance(errors[-1], DailyCapError):
        return Progress(leaving=End(errors[-1]))
    for error in errors:
        _move_past(row, error)
    return Progress(step=row, leaving=_fail(row))


def unsent_error(step: StepPlan, arm: ArmPlan, why: Skipped | Refused) -> GenerationError:
    if why.error is DailyCapError:
        return DailyCapError(why.message)
    message = f"Step {step.name} on {arm.model} was not sent. {why.message}"
    return why.error(message, step=step.name, provider=arm.provider.name, model=arm.name)


def _after_failure(
    step: StepPlan, arm: ArmState, row: Step, settled: Settled, error: GenerationError
) -> Leaving | None:
    row.fingerprint = None
    is_last = row.arm == len(step.arms) - 1 or Outcome(error.code) not in _moves_on(step)
    if row.arm == len(step.arms) - 1 and (wait := _repeat(step, arm, row, settled)):
        return wait
    _move_past(row, error)
    return _fail(row) if is_last else None


def _repeat(step: StepPlan, arm: ArmState, row: Step, settled: Settled) -> Wait | None:
    """The request goes to the same arm again only if the provider surely did no work."""
    no_connection = not settled.connected
    if not settled.may_repeat:
        return None
    if no_connection and arm.down and not arm.answered_at:
        return None  # Nothing has ever answered at this address, so it is more likely wrong than down.
    delay = 2**row.tries * random.uniform(0.5, 1) if settled.retry_after is None else settled.retry_after
    # While the arm serves other runs, is at its limit or is down, being turned away says nothing of this run.
    is_busy = settled.limit_refills or arm.answered_at > row.tried_at > 0
    if is_busy or arm.down or (no_connection and arm.answered_at):
        row.tries = row.used_ms = 0
    row.tries += 1
    row.tried_at = clock.now()
    row.used_ms += round((settled.seconds + delay) * 1000)
    if settled.limit_refills:
        row.used_ms = 0  # Waiting for a limit uses none of the step's time.
    if row.tries > _MOST_REPEATS or row.used_ms >= step.spec.timeout_seconds * 1000:
        return None
    reason = (
        WaitReason.RATE_LIMIT if isinstance(settled.error, RateLimitedError) else WaitReason.PROVIDER_DOWN
    )
    wake_at = row.tried_at + int(delay * clock.SECOND)
    message = f"{arm.model} did not take the request. It is tried again from {clock.rfc3339(wake_at)}."
    return Wait(run_id=row.run_id, line=lines.RETRIES, reason=reason, message=message, wake_at=wake_at)


def _moves_on(step: StepPlan) -> tuple[Outcome, ...]:
    return _ALL_OUTCOMES if step.spec.fallback_on is None else tuple(map(Outcome, step.spec.fallback_on))


def _move_past(row: Step, error: GenerationError) -> None:
    note_failure(row, error)
    row.arm += 1
    row.tries = row.tried_at = row.used_ms = 0


def note_failure(row: Step, error: GenerationError) -> None:
    row.failures = jsontext.dumps([*json.loads(row.failures), error.error])


def _fail(row: Step) -> End:
    row.state = StepState.FAILED
    return End(with_arms(json.loads(row.failures)))


def with_arms(failures: list[dict[str, Any]]) -> GenerationError:
    """The last arm's error, listing what each arm did."""
    *earlier, last = failures
    fields = {name: value for name, value in last.items() if name not in ("code", "message")}
    arms = [{"outcome": failure["code"]} | failure for failure in failures]
    before = "; ".join(f"{failure['provider']}/{failure['model']}: {failure['code']}" for failure in earlier)
    message = f"{last['message']} Before it: {before}." if earlier else last["message"]
    return GenerationError.of(last["code"], message, **fields, arms=arms)
