"""What a step is likely to cost, from the rule's own recent calls.

Each call's real cost is moved by what the price list says of the difference between that call and the ones to
come. So fallbacks, wasted calls and charges that only the provider knows all stay in the figure.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from sqlalchemy import bindparam, select
from sqlmodel import col

from fullstop.providers.prices import Usage
from fullstop.rules.plan import ArmPlan, Plan, StepPlan
from fullstop.rules.prompts import Prompt
from fullstop.rules.sandbox import without_blocking
from fullstop.rules.sending import why_no_economy
from fullstop.runs import inputs
from fullstop.runtime import Runtime
from fullstop.store.rows import columns_of
from fullstop.store.sql import LIMIT
from fullstop.store.tables.ledger import Call, Calls, Outcome
from fullstop.store.tables.runs import LIVE, Run, RunKind
from fullstop.store.tx import Tx

_RECENT_CALLS = 500
_RUNS_PER_SAMPLE = 100
# The latest batch is the trial of the rows to come, and stands alone once it has this many runs.
_FEWEST_IN_A_TRIAL = 5
# Roles, images and files count as tokens and have no text, which must not make each further byte look dear.
_MOST_TOKENS_PER_BYTE = 0.3
_RECENT = (
    select(*columns_of(Call))
    .where(col(Calls.rule_id) == bindparam("rule"))
    .order_by(col(Calls.id).desc())
    .limit(LIMIT)
)


@dataclass(frozen=True, slots=True)
class Amounts:
    """A cost when sent plainly, and in economy. None is unknown, and so is any sum with it."""

    plain: int | None = 0
    economy: int | None = 0

    def __add__(self, other: "Amounts") -> "Amounts":
        return Amounts(_plus(self.plain, other.plain), _plus(self.economy, other.economy))


def _plus(first: int | None, second: int | None) -> int | None:
    return None if first is None or second is None else first + second


@dataclass(slots=True)
class Demand:
    """Sums over the prompts of one step."""

    prompts: int = 0
    size: int = 0
    items: int = 0

    def add(self, prompt: Prompt) -> None:
        self.prompts += 1
        self.size += sum(len(text.encode()) for text in prompt.texts())
        self.items += prompt.items or 0


@dataclass
class Sample:
    step: StepPlan
    runs: int
    calls: list[Call]  # Newest first.
    measured: Demand  # Of the runs whose prompts can be rendered again.
    is_current: bool

    def cost_of(self, demand: Demand) -> Amounts:
        by_arm = defaultdict(list)
        for call in self.calls:
            by_arm[_arm_of(call, self.step) or self.step.arms[0]].append(call)
        plain = economy = 0.0
        for arm, calls in by_arm.items():
            # The first calls filled the provider's cache, so the later half is how the rest will go.
            cached = round(fmean(call.cached_tokens or 0 for call in calls[: (len(calls) + 1) // 2]))
            for call in calls:
                one_plain, one_economy = self._repriced(arm, call, cached, demand)
                plain, economy = plain + one_plain, economy + one_economy
        return Amounts(*(round(total * demand.prompts / self.runs) for total in (plain, economy)))

    def _repriced(self, arm: ArmPlan, call: Call, cached: int, demand: Demand) -> tuple[float, float]:
        if not call.cost:
            return 0, 0
        cost = call.cost + call.economy_saving + call.cache_saving  # At list price.
        tokens_in, tokens_out = call.input_tokens or 0, call.output_tokens or 0
        past = Usage(tokens_in, tokens_out)
        if self.measured.size and not self.step.uses_steps:
            size = self.measured.size / self.measured.prompts
            growth = (demand.size / demand.prompts - size) * min(tokens_in / size, _MOST_TOKENS_PER_BYTE)
            tokens_in = max(round(tokens_in + growth), 0)
        if call.items and demand.items:
            tokens_out = round(tokens_out * demand.items / demand.prompts / call.items)
        coming = Usage(tokens_in, tokens_out, cached)
        listed = [
            arm.tariff.cost([usage], arm.images_asked, batch=batch)
            for usage, batch in ((past, False), (coming, False), (coming, why_no_economy(arm) is None))
        ]
        before, plain, economy = listed
        if before is None or not plain or economy is None:
            return cost, cost
        likely = max(cost - before + plain, 0)
        return likely, likely * economy / plain


def _arm_of(call: Call, step: StepPlan) -> ArmPlan | None:
    return next(
        (arm for arm in step.arms if (arm.provider.name, arm.name) == (call.provider, call.model)), None
    )


async def samples(runtime: Runtime, plan: Plan, steps: Sequence[StepPlan]) -> dict[str, Sample]:
    """For those of the steps that have recent calls with a known cost."""
    calls, runs = await runtime.database.report(_recent, plan.rule_id)
    plans = await runtime.rules.plans(run.version for run in runs.values())
    found = {}
    for step in steps:
        of_run: dict[str, list[Call]] = defaultdict(list)
        for call in calls:
            if call.step == step.name and call.run_id in runs and runs[call.run_id].version in plans:
                of_run[call.run_id].append(call)
        then = {version: s for version, old in plans.items() for s in old.steps if s.name == step.name}
        billed = [runs[run_id] for run_id, made in of_run.items() if any(map(_was_served, made))]
        same = [run for run in billed if then[run.version].spec == step.spec]
        # After an edit, the answers of the arms that are left still say more than nothing does.
        similar = [run for run in billed if all(_is_answer_of(step, call) for call in of_run[run.id])]
        if chosen := _latest_trial(same or similar)[:_RUNS_PER_SAMPLE]:
            measured = Demand()
            for run in chosen:
                if not run.pruned and run.input_blobs == inputs.NO_BLOBS:
                    values = plans[run.version].defaults | json.loads(run.inputs)
                    measured.add(await without_blocking(then[run.version].sketch, values))
            made = [call for run in chosen for call in of_run[run.id]]
            found[step.name] = Sample(step, len(chosen), made, measured, bool(same))
    return found


def _recent(tx: Tx, rule_id: str) -> tuple[list[Call], dict[str, Run]]:
    """A probe calls arms that a run would not, and a live run may have calls to come."""
    calls = tx.load(Call, _RECENT, rule=rule_id, limit=_RECENT_CALLS)
    runs = tx.fetch(Run, {call.run_id for call in calls}).values()
    return calls, {run.id: run for run in runs if run.kind is RunKind.GENERATE and run.status not in LIVE}


def _was_served(call: Call) -> bool:
    return bool(call.cost) or (call.cost == 0 and call.outcome is Outcome.OK)


def _is_answer_of(step: StepPlan, call: Call) -> bool:
    return call.outcome is Outcome.OK and _arm_of(call, step) is not None


def _latest_trial(runs: list[Run]) -> list[Run]:
    latest = next((run.batch_id for run in runs if run.batch_id), None)
    trial = [run for run in runs if run.batch_id == latest]
    return trial if len(trial) >= _FEWEST_IN_A_TRIAL else runs
