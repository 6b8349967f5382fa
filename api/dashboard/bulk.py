"""Resuming or cancelling many runs: first what it will do, then what it did."""

from fastapi import Request, Response

from fullstop.common import clock
from fullstop.errors import invalid
from fullstop.ledger import reports
from fullstop.runs import many
from fullstop.runs.reading import RunFilter

from ..state import runs_of
from . import forecast
from .formats import count
from .pages import deleted_rules, form, page, report


async def ask_to_resume(request: Request, wanted: RunFilter, back: str, waiting: int = 0) -> Response:
    """`waiting` is how many queued runs of a batch would go on as well. The filter must then name its rule."""
    service, now = runs_of(request), clock.now()
    counts = (await many.resume_matching(service, wanted, dry_run=True, as_of=now)).matched_by_rule
    if waiting and wanted.rule:
        counts[wanted.rule] += waiting
    deleted = await deleted_rules(request, counts)
    forecasts = [
        await forecast.of_resuming(service.runtime, wanted, rule_id, runs)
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
        total=forecast.Forecast(
            "",
            sum(item.runs for item in forecasts),
            forecast.total(item.likely for item in forecasts),
            forecast.total(item.worst_case for item in forecasts),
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
