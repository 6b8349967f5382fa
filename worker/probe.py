"""A probe: every arm gets one call, whatever the others did."""

import json

from fullstop.common.memory import Hold
from fullstop.errors import TemplateError
from fullstop.rules.plan import HARD_PROMPT, Plan, StepPlan
from fullstop.runs import probes
from fullstop.runs.progress import End, HandBack, Progress
from fullstop.store.pools import WRITE
from fullstop.store.tables.runs import RunKind, Step, StepState

from . import call, chain
from .call import Opened
from .live import LiveRun


async def advance(run: LiveRun, plan: Plan) -> Progress:
    for position, step in enumerate(plan.probed_steps(hard=run.row.kind is RunKind.HARD_PROBE)):
        row = run.step_row(step, position)
        if row.arm < len(step.arms):
            return await _try_arm(run, plan, step, row)
    failures = _failures(run)
    return Progress(leaving=End(chain.with_arms(failures) if failures else None))


async def _try_arm(run: LiveRun, plan: Plan, step: StepPlan, row: Step) -> Progress:
    with run.context.request_memory.hold() as memory:
        await memory.take(call.bytes_to_prepare(run, plan, step))
        opened = await _open(run, plan, step, row, memory)
        if isinstance(opened, Progress):
            return opened
        # The step's output is the first whole answer, so a later one must not take its place.
        answer = Step(run_id=run.id, name=row.name, position=row.position) if row.output else row
        settled = await call.make(run, opened, answer)
    if settled.progress.call and answer.output:
        kept = probes.answer_row(answer, settled.progress.call.id)
        await run.context.runtime.database.run(WRITE, probes.keep, kept, retry_forever=True)
    if settled.error:
        chain.note_failure(row, settled.error)
    if settled.progress.call:
        settled.progress.step = _to_arm(row, step, row.arm + 1)
    return settled.progress


async def _open(run: LiveRun, plan: Plan, step: StepPlan, row: Step, memory: Hold) -> Opened | Progress:
    if run.context.draining:
        return Progress(leaving=HandBack())
    try:
        prompt = HARD_PROMPT if run.row.kind is RunKind.HARD_PROBE else await run.render(step, plan.defaults)
    except TemplateError:
        if not _failures(run):
            raise
        # It needs the output of a step that no arm could give.
        return Progress(step=_to_arm(row, step, len(step.arms)))
    arm = step.arms[row.arm]
    answer = await call.open_call(run, step, arm, prompt, memory)
    if isinstance(answer, Opened | Progress):
        return answer
    chain.note_failure(row, chain.unsent_error(step, arm, answer))
    return Progress(step=_to_arm(row, step, row.arm + 1))


def _to_arm(row: Step, step: StepPlan, index: int) -> Step:
    row.arm = index
    if index == len(step.arms) and row.output is None:
        row.state = StepState.FAILED
    return row


def _failures(run: LiveRun) -> list[dict[str, object]]:
    steps = sorted(run.steps.values(), key=lambda step: step.position)
    return [failure for step in steps for failure in json.loads(step.failures)]
