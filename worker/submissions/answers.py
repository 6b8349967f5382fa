"""What came of a submission's lines goes through the same wire reader, guard, ledger and chain as any call."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import replace
from functools import partial

from pydantic_core import to_json

from fullstop.common import clock
from fullstop.errors import GenerationError
from fullstop.limits.reserve import is_claimed_by
from fullstop.rules.plan import ArmPlan, Plan, StepPlan
from fullstop.rules.prompts import Prompt
from fullstop.runs.progress import End, Gone, HandBack
from fullstop.store.blobs import MissingBlob
from fullstop.store.tables.limits import ArmState
from fullstop.store.tables.runs import Step, StepState
from fullstop.submissions import tending
from fullstop.submissions.tending import OpenLine

from .. import call, chain, job, settle
from ..completion import Completion
from ..live import LiveRun
from ..response import read_body
from ..settle import Sent, Settled
from .held import HeldSubmission
from .protocol import Result, call_id_of

Reader = Callable[[ArmPlan], Completion]
_LINES_AT_ONCE = 100
_BYTES_AT_ONCE = 8 * 2**20


def read_result(result: Result, arm: ArmPlan) -> Completion:
    if result.body is None:
        return never_run()
    completion = Completion(status=result.status, request_id=result.request_id)
    read_body(result.body, arm, completion)
    if result.unbilled:
        completion.cost = 0
    return completion


def never_run() -> Completion:
    return Completion(broken="skipped", cause="its submission ended before the provider ran it")


async def record_results(held: HeldSubmission, results: AsyncIterator[Result]) -> int:
    """Gives how many answers were read. One that was recorded before is passed over."""
    readers: dict[str, Reader] = {}
    count = size = 0
    async for result in results:
        # A line that could not be read may have been an answer.
        count += not result.line_id or (result.body is not None and result.status < 300)
        size += len(to_json(result.body))
        readers[call_id_of(result.line_id)] = partial(read_result, result)
        if len(readers) >= _LINES_AT_ONCE or size >= _BYTES_AT_ONCE:
            await _record(held, readers)
            readers, size = {}, 0
    await _record(held, readers)
    return count


async def record_rest(held: HeldSubmission, read: Reader, final: bool = True) -> None:
    """The same for every line that is still out. Unless that is `final`, a result can still replace it."""
    after = ""
    while lines := await held.database.read(tending.lines_of, held.row.id, after):
        await _record(held, {line.call_id: read for line in lines}, final)
        after = lines[-1].call_id


async def _record(held: HeldSubmission, readers: Mapping[str, Reader], final: bool = True) -> None:
    lines = await held.database.read(tending.open_lines, held.row.id, list(readers))
    recorded = (_record_line(held, line, readers[line.call.id], final) for line in lines)
    for failure in await asyncio.gather(*recorded, return_exceptions=True):
        if failure:
            raise failure


async def _record_line(held: HeldSubmission, out: OpenLine, read: Reader, final: bool) -> None:
    run = LiveRun(held.context, out.run, out.call.id)
    plan = await run.plan()
    position, step = next((i, step) for i, step in enumerate(plan.steps) if step.name == out.call.step)
    arm, row = step.arms[out.line.arm], run.step_row(step, position)
    was_answered, row.state, row.fingerprint = (
        row.state is StepState.SUCCEEDED,
        StepState.PENDING,
        out.line.fingerprint,
    )
    pending = out.call.clone()
    pending.message = None  # A cancel has left its own.
    with held.context.request_memory.hold() as memory:
        await memory.take(call.bytes_to_prepare(run, plan, step))
        sent = Sent(step, arm, await _prompt(run, plan, step), pending)
        seconds = (clock.now() - pending.created_at) / clock.SECOND
        settled = await settle.settle(held.context, sent, lambda: _read(read, arm), seconds, row)
    progress = settled.progress
    if progress.call:
        progress.call.settled = progress.collected = final
    if pending.economy:
        # A day in a batch says nothing of the arm's health, and uses none of the step's time.
        progress.arm_report, settled.seconds = None, 0
    if is_claimed_by(run.row, run.claim):
        _move_on(run, plan, sent, row, settled)
    else:
        # Its run has ended or gone on. A whole answer is still stored, so that a resume gets it free.
        progress.step, progress.leaving = None if was_answered or settled.error else row, Gone()
    if isinstance(leaving := (await job.record(run, progress)).leaving, End):
        job.log_end(run, leaving.error)


def _move_on(run: LiveRun, plan: Plan, sent: Sent, row: Step, settled: Settled) -> None:
    progress = settled.progress
    chain.conclude(sent, ArmState(id=settle.arm_id(sent.arm), model=sent.arm.model), row, settled)
    if sent.step is plan.steps[-1] and row.state is StepState.SUCCEEDED:
        progress.leaving = End()
    progress.leaving = progress.leaving or HandBack(to_batch=sent.call.economy)


async def _read(read: Reader, arm: ArmPlan) -> Completion:
    return await asyncio.to_thread(read, arm) if arm.images_asked else read(arm)


async def _prompt(run: LiveRun, plan: Plan, step: StepPlan) -> Prompt:
    """The guard judges an answer against what was asked."""
    try:
        prompt = await run.render(step, plan.defaults)
    except (GenerationError, MissingBlob):
        prompt = step.sketch(plan.defaults)  # The run was pruned. Its call still belongs on the ledger.
    return replace(prompt, images=[], files=[])
