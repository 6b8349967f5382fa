"""Getting a call its turn and its budget. When this returns, the call's pending row is committed."""

import time
from contextlib import ExitStack, suppress

from fullstop.common import clock
from fullstop.errors import DailyBudgetError
from fullstop.rules.plan import ArmPlan, StepPlan
from fullstop.rules.prompts import Prompt
from fullstop.store import days
from fullstop.store.calls import Granted, Lost, OverBudget, Reservation, Turn

from .live import LiveRun, Stop, Stopped

_UNREPORTED = dict.fromkeys(("input_tokens", "output_tokens", "reasoning_tokens", "cost", "latency_ms"))


async def take_turn(
    run: LiveRun, step: StepPlan, arm: ArmPlan, prompt: Prompt, cap: int | None, tries: int
) -> int:
    """Gives the time at which the request may leave. The caller then holds a call slot, and must free it."""
    lines, gates = run.context.lines, (arm.provider.name, arm.model)
    worst_case = arm.worst_case(prompt, cap)
    name, joined = lines.busy(gates, tries), None
    with ExitStack() as place:
        while True:
            if name and name != joined:
                place.close()
                joined, line = name, lines.line(name, tries)
                if name in gates:
                    place.enter_context(lines.parking())
                await run.within(None, line.head.acquire)
                place.callback(line.head.release)
            if joined:
                line.may_move.clear()
            match await _ask(run, _opening(run, step, arm, prompt, cap, worst_case)):
                case Granted(at):
                    return at
                case Lost():
                    raise Stopped(Stop.LOST)
                case OverBudget(message):
                    fields = {
                        "step": step.name,
                        "provider": arm.provider.name,
                        "model": arm.name,
                        "max_tokens": cap,
                    }
                    raise DailyBudgetError(
                        f"Step {step.name} on {arm.model} was not sent. {message}", **fields
                    )
                case wait:
                    if run.context.draining and not run.calls_in_step and not run.probe:
                        raise Stopped(Stop.HAND_BACK)
                    if (name := wait.line) == joined:
                        with suppress(TimeoutError):
                            await run.within(wait.seconds, line.may_move.wait)


async def _ask(run: LiveRun, reservation: Reservation) -> Turn:
    context = run.context
    if run.stopped or context.call_slots.locked():
        await run.within(None, context.call_slots.acquire)
    else:
        await context.call_slots.acquire()
    turn: Turn = Lost()
    try:
        while True:
            asked = time.monotonic()
            turn = await context.open(reservation)
            reservation.again = isinstance(turn, Granted)
            # After a freeze, a "go" from before it proves nothing: the run may have been swept since.
            if not reservation.again or time.monotonic() - asked < context.lease.seconds / 2:
                break
    finally:
        if not isinstance(turn, Granted):
            context.call_slots.release()
    if isinstance(turn, Granted | Lost):
        # If the row is there and the request never leaves, this is what it comes to.
        run.unsaved.call_id = reservation.call["id"]
        run.unsaved.call = {
            "outcome": "error",
            "cost": 0,
            "message": "The run ended before this request was sent.",
        }
    return turn


def _opening(
    run: LiveRun, step: StepPlan, arm: ArmPlan, prompt: Prompt, cap: int | None, worst_case: int | None
) -> Reservation:
    call_id = clock.new_id()
    now = clock.time_of(call_id)
    call = {
        "id": call_id,
        "run_id": run.id,
        "rule_id": run.row["rule_id"],
        "key": run.row["key"],
        "labels": run.row["labels"],
        "step": step.name,
        "outcome": "pending",
        "provider": arm.provider.name,
        "model": arm.name,
        "max_tokens": cap,
        "items": prompt.items,
        "reserved": worst_case or 0,
        "day": days.rule_day(run.rule["id"], run.rule["timezone"], now),
        "gated": bool(arm.provider.max_concurrency),
        "settled": False,
        "created_at": now,
    }
    budgets = days.budgets(run.rule, run.context.runtime.global_budget, now)
    return Reservation(call | _UNREPORTED, run.token, arm.provider, arm.model, worst_case, budgets)
