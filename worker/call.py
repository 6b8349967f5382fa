"""One call: its row is committed before the request leaves, and whatever happens then, the row is settled."""

import asyncio
import time
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from fullstop.common import clock
from fullstop.common.memory import Hold
from fullstop.errors import RunInterruptedError
from fullstop.limits import arms
from fullstop.limits.reserve import Granted, Lost, Refused, Reservation, Skipped, Waiting
from fullstop.rules import sending
from fullstop.rules.plan import ArmPlan, Plan, StepPlan
from fullstop.rules.prompts import Prompt
from fullstop.runs.progress import End, Gone, HandBack, Progress
from fullstop.store.tables.ledger import Call, Outcome
from fullstop.store.tables.runs import RunKind, Step

from . import caching, settle, wires
from .live import LiveRun, Stop, Stopped
from .settle import Sent, Settled
from .transport import Exchange

# An input is held as stored, as parsed, as rendered and in the request's body.
_COPIES = 4
_SHUT_DOWN = (
    "The worker was shut down while this run's call was in flight. Resume it to go on from its last finished"
    " step, and consider a longer FULLSTOP_DRAIN_SECONDS."
)


@dataclass(slots=True)
class Opened:
    """A call whose pending row is committed."""

    sent: Sent
    granted: Granted
    exchange: Exchange


def bytes_to_prepare(run: LiveRun, plan: Plan, step: StepPlan) -> int:
    return _COPIES * (len(plan.source) + run.prompt_size(step))


async def open_call(
    run: LiveRun,
    step: StepPlan,
    arm: ArmPlan,
    prompt: Prompt,
    memory: Hold,
    moves_on: Container[Outcome] = (),
    skipped: Sequence[ArmPlan] = (),
) -> Opened | Skipped | Refused | Progress:
    """Gives a Progress if the run leaves this worker instead."""
    context = run.context
    run.provider = arm.provider.name
    cap = arm.cap(prompt.items, context.runtime.rules.reasoners)
    in_background = _goes_in_background(run, arm)
    exchange = await context.transport.prepare(
        arm, prompt, await _request(run, arm, prompt, cap, in_background), memory
    )
    if context.draining:
        return Progress(leaving=HandBack())
    worst_case = arm.worst_case(prompt, cap)
    pending = pending_call(run, step, arm, cap, prompt.items, worst_case)
    passed = tuple(map(settle.arm_id, skipped))
    reservation = Reservation(
        pending, run.claim, arm.provider, settle.arm_id(arm), worst_case, moves_on, passed
    )
    match await _reserve(run, reservation):
        case Granted() as granted:
            run.may_free_others |= granted.may_free_others
            if arms.is_watched(granted.arm, granted.start_at):
                context.watched_arms.add(granted.arm.id)
            else:
                context.watched_arms.discard(granted.arm.id)
            # The guard needs only the prompt's text, so its pictures are not held while the call runs.
            sent = Sent(step, arm, replace(prompt, images=[], files=[]), pending, in_background)
            return Opened(sent, granted, exchange)
        case Waiting():
            return Progress(leaving=Gone())
        case Lost():
            return Progress(unsent_call_id=pending.id, leaving=Gone())
        case turned_away:
            return turned_away


def _goes_in_background(run: LiveRun, arm: ArmPlan) -> bool:
    """A stock RQ worker collects nothing, and a probe is meant to answer at once."""
    if not run.context.has_collector or run.row.kind is not RunKind.GENERATE:
        return False
    return sending.in_background(arm, run.context.runtime.rules.reasoners)


async def _request(
    run: LiveRun, arm: ArmPlan, prompt: Prompt, cap: int | None, in_background: bool
) -> wires.Request:
    request = wires.request(arm, prompt, cap)
    if in_background:
        request = wires.unstreamed(request)
        request[1]["background"] = True
    await caching.mark(run, arm, prompt, request[1])
    return request


def pending_call(
    run: LiveRun, step: StepPlan, arm: ArmPlan, cap: int | None, items: int | None, worst_case: int | None
) -> Call:
    call_id = clock.new_id()
    return Call(
        id=call_id,
        run_id=run.id,
        rule_id=run.row.rule_id,
        key=run.row.key,
        labels=run.row.labels,
        step=step.name,
        outcome=Outcome.PENDING,
        provider=arm.provider.name,
        model=arm.name,
        max_tokens=cap,
        items=items,
        reserved=worst_case or 0,
        day="",
        gated=bool(arm.provider.max_concurrency),
        created_at=clock.time_of(call_id),
    )


async def _reserve(run: LiveRun, reservation: Reservation) -> Granted | Skipped | Refused | Waiting | Lost:
    while True:
        asked = time.monotonic()
        answer = await run.context.reserve(reservation)
        # After a freeze, a grant from before it proves nothing: the run may have been swept since.
        if not isinstance(answer, Granted) or time.monotonic() - asked < run.context.lease.seconds / 2:
            return answer


async def make(run: LiveRun, opened: Opened, row: Step) -> Settled:
    """Send the request and judge what comes. A whole answer is stored and put in `row`."""
    sent, exchange = opened.sent, opened.exchange
    if (early := opened.granted.start_at - clock.now()) > 0:
        await asyncio.sleep(early / clock.SECOND)
    if run.context.draining or run.stopped:
        return Settled(Progress(unsent_call_id=sent.call.id, leaving=HandBack()))
    with exchange:
        began, stopped = time.monotonic(), None
        try:
            await run.within(
                sent.step.spec.timeout_seconds - row.used_ms / 1000, lambda: exchange.send(run.untimed)
            )
        except TimeoutError:
            exchange.completion.break_off(
                "timeout", f"no whole answer within {sent.step.spec.timeout_seconds:g} s"
            )
        except Stopped as stop:
            if not exchange.started:
                return Settled(Progress(unsent_call_id=sent.call.id, leaving=HandBack()))
            stopped = stop.why
            exchange.completion.break_off("lost", stop.why.value)
        settled = await settle.settle(run.context, sent, exchange.read, time.monotonic() - began, row)
    if stopped and settled.error:
        settled.progress.arm_report = None  # The provider is not to blame.
        fields = {"step": sent.step.name, "provider": sent.arm.provider.name, "model": sent.arm.name}
        interrupted = End(RunInterruptedError(_SHUT_DOWN, **fields))
        settled.progress.leaving = interrupted if stopped is Stop.SHUTDOWN else Gone()
    return settled
