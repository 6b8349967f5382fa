"""A probe: every arm gets one call, whatever the others did."""

from fullstop.errors import GenerationError, TemplateError
from fullstop.rules.plan import HARD_PROMPT, Plan

from .chain import try_arm, with_arms
from .live import LiveRun


async def run_probe(run: LiveRun, plan: Plan) -> None:
    failures: list[GenerationError] = []
    for step in plan.probed_steps(hard=run.probe == "hard"):
        try:
            prompt = HARD_PROMPT if run.probe == "hard" else await run.render(step, plan)
        except TemplateError:
            if failures:
                continue  # It needs the output of a step that no arm could give.
            raise
        for arm in step.arms:
            try:
                verdict = await try_arm(run, step, arm, prompt, may_wait=False)
            except GenerationError as failure:
                failures.append(failure)
            else:
                if not run.has_finished(step):
                    run.keep(step, verdict)
    if failures:
        raise with_arms(failures)
