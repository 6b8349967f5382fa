"""The way of a run, from its claim until it leaves this worker.

A job takes the run on from its rows. Each round makes one call at most and records it, so that between calls
the run can go to any other worker.
"""

import logging
from collections.abc import MutableMapping

from fullstop.common import clock
from fullstop.errors import GenerationError, Problem, ProviderError
from fullstop.queues import TakenJob
from fullstop.rules.plan import Plan
from fullstop.runs.progress import End, Gone, HandBack, Progress
from fullstop.store.tables.runs import RunKind, StepState, Wait

from . import caching, chain, probe
from .context import WorkerContext
from .live import LiveRun
from .settle import internal_error, numbers_only

log = logging.getLogger("fullstop.worker")


async def run_job(context: WorkerContext, job: TakenJob, live: MutableMapping[str, LiveRun]) -> None:
    """A failed run's error is recorded first and then raised, for RQ's failed registry."""
    await context.lease.held()
    claim = clock.new_id()
    claimed = await context.claim((job.job_id, claim))
    if claimed is None:
        return  # Another delivery of this job was first, or the run was cancelled.
    run = live[claim] = LiveRun(context, claimed, claim)
    try:
        progress = Progress()
        while progress.leaving is None:
            progress = await record(run, await _advance(run))
            if run.warming:
                await caching.end_warm_up(run, progress)
    finally:
        del live[claim]
    _tell_the_sweep(run, progress)
    if isinstance(progress.leaving, End):
        job.run_id = run.id
        log_end(run, progress.leaving.error)
        if progress.leaving.error:
            raise progress.leaving.error


async def _advance(run: LiveRun) -> Progress:
    try:
        plan = await _ready_plan(run)
        take_step = _generate if run.row.kind is RunKind.GENERATE else probe.advance
        progress = await take_step(run, plan)
    except GenerationError as error:
        return Progress(leaving=End(error))
    except Exception as bug:
        return Progress(leaving=End(internal_error(run.id, bug)))
    if progress.leaving is None and run.context.draining:
        progress.leaving = HandBack()
    return progress


async def _generate(run: LiveRun, plan: Plan) -> Progress:
    for position, step in enumerate(plan.steps):
        row = run.step_row(step, position)
        if row.state is not StepState.SUCCEEDED:
            progress = await chain.advance(run, plan, step, row)
            if step is plan.steps[-1] and progress.step and progress.step.state is StepState.SUCCEEDED:
                progress.leaving = End()
            return progress
    return Progress(leaving=End())


async def _ready_plan(run: LiveRun) -> Plan:
    """A key missing for a later step is found now, before an earlier step is paid for."""
    try:
        plan = await run.plan()
    except Problem as problem:
        raise ProviderError(f"{problem.detail} (on the worker). Nothing was sent.") from None
    for arm in plan.arms:
        if missing := arm.provider.missing_setting():
            message = (
                f"{missing} is not set, and {arm.model} needs it. Set it for the worker. Nothing was sent."
            )
            raise ProviderError(message, provider=arm.provider.name, model=arm.name)
    return plan


async def record(run: LiveRun, progress: Progress) -> Progress:
    """Gives what was recorded. The marker must clear and the row settle, even if the database refuses the answer."""
    if isinstance(progress.leaving, Gone) and not (progress.call or progress.unsent_call_id):
        return progress
    try:
        await run.record(progress)
    except Exception as refusal:
        error = internal_error(run.id, refusal)
        call = progress.call and numbers_only(progress.call, str(error))
        progress = Progress(call, progress.unsent_call_id, leaving=End(error), collected=progress.collected)
        await run.record(progress)
    return progress


def _tell_the_sweep(run: LiveRun, progress: Progress) -> None:
    runtime = run.context.runtime
    if run.row.batch_id:
        runtime.batch_has_room.set()
    if progress.submitted or run.row.economy:
        run.context.expect_submissions()
    joined_a_line = isinstance(progress.leaving, Wait | Gone) and not runtime.has_waiting_runs
    if joined_a_line or (run.may_free_others and runtime.has_waiting_runs):
        runtime.line_may_move.set()


def log_end(run: LiveRun, error: GenerationError | None) -> None:
    fields = {
        "run_id": run.id,
        "rule_id": run.row.rule_id,
        "status": "failed" if error else "succeeded",
        "code": error and error.code,
    }
    log.log(logging.ERROR if error else logging.INFO, "run_ended", exc_info=error, extra={"fields": fields})
