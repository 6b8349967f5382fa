"""The way of a run, from its claim to its end."""

import logging

from fullstop.common import clock
from fullstop.errors import GenerationError, Problem, ProviderError, RunInterruptedError
from fullstop.queues import TakenJob
from fullstop.rules.plan import Plan

from .chain import run_chain
from .context import WorkerContext
from .live import LiveRun, Stop, Stopped
from .probe import run_probe

log = logging.getLogger("fullstop.worker")
_SHUT_DOWN = (
    "The worker was shut down before this run could finish. Resume it to go on from its last finished step,"
    " and consider a longer FULLSTOP_DRAIN_SECONDS."
)


async def run_job(context: WorkerContext, taken: TakenJob) -> None:
    """A failed run's error is recorded first and then rethrown, for RQ's failed registry."""
    await context.lease.held()
    token = clock.new_id()
    claimed = await context.claim((taken.job_id, token))
    if claimed is None:
        return  # Another delivery of this job was first, or the run was cancelled.
    taken.run_id = claimed.run["id"]
    if claimed.refusal:
        raise claimed.refusal

    with LiveRun(context, claimed, token) as run:
        try:
            await _generate(run)
            await run.finish()
        except Stopped as stopped:
            await _leave(run, stopped.why)
        except GenerationError as error:
            await run.finish(error)
            raise
        except Exception as bug:
            log.exception("internal_error", extra={"fields": {"run_id": run.id}})
            await run.give_up(
                GenerationError(f"Fullstop failed ({type(bug).__name__}). See the worker's log.")
            )
            raise


async def _generate(run: LiveRun) -> None:
    plan = await _ready_plan(run)
    if run.probe:
        return await run_probe(run, plan)
    for step in plan.steps:
        if not run.has_finished(step):
            prompt = await run.render(step, plan)
            verdict = await run_chain(run, step, prompt)
            run.keep(step, verdict)


async def _ready_plan(run: LiveRun) -> Plan:
    """A key missing for a later step is found now, before an earlier step is paid for."""
    try:
        plan = await run.context.plan(run.version)
    except Problem as problem:
        raise ProviderError(f"{problem.detail} (on the worker). Nothing was sent.") from None
    for arm in plan.arms:
        if missing := arm.provider.missing_setting():
            message = (
                f"{missing} is not set, and {arm.model} needs it. Set it for the worker. Nothing was sent."
            )
            raise ProviderError(message, provider=arm.provider.name, model=arm.name)
    return plan


async def _leave(run: LiveRun, why: Stop) -> None:
    if why is Stop.SHUTDOWN:
        error = RunInterruptedError(_SHUT_DOWN)
        await run.finish(error)
        raise error
    await run.save()
    if why is Stop.HAND_BACK:
        await run.hand_back()
