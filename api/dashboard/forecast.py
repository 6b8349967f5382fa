"""What runs may cost, to be said before a button spends it. None is a cost that is not known."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fullstop.common import clock
from fullstop.ledger import reports, rollups, usage
from fullstop.rules.plan import Plan
from fullstop.rules.sandbox import without_blocking
from fullstop.runs import inputs, reading
from fullstop.runs.reading import RunFilter
from fullstop.runtime import Runtime
from fullstop.store.blobs import MissingBlob
from fullstop.store.tables.runs import Run, RunStatus

_SAMPLED_RUNS = 20
_SAMPLED_BYTES = 8 * 2**20


@dataclass
class Forecast:
    rule: str
    runs: int
    likely: int | None
    worst_case: int | None


def total(costs: Iterable[int | None]) -> int | None:
    listed = list(costs)
    return None if None in listed else sum(filter(None, listed))


async def worst_cases(runtime: Runtime, plan: Plan, given: Mapping[str, Any]) -> list[list[int | None]]:
    """By step and arm."""
    found, reasoners = [], runtime.rules.reasoners
    for step in plan.steps:
        prompt = await without_blocking(step.sketch, {**plan.defaults, **given})
        found.append([arm.worst_case(prompt, arm.cap(prompt.items, reasoners)) for arm in step.arms])
    return found


async def worst_case(runtime: Runtime, plan: Plan, run: Run) -> int | None:
    """Of a run with this one's inputs, if every arm is called and fills its cap."""
    try:
        given = await inputs.load(runtime.blobs, inputs.StoredInputs.of(run))
    except MissingBlob:
        return None
    return total(cost for costs in await worst_cases(runtime, plan, given) for cost in costs)


async def likely(runtime: Runtime, plan: Plan) -> int | None:
    """Of one run, going by the mean cost of each step's calls in the last 7 days."""
    lately = usage.CallFilter(rule=plan.rule_id, since=clock.now() - 7 * clock.DAY)
    found = await reports.rollup(runtime, rollups.RollupQuery(["step", "outcome"], lately))
    costs, calls = Counter[str](), Counter[str]()
    for (step, _), sums in found.items.items():
        if sums.cost:  # Calls that were turned away for free would make the mean too low.
            costs[step] += sums.cost
            calls[step] += sums.calls - sums.unpriced_calls
    return total(costs[step.name] // calls[step.name] if calls[step.name] else None for step in plan.steps)


async def of_resuming(runtime: Runtime, wanted: RunFilter, rule_id: str, runs: int) -> Forecast:
    _, plan = await runtime.rules.current(rule_id, fresh=True)
    sample = await _sample(runtime, replace(wanted, rule=rule_id))
    sampled = total([await worst_case(runtime, plan, run) for run in sample]) if sample else None
    most = sampled and sampled * runs // len(sample)
    usual = await likely(runtime, plan)
    # Recent calls may have had a higher cap or a dearer model than these runs will.
    return Forecast(rule_id, runs, usual and min(usual * runs, most or usual * runs), most)


async def _sample(runtime: Runtime, wanted: RunFilter) -> list[Run]:
    for status in (RunStatus.FAILED, RunStatus.CANCELLED, RunStatus.QUEUED):
        if wanted.status in (None, status):
            runs, _ = await runtime.database.report(
                reading.matching, replace(wanted, status=status), _SAMPLED_RUNS, None
            )
            if runs := [run for run in runs if not run.pruned]:
                return runs[: 1 + _SAMPLED_BYTES // max(run.input_size + 1 for run in runs)]
    return []
