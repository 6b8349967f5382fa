"""Resuming or cancelling many runs: first what it will do, then what it did."""

from collections import Counter
from dataclasses import dataclass

from fastapi import Request, Response

from fullstop.common import clock
from fullstop.errors import invalid
from fullstop.ledger import reports, rollups, usage
from fullstop.rules.plan import Plan
from fullstop.rules.sandbox import without_blocking
from fullstop.runs import many
from fullstop.runs.reading import RunFilter
from fullstop.runtime import Runtime

from ..state import runs_of
from .formats import count
from .pages import deleted_rules, form, page, report


@dataclass
class Forecast:
    """What some runs of one rule may cost. None is a cost that is not known."""

    rule: str
    runs: int
    likely: int | None
    worst_case: int | None


async def worst_cases(runtime: Runtime, plan: Plan) -> list[list[int | None]]:
    """By step and arm, on the default inputs."""
    found = []
    for step in plan.steps:
        prompt = await without_blocking(step.sketch, plan.defaults)
        found.append(
            [arm.worst_case(prompt, arm.cap(prompt.items, runtime.rules.reasoners)) for arm in step.arms]
        )
    return found


async def worst_case(runtime: Runtime, plan: Plan) -> int | None:
    """Of one run, if every arm is called and fills its cap."""
    return _sum([cost for costs in await worst_cases(runtime, plan) for cost in costs])


def _sum(costs: list[int | None]) -> int | None:
    return None if None in costs else sum(filter(None, costs))


async def _forecast(runtime: Runtime, rule_id: str, runs: int) -> Forecast:
    _, plan = await runtime.rules.current(rule_id, fresh=True)
    lately = usage.CallFilter(rule=rule_id, since=clock.now() - 7 * clock.DAY)
    found = await reports.rollup(runtime, rollups.RollupQuery(["step", "outcome"], lately))
    costs, calls = Counter[str](), Counter[str]()
    for (step, _), sums in found.items.items():
        if sums.cost:  # Calls that were turned away for free would make the mean too low.
            costs[step] += sums.cost
            calls[step] += sums.calls - sums.unpriced_calls
    likely = _sum([costs[s.name] // calls[s.name] if calls[s.name] else None for s in plan.steps])
    most = await worst_case(runtime, plan)
    return Forecast(rule_id, runs, likely and likely * runs, most and most * runs)


async def ask_to_resume(request: Request, wanted: RunFilter, back: str, waiting: int = 0) -> Response:
    """`waiting` is how many queued runs of a batch would go on as well. The filter must then name its rule."""
    service, now = runs_of(request), clock.now()
    counts = (await many.resume_matching(service, wanted, dry_run=True, as_of=now)).matched_by_rule
    if waiting and wanted.rule:
        counts[wanted.rule] += waiting
    deleted = await deleted_rules(request, counts)
    forecasts = [
        await _forecast(service.runtime, rule_id, runs)
        for rule_id, runs in counts.most_common()
        if rule_id not in deleted
    ]
    health = await reports.arm_health(service.runtime, wanted.rule) if forecasts else []
    return page(
        request,
        "confirm_resume",
        troubled=[arm for arm in health if arm.rule in counts and arm.verdict not in ("safe", "thin")][:3],
        back=back,
        as_of=now,
        waiting=waiting,
        forecasts=forecasts,
        total=Forecast(
            "",
            sum(forecast.runs for forecast in forecasts),
            _sum([forecast.likely for forecast in forecasts]),
            _sum([forecast.worst_case for forecast in forecasts]),
        ),
        of_deleted=sum(counts[rule_id] for rule_id in deleted),
    )


async def ask_to_cancel(request: Request, wanted: RunFilter, back: str) -> Response:
    now = clock.now()
    tally = await many.cancel_matching(runs_of(request), wanted, dry_run=True, as_of=now)
    counts = tally.matched_by_rule.most_common()
    return page(request, "confirm_cancel", back=back, as_of=now, total=tally.matched, counts=counts)


async def as_of(request: Request) -> int:
    """When the runs were counted. Acting as of then takes in no run that the user was not told about."""
    given = (await form(request)).get("as_of", "")
    if not (given.isascii() and given.isdecimal() and len(given) == 16):
        raise invalid("as_of", "is missing. Go back, and confirm how many runs are meant")
    return int(given)


def report_resumed(response: Response, tally: many.Tally) -> Response:
    if not tally.matched:
        return report(response, "No run was left to resume", tone="plain")
    if tally.first_refusal is None:
        return report(response, f"Resumed {count(tally.done, 'run')}")
    title = f"Resumed {tally.done:,} of {count(tally.matched, 'run')}"
    return report(response, title, f"The first that was refused: {tally.first_refusal.detail}", "warn")
