"""What rows would cost, worked out without a call: the most, and what the rule's recent calls make likely."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fullstop.common import clock
from fullstop.common.money import usd
from fullstop.errors import Problem, TemplateError
from fullstop.queues import job_id
from fullstop.rules.plan import Plan, StepPlan
from fullstop.rules.prompts import Prompt
from fullstop.rules.sandbox import without_blocking
from fullstop.rules.schema import Generate
from fullstop.rules.sending import economy_notes, why_no_economy
from fullstop.rules.templates import Context
from fullstop.runs import context, likely_cost, rendering, reuse
from fullstop.runs.likely_cost import Amounts, Demand
from fullstop.runtime import Runtime
from fullstop.store.blobs import MissingBlob
from fullstop.store.tables.rules import RuleLimits
from fullstop.store.tables.runs import Step

# A row's prompts are dropped once they are measured, so this many at a time bounds the memory.
_TOGETHER = 200


@dataclass
class Estimate:
    """Rows can be added to it piece by piece."""

    rule: RuleLimits
    plan: Plan
    rows: int = 0
    done: int = 0
    refused: int = 0
    worst_case: Amounts = field(default_factory=Amounts)
    demand: dict[str, Demand] = field(default_factory=dict)

    def context(self) -> Context:
        return context.at_request(self.plan, self.rule.timezone, clock.now(), None)


@dataclass(slots=True)
class _Row:
    job_id: str
    values: Mapping[str, Any]
    context: Context
    reuse_since: int
    first_prompt: Prompt
    answers: list[Step] = field(default_factory=list)
    # The most tokens that its steps without an answer may hand on to later ones.
    unknown_tokens: int = 0
    is_done: bool = True


async def add_rows(
    runtime: Runtime, estimate: Estimate, items: Sequence[Generate], reuse_seconds: int
) -> None:
    plan, now = estimate.plan, clock.now()
    known = estimate.context()
    for first in range(0, len(items), _TOGETHER):
        rows = []
        for item in items[first : first + _TOGETHER]:
            values, since = (
                {**plan.defaults, **item.inputs},
                now - (0 if item.force else reuse_seconds * clock.SECOND),
            )
            try:
                prompt = await without_blocking(plan.check, values, known)
            except Problem:
                estimate.refused += 1
            else:
                rows.append(_Row(job_id(plan.rule_id, item.key), values, known, since, prompt))
        for position, step in enumerate(plan.steps):
            await _add_step(runtime, estimate, rows, step, position)
        estimate.done += sum(row.is_done for row in rows)
    estimate.rows += len(items)


async def _add_step(
    runtime: Runtime, estimate: Estimate, rows: list[_Row], step: StepPlan, position: int
) -> None:
    prompts, asked = [], []
    for row in rows:
        prompt = await _exact_prompt(runtime, row, step, position)
        asked.append(reuse.fingerprints(row.job_id, step, prompt, row.answers) if prompt else [])
        if prompt:
            prompt.images = [""] * len(prompt.images)  # Only their number is priced.
        prompts.append(prompt)
    answers = await runtime.database.report(reuse.newest_answers, asked)
    for row, prompt, answer in zip(rows, prompts, answers, strict=True):
        if answer and reuse.is_recent(answer, row.reuse_since):
            row.answers.append(reuse.kept(answer, "", step.name, position))
            continue
        row.is_done = False
        # A sketch has the templates as written, without the inputs and outputs that they will take in.
        unseen = 0 if prompt else row.unknown_tokens + _size_of_inputs(step, row.values)
        prompt = prompt or await without_blocking(step.sketch, row.values)
        estimate.demand.setdefault(step.name, Demand()).add(prompt)
        caps = [arm.cap(prompt.items, runtime.rules.reasoners) for arm in step.arms]
        row.unknown_tokens += max(cap or 0 for cap in caps)
        for arm, cap in zip(step.arms, caps, strict=True):
            plain, economy = (
                None
                if (cost := arm.worst_case(prompt, cap, batch)) is None
                else cost + (unseen and (arm.tariff.worst_case(unseen, 0, 0, batch) or 0))
                for batch in (False, why_no_economy(arm) is None)
            )
            estimate.worst_case += Amounts(plain, economy)


async def _exact_prompt(runtime: Runtime, row: _Row, step: StepPlan, position: int) -> Prompt | None:
    """None if it takes in an answer that is yet to be bought, or history, which is read as a run is admitted."""
    if step.uses_history:
        return None
    if position == 0:
        return row.first_prompt
    answered = {answer.name for answer in row.answers}
    if not row.is_done and (step.uses_steps or not answered.issuperset(step.image_steps.values())):
        return None
    try:
        return await rendering.render(runtime.blobs, step, row.values, row.answers, row.context)
    except (TemplateError, MissingBlob):
        return None


def _size_of_inputs(step: StepPlan, values: Mapping[str, Any]) -> int:
    texts = (str(values.get(name, "")) for name in (values if step.reads_all_inputs else step.input_names))
    return sum(len(text.encode()) for text in texts if not text.startswith("data:"))


async def shown(runtime: Runtime, estimate: Estimate) -> dict[str, Any]:
    steps = [step for step in estimate.plan.steps if step.name in estimate.demand]
    samples = await likely_cost.samples(runtime, estimate.plan, steps)
    likely, notes = Amounts(), []
    for step in steps:
        if sample := samples.get(step.name):
            likely += sample.cost_of(estimate.demand[step.name])
            if not sample.is_current:
                notes.append(f"Step {step.name} was edited after the calls that its likely cost comes from.")
        else:
            likely += Amounts(None, None)
            notes.append(
                f"Step {step.name} has no recent calls with a known cost, so there is no likely cost."
            )
        notes += economy_notes(step.arms)
    return {
        "rows": estimate.rows,
        "done": estimate.done,
        "refused": estimate.refused,
        "to_pay": estimate.rows - estimate.done - estimate.refused,
        "worst_case_usd": usd(estimate.worst_case.plain),
        "likely_usd": usd(likely.plain),
        "economy": {"worst_case_usd": usd(estimate.worst_case.economy), "likely_usd": usd(likely.economy)},
        "unmeasured_steps": [step.name for step in steps if step.name not in samples],
        "notes": list(dict.fromkeys(notes)),
    }
