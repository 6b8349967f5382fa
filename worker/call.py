"""One call: its row is committed before the request leaves, and settled before any error is raised."""

import asyncio
import logging
import time
from dataclasses import replace

from fullstop.common import clock, jsontext
from fullstop.common.money import usd
from fullstop.errors import GenerationError
from fullstop.rules.plan import ArmPlan, StepPlan
from fullstop.rules.prompts import Prompt
from fullstop.store.text_sql import Row

from . import guard, remedies
from .completion import Completion
from .cost import call_cost
from .guard import Verdict
from .live import LiveRun, Stopped
from .redact import Redactor
from .turn import take_turn

log = logging.getLogger("fullstop.worker")
_REJECTED_TEXT_KEPT = 20_000


async def make_call(
    run: LiveRun, step: StepPlan, arm: ArmPlan, prompt: Prompt, seconds: float, tries: int
) -> tuple[Verdict, GenerationError | None, float]:
    """Gives the guard's verdict, the error it amounts to, and the seconds the call took."""
    await run.save()
    context = run.context
    cap = arm.cap(prompt.items, context.runtime.reasoners)
    exchange = await context.transport.prepare(arm, prompt, cap)
    completion, stopped = exchange.completion, None
    start = await take_turn(run, step, arm, prompt, cap, tries)
    run.calls_in_step += 1
    try:
        if (early := start - clock.now()) > 0:
            await run.sleep(early / clock.SECOND)
        sent = time.monotonic()
        try:
            await run.within(seconds, exchange.send)
        except TimeoutError:
            completion.break_off("timeout", f"no whole answer within {step.spec.timeout_seconds:g} s")
        except Stopped as stop:
            if not exchange.started:
                raise
            stopped = stop
            completion.break_off("lost", stop.why.value.lower())
    finally:
        context.call_slots.release()
    took = time.monotonic() - sent
    # Should anything below fail, the row still says that a request went out.
    run.unsaved.call = {"outcome": "unknown", "message": "The answer could not be read."}

    await exchange.read()
    if guard.is_slow(completion):
        verdict = await asyncio.to_thread(guard.judge, completion, step, arm, prompt, cap)
    else:
        verdict = guard.judge(completion, step, arm, prompt, cap)
    error = _settle(run, step, arm, cap, completion, verdict, took)
    if stopped:
        raise stopped
    return verdict, error, took


def _settle(
    run: LiveRun,
    step: StepPlan,
    arm: ArmPlan,
    cap: int | None,
    completion: Completion,
    verdict: Verdict,
    took: float,
) -> GenerationError | None:
    runtime, usage = run.context.runtime, completion.total_usage()
    redact = Redactor(arm.provider, completion.token)
    blocks = [redact.word(block) for block in completion.blocks[:20]]
    row: Row = {
        "outcome": verdict.outcome,
        "model": redact.word(completion.model or arm.name),
        "finish_reason": completion.finish_reason and redact.word(completion.finish_reason),
        "input_tokens": usage.input_tokens,
        "cached_tokens": usage.cached_tokens,
        "output_tokens": usage.output_tokens,
        "reasoning_tokens": usage.reasoning_tokens,
        "cost": call_cost(arm, completion, verdict),
        "latency_ms": round(took * 1000),
        "request_id": completion.request_id and redact.word(completion.request_id),
        "blocks": jsontext.dumps(blocks),
    }
    error = None
    if verdict.outcome != "ok":
        verdict = replace(verdict, reason=redact.text(verdict.reason))
        shown = {name: row[name] for name in ("model", "finish_reason", "output_tokens", "reasoning_tokens")}
        fields = {
            "step": step.name,
            "provider": arm.provider.name,
            "max_tokens": cap,
            "blocks": blocks,
        } | shown
        if verdict.outcome == "refused":
            fields |= {"category": completion.category and redact.word(completion.category)}
            fields |= {"explanation": verdict.reason or None}
        if verdict.out_of_credit:
            fields["out_of_credit"] = True
        row["message"] = remedies.explain(verdict, arm, fields, completion.status)
        if completion.text:
            row["rejected_text"] = jsontext.dumps(redact.exact(completion.text[:_REJECTED_TEXT_KEPT]))
        error = GenerationError.of(verdict.outcome, row["message"], **fields)

    run.unsaved.call = row
    if verdict.outcome == "rate_limited":
        run.unsaved.retry_after = verdict.retry_after or 0
    if usage.reasoning_tokens and arm.model not in runtime.reasoners and not completion.model:
        runtime.reasoners.add(arm.model)
        run.unsaved.reasoner = arm.model
    if log.isEnabledFor(level := logging.WARNING if error else logging.DEBUG):
        fields = {"run_id": run.id, "step": step.name, "model": arm.model, "outcome": verdict.outcome}
        log.log(
            level, "call", extra={"fields": fields | {"cost_usd": usd(row["cost"]), "ms": row["latency_ms"]}}
        )
    return error
