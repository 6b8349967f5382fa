"""Acting on many runs at once: admitting a list, and cancelling or resuming all that match a filter."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from fullstop.common import clock, jsontext
from fullstop.errors import Problem
from fullstop.rules.plan import Plan
from fullstop.runs import abandon, reading
from fullstop.runs.admit import Admitted, Answer, Outdated
from fullstop.runs.reading import RunFilter
from fullstop.runs.request import RunRequest
from fullstop.runs.service import RunService, why_not_resumable
from fullstop.store.database import Unavailable
from fullstop.store.tables.rules import RuleLimits
from fullstop.store.tables.runs import LIVE, IdempotencyKey, Run, RunStatus
from fullstop.store.tx import Tx

Item = TypeVar("Item")
_AT_ONCE = 500
# Preparing a request renders its templates, so more than this in a row would stall other requests.
_PREPARED_TOGETHER = 100


@dataclass
class Tally:
    matched: int = 0
    done: int = 0
    first_refusal: Problem | None = None
    matched_by_rule: Counter[str] = field(default_factory=Counter)


async def admit_all(
    service: RunService,
    rule_id: str,
    items: Sequence[Item],
    request_for: Callable[[Item, RuleLimits, Plan], Awaitable[RunRequest]],
    before_admit: Callable[[list[RunRequest]], Awaitable[None]] | None = None,
    record: Callable[[Tx, list[Admitted | Problem]], None] | None = None,
) -> list[Admitted | Problem]:
    """One answer for each item, in order. `record` gets them all, in the commit that gives the last."""
    answers: dict[int, Admitted | Problem] = {}

    def with_earlier(new: list[Answer]) -> dict[int, Admitted | Problem]:
        return answers | {
            i: answer for i, answer in zip(left, new, strict=True) if not isinstance(answer, Outdated)
        }

    def record_if_whole(tx: Tx, new: list[Answer]) -> None:
        if record and len(found := with_earlier(new)) == len(items):
            record(tx, [found[index] for index in range(len(items))])

    while left := [index for index in range(len(items)) if index not in answers]:
        rule, plan = await service.runtime.rules.current(rule_id, fresh=True)
        requests: list[RunRequest] = []
        for first in range(0, len(left), _PREPARED_TOGETHER):
            some = left[first : first + _PREPARED_TOGETHER]
            requests += await asyncio.gather(*(request_for(items[index], rule, plan) for index in some))
        if before_admit:
            await before_admit(requests)
        answers = with_earlier(await service.admit_together(requests, record_if_whole))
        if any(request.held for request in requests):
            service.runtime.batch_has_room.set()
    return [answers[index] for index in range(len(items))]


def first_asked(tx: Tx, request: object) -> int:
    """When an action was first asked for. `request` is its idempotency key and all that it asks, as JSON."""
    key = IdempotencyKey(id=jsontext.digest(request), digest="", run_id="", created_at=clock.now())
    tx.insert_new([key])
    return tx.fetch(IdempotencyKey, [key.id])[key.id].created_at


async def cancel_matching(
    service: RunService, wanted: RunFilter, dry_run: bool = False, as_of: int | None = None
) -> Tally:
    """Queued runs go first, so that none starts in the place of a cancelled one.

    `as_of` is the time of the dry run that someone agreed to. Runs created since then are left alone.
    """
    tally, began = Tally(), as_of or clock.now()
    # A run that moves between the two statuses meanwhile is found by the second round.
    for status in LIVE * (1 if dry_run else 2):
        async for runs in _pages(service, wanted, status, began):
            count = (
                len(runs)
                if dry_run
                else await service.database.write(abandon.cancel, [run.id for run in runs])
            )
            tally.matched += count
            tally.matched_by_rule.update(run.rule_id for run in runs)
            tally.done += 0 if dry_run else count
    return tally


async def resume_matching(
    service: RunService,
    wanted: RunFilter,
    dry_run: bool = False,
    held: bool = False,
    as_of: int | None = None,
) -> Tally:
    """Only runs that had ended by `as_of`, or by now, are resumed. One that fails again is not paid for twice."""
    tally, began = Tally(), as_of or clock.now()
    for status in (RunStatus.FAILED, RunStatus.CANCELLED):
        async for runs in _pages(service, wanted, status, began):
            by_rule = defaultdict(list)
            for run in reversed(runs):
                if not run.resumed_as and not why_not_resumable(run) and (run.finished_at or 0) <= began:
                    by_rule[run.rule_id].append(run)
                    tally.matched += 1
                    tally.matched_by_rule[run.rule_id] += 1
            for rule_id, ended in () if dry_run else by_rule.items():
                await resume_runs(service, rule_id, ended, held, tally)
    return tally


async def resume_runs(service: RunService, rule_id: str, runs: list[Run], held: bool, tally: Tally) -> None:
    def request_for(run: Run, rule: RuleLimits, plan: Plan) -> Awaitable[RunRequest]:
        return service.resumption(run, rule, plan, held)

    try:
        answers = await admit_all(service, rule_id, runs, request_for)
    except Unavailable:
        raise
    except Problem as problem:
        answers = [problem]  # Its rule is gone, which must not stop the runs of other rules.
    tally.done += sum(isinstance(answer, Admitted) for answer in answers)
    tally.first_refusal = tally.first_refusal or next((a for a in answers if isinstance(a, Problem)), None)


async def _pages(
    service: RunService, wanted: RunFilter, status: RunStatus, before: int
) -> AsyncIterator[list[Run]]:
    """The matching runs that have the status and were created before `before`, newest first."""
    cursor: str | None = clock.first_id_at(before) if wanted.status in (None, status) else None
    while cursor:
        runs, cursor = await service.database.report(
            reading.matching, replace(wanted, status=status), _AT_ONCE, cursor
        )
        yield runs
