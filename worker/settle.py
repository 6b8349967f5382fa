"""Settling a call: the guard's verdict becomes its usage row, its step's output or its error, and news of its arm."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from fullstop.common import clock, jsontext
from fullstop.common.money import usd
from fullstop.errors import GenerationError, Problem
from fullstop.limits import arms
from fullstop.limits.arms import Answered, ArmReport, Failed, Throttled
from fullstop.rules.plan import ArmPlan, StepPlan
from fullstop.rules.prompts import Prompt
from fullstop.runs import outputs
from fullstop.runs.progress import End, InBackground, Progress, Submitted
from fullstop.store.tables.ledger import Call, Outcome
from fullstop.store.tables.runs import Step, StepState
from fullstop.store.tables.submissions import Submission, SubmissionKind, SubmissionState, SubmittedCall

from . import allowances, guard, remedies
from .completion import Completion
from .context import WorkerContext
from .cost import call_cost, call_savings
from .guard import Verdict
from .redact import Redactor

log = logging.getLogger("fullstop.worker")
_REJECTED_TEXT_KEPT = 20_000
# A 5xx that comes sooner than this, with no sign of work, is taken as the provider's front door failing.
_FAST_FAILURE_SECONDS = 5


@dataclass(slots=True)
class Sent:
    """What was asked."""

    step: StepPlan
    arm: ArmPlan
    prompt: Prompt
    call: Call  # Its pending row.
    in_background: bool = False


@dataclass(slots=True)
class Settled:
    progress: Progress
    error: GenerationError | None = None
    # True if the provider surely did no work, and asking again may help.
    may_repeat: bool = False
    retry_after: float | None = None
    connected: bool = True
    seconds: float = 0
    limit_refills: bool = False  # True for a 429 that waiting is expected to end.


def arm_id(arm: ArmPlan) -> str:
    return arms.arm_id(arm.model, arm.provider.base_url)


async def settle(
    context: WorkerContext, sent: Sent, read: Callable[[], Awaitable[Completion]], seconds: float, row: Step
) -> Settled:
    """A whole answer is stored and put in `row`. It never raises, since the row must say that a request went out."""
    call = sent.call.clone()
    call.outcome, call.settled, call.latency_ms = Outcome.UNKNOWN, True, round(seconds * 1000)
    try:
        completion = await read()
        if sent.in_background and completion.handle and not completion.broken:
            return Settled(_left_in_background(sent, completion.handle, row))
        verdict = await _judge(completion, sent)
        error = _fill_in(call, sent, completion, verdict)
        if error is None:
            await _store_answer(context, sent, verdict.output, row)
    except Exception as bug:
        failure = internal_error(call.run_id, bug)
        return Settled(Progress(numbers_only(call, str(failure)), leaving=End(failure)))
    progress = Progress(call, arm_report=_arm_report(context, sent, completion, verdict))
    if call.outcome is Outcome.UNKNOWN and call.cost is None:
        progress.submitted = _cost_lookup(sent, call, row)
    reasoners = context.runtime.rules.reasoners
    if call.reasoning_tokens and sent.arm.model not in reasoners and not completion.model:
        reasoners.add(sent.arm.model)
        progress.reasoner = sent.arm.model
    _log(call, sent.arm)
    return Settled(
        progress, error, verdict.may_repeat, verdict.retry_after, completion.broken != "unsent", seconds
    )


def _left_in_background(sent: Sent, handle: str, row: Step) -> Progress:
    submitted = _submitted(SubmissionKind.BACKGROUND, sent.call, handle, row)
    seconds_left = sent.step.spec.timeout_seconds - row.used_ms / 1000
    submitted.submission.deadline = sent.call.created_at + int(seconds_left * clock.SECOND)
    return Progress(step=row, submitted=submitted, leaving=InBackground(sent.call.id))


def _cost_lookup(sent: Sent, call: Call, row: Step) -> Submitted | None:
    """Only OpenRouter can say afterwards what a call cost."""
    if sent.arm.provider.price_list != "openrouter" or call.request_id is None:
        return None
    return _submitted(SubmissionKind.COST_LOOKUP, call, call.request_id, row)


def _submitted(kind: SubmissionKind, call: Call, handle: str, row: Step) -> Submitted:
    now = clock.now()
    submission = Submission(
        id=call.id,
        kind=kind,
        state=SubmissionState.OPEN,
        provider=call.provider,
        model=call.model,
        lines=1,
        handle=handle,
        sent_at=now,
        due_at=now + clock.SECOND // 2,
    )
    line = SubmittedCall(
        call_id=call.id,
        submission_id=call.id,
        run_id=call.run_id,
        arm=row.arm,
        fingerprint=row.fingerprint or "",
    )
    return Submitted(submission, line)


async def _judge(completion: Completion, sent: Sent) -> Verdict:
    given = (completion, sent.step, sent.arm, sent.prompt, sent.call.max_tokens)
    if guard.is_slow(completion, sent.step):
        return await asyncio.to_thread(guard.judge, *given)
    return guard.judge(*given)


async def _store_answer(context: WorkerContext, sent: Sent, output: Any, row: Step) -> None:
    if sent.step.spec.kind == "image":
        storing = outputs.store_images(
            context.runtime.blobs, row, [(image.media_type, image.data) for image in output]
        )
        await context.lease.writes.over("picture", storing)
    else:
        await outputs.store_json(context.runtime.blobs, row, output)
    row.state, row.answered_at = StepState.SUCCEEDED, clock.now()


def _fill_in(call: Call, sent: Sent, completion: Completion, verdict: Verdict) -> GenerationError | None:
    """Gives the error that the verdict amounts to."""
    arm, usage = sent.arm, completion.total_usage()
    redact = Redactor(arm.provider, completion.token)
    blocks = [redact.word(block) for block in completion.blocks[:20]]
    call.outcome = Outcome(verdict.outcome)
    call.model = redact.word(completion.model or arm.name)
    call.finish_reason = completion.finish_reason and redact.word(completion.finish_reason)
    call.input_tokens, call.cached_tokens = usage.input_tokens, usage.cached_tokens
    call.output_tokens, call.reasoning_tokens = usage.output_tokens, usage.reasoning_tokens
    call.cost = call_cost(arm, completion, verdict, call.economy)
    call.cache_saving, call.economy_saving = call_savings(arm, completion, call.cost, call.economy)
    call.request_id = completion.request_id and redact.word(completion.request_id)
    call.blocks = jsontext.dumps(blocks)
    if call.outcome is Outcome.OK:
        return None

    worked = bool(blocks or usage.input_tokens or usage.output_tokens)
    is_fast = (call.latency_ms or 0) < _FAST_FAILURE_SECONDS * 1000
    call.failed_fast = (completion.status or 0) >= 500 and is_fast and call.cost is None and not worked
    verdict = replace(verdict, reason=redact.text(verdict.reason))
    fields: dict[str, Any] = {
        "step": call.step,
        "provider": call.provider,
        "model": call.model,
        "max_tokens": call.max_tokens,
        "blocks": blocks,
        "finish_reason": call.finish_reason,
        "output_tokens": call.output_tokens,
        "reasoning_tokens": call.reasoning_tokens,
    }
    if call.outcome is Outcome.REFUSED:
        fields["category"] = completion.category and redact.word(completion.category)
        fields["explanation"] = verdict.reason or None
    if verdict.out_of_credit:
        fields["out_of_credit"] = True
    call.message = remedies.explain(verdict, arm, fields, completion.status)
    if completion.text:
        call.rejected_text = jsontext.dumps(redact.exact(completion.text[:_REJECTED_TEXT_KEPT]))
    return GenerationError.of(verdict.outcome, call.message, **fields)


def _arm_report(
    context: WorkerContext, sent: Sent, completion: Completion, verdict: Verdict
) -> ArmReport | None:
    key, news = arm_id(sent.arm), _news(completion, verdict)
    if not isinstance(news, Answered) or news.seconds_per_call:
        context.watched_arms.add(key)
    return ArmReport(key, sent.arm.model, sent.call.created_at, news) if key in context.watched_arms else None


def _news(completion: Completion, verdict: Verdict) -> Answered | Failed | Throttled:
    """The cause is shown to other runs, so it holds none of the provider's words, which can quote a prompt."""
    if verdict.outcome == Outcome.RATE_LIMITED:
        return Throttled(verdict.retry_after or 0)
    if completion.status is None:
        return Failed(completion.cause)
    if completion.status >= 500:
        return Failed(f"HTTP {completion.status}")
    if verdict.may_repeat:
        return Failed("it is overloaded")
    if completion.allowances:
        return Answered(allowances.seconds_per_call(completion.allowances, completion.total_usage()))
    return Answered()


def _log(call: Call, arm: ArmPlan) -> None:
    if log.isEnabledFor(level := logging.DEBUG if call.outcome is Outcome.OK else logging.WARNING):
        fields = {"run_id": call.run_id, "step": call.step, "model": arm.model, "outcome": call.outcome}
        log.log(level, "call", extra={"fields": fields | {"cost_usd": usd(call.cost), "ms": call.latency_ms}})


def internal_error(run_id: str, cause: Exception) -> GenerationError:
    if isinstance(cause, Problem):
        return GenerationError(cause.detail)
    log.error("internal_error", exc_info=cause, extra={"fields": {"run_id": run_id}})
    return GenerationError(f"Fullstop failed ({type(cause).__name__}). See the worker's log.")


def numbers_only(call: Call, message: str) -> Call:
    """The row without the provider's words, for when those cannot be read or stored. Its cost stays."""
    bare = call.clone()
    bare.outcome = Outcome.UNKNOWN if call.outcome is Outcome.UNKNOWN else Outcome.ERROR
    bare.finish_reason = bare.request_id = bare.blocks = bare.rejected_text = None
    bare.message = message
    return bare
