"""Letting waiting runs go, oldest first, as their lines have room.

A run that is let go asks again when it opens its call, so letting too many go costs time and breaks no limit.
The work depends on the number of lines, not on their length.
"""

from collections import defaultdict
from dataclasses import dataclass

from sqlalchemy import BigInteger, bindparam, exists, func, or_
from sqlmodel import col, select

from fullstop.common import clock
from fullstop.limits import arms, budgets, lines, outages, rate_limits
from fullstop.limits.lines import LineKind
from fullstop.queues import Job
from fullstop.settings import Settings
from fullstop.store.rows import columns_of
from fullstop.store.sql import LIMIT, distinct_values, each
from fullstop.store.tables.limits import ArmState, RateLimit
from fullstop.store.tables.runs import Batch, RunStatus, Wait, Waits
from fullstop.store.tx import Tx
from fullstop.store.unit_of_work import UnitOfWork

# The most runs of one line that are on their way to a worker at once.
_AT_ONCE = 500
_MOST_LINES = 10_000
# There may be a line for each customer, so those are looked at in turns of this many.
_LABEL_LINES_AT_ONCE = 200
_UNRELEASED = ~col(Waits.released)
# Runs in economy wait for hours, and are not let go from here.
ANY_WAITING = or_(
    exists().where(_UNRELEASED, col(Waits.line) < lines.SUBMITTED),
    exists().where(_UNRELEASED, col(Waits.line) > lines.AFTER_ECONOMY),
)
_LINES = distinct_values(Waits.line, _UNRELEASED)
_LINES_BEFORE = distinct_values(Waits.line, _UNRELEASED, col(Waits.line) < bindparam("before"))
_RELEASED = (
    select(Waits.line, func.count(), func.sum(Waits.need).cast(BigInteger))
    .where(col(Waits.released))
    .group_by(col(Waits.line))
)
_HEAD = (
    select(*columns_of(Wait))
    .where(_UNRELEASED, col(Waits.line) == bindparam("line"), col(Waits.wake_at) <= bindparam("now"))
    .order_by(col(Waits.wake_at), col(Waits.run_id))
    .limit(LIMIT)
)
_LINE = each("lines")
_FIRST_NEEDS = select(
    _LINE,
    select(Waits.need)
    .where(_UNRELEASED, col(Waits.line) == _LINE)
    .order_by(col(Waits.wake_at), col(Waits.run_id))
    .limit(1)
    .scalar_subquery(),
)


@dataclass(slots=True)
class Released:
    jobs: list[Job]
    any_waiting: bool
    any_next: bool = False  # True if a run waits for an earlier one.
    last_label: str = lines.BEFORE_LABELS  # Where the next turn of labels' lines begins.


def release(tx: Tx, settings: Settings, last_label: str) -> Released:
    tx.serialize("release")
    waiting = tx.column(_LINES, after="", limit=_LABEL_LINES_AT_ONCE)
    if len(waiting) == _LABEL_LINES_AT_ONCE:
        waiting, last_label = _with_one_turn_of_labels(tx, last_label)
    waiting = [line for line in waiting if lines.parse(line)[0] != LineKind.ECONOMY]
    if not waiting:
        return Released([], any_waiting=False)
    work = UnitOfWork(tx)
    chooser = _Chooser(work, waiting, settings)
    chosen = [wait for line in waiting for wait in chooser.choose(line)]
    runs = work.lock_runs(wait.run_id for wait in chosen)
    # Read again under the locks, since a run may have been cancelled or moved in between.
    stored = tx.fetch(Wait, runs)
    batches = tx.fetch(Batch, {run.batch_id for run in runs.values() if run.batch_id})
    jobs = []
    for wait in chosen:
        run, now = runs[wait.run_id], stored.get(wait.run_id)
        if now is None or now.line != wait.line or run.status is not RunStatus.QUEUED:
            stored.pop(run.id, None)
            continue
        # A label's line may hold any number of a batch's runs, and the batch's brake must stop those too.
        if run.batch_id and batches[run.batch_id].paused and lines.parse(wait.line)[0] == LineKind.LABEL:
            del stored[run.id]
            work.hold(run)
            continue
        now.released = True
        work.requeue(run)
        jobs.append(Job.of(run, work.now))
    tx.update(stored.values(), Waits.released)
    work.close()
    return Released(jobs, any_waiting=True, any_next=lines.NEXT_RUNS in waiting, last_label=last_label)


def _with_one_turn_of_labels(tx: Tx, after: str) -> tuple[list[str], str]:
    """All other lines and some of the labels', and where the next turn begins."""

    def labels_after(line: str) -> list[str]:
        return tx.column(_LINES_BEFORE, after=line, before=lines.AFTER_LABELS, limit=_LABEL_LINES_AT_ONCE)

    turn = labels_after(after) or labels_after(lines.BEFORE_LABELS)
    others = tx.column(_LINES_BEFORE, after="", before=lines.BEFORE_LABELS, limit=_MOST_LINES)
    others += tx.column(_LINES, after=lines.AFTER_LABELS, limit=_MOST_LINES)
    return others + turn, turn[-1] if turn else after


class _Chooser:
    def __init__(self, work: UnitOfWork, waiting: list[str], settings: Settings) -> None:
        self.tx, self.now, self.settings, self.counters = work.tx, work.now, settings, work.counters
        subjects = defaultdict(list)
        for kind, subject in map(lines.parse, waiting):
            subjects[kind].append(subject)
        self.on_their_way = {line: (count, need) for line, count, need in self.tx.rows(_RELEASED)}
        self.providers = self.tx.fetch(RateLimit, subjects[LineKind.PROVIDER])
        self.arms = self.tx.fetch(
            ArmState, {key for listed in subjects[LineKind.ARMS] for key in listed.split()}
        )
        self.budgets = budgets.by_line(
            self.tx, subjects[LineKind.BUDGET], subjects[LineKind.LABEL], settings.global_budget, self.now
        )
        # Usually not even a line's first run can move, so only those are read here.
        self.first_needs = dict(self.tx.rows(_FIRST_NEEDS, lines=list(self.budgets)) if self.budgets else ())
        self.counters.read([budget.counter_id for budget in self.budgets.values()])

    def choose(self, line: str) -> list[Wait]:
        match lines.parse(line):
            case LineKind.PROVIDER, name if name in self.settings.providers:
                room = rate_limits.provider_room(
                    self.settings.providers[name], self.providers[name], self.now
                )
                return self._head(line, room)
            case LineKind.ARMS, listed:
                return self._for_arms(line, listed.split())
            case LineKind.BUDGET | LineKind.LABEL, _ if line in self.budgets:
                return self._for_budget(line, self.budgets[line])
            case LineKind.EARLIER_RUN, _:
                return []  # They need a marker first, which `next_runs` gives them.
        # The line of retries, or one whose limit is gone.
        return self._head(line, _AT_ONCE)

    def _head(self, line: str, room: int) -> list[Wait]:
        count = min(room, _AT_ONCE) - self.on_their_way.get(line, (0, 0))[0]
        return self.tx.load(Wait, _HEAD, line=line, now=self.now, limit=count) if count > 0 else []

    def _for_arms(self, line: str, arm_ids: list[str]) -> list[Wait]:
        states = [self.arms[key] for key in arm_ids]
        if room := max(arms.room(arm, self.now) for arm in states):
            return self._head(line, room)
        if cutoff := outages.gives_up_before(states[-1], self.now, self.settings.outage_seconds):
            return [wait for wait in self._head(line, _AT_ONCE) if clock.time_of(wait.run_id) < cutoff]
        return []

    def _for_budget(self, line: str, budget: budgets.Budget) -> list[Wait]:
        used = self.counters[budget.counter_id]
        room = budget.room(used) - self.on_their_way.get(line, (0, 0))[1]
        first = self.first_needs[line]
        if first is None or (first > room and budget.can_fit(first, used)):
            return []
        moving = []
        for wait in self._head(line, _AT_ONCE):
            # A call that can never fit goes too, to be refused or to try its next arm.
            if budget.can_fit(wait.need, used):
                if wait.need > room:
                    break
                room -= wait.need
            moving.append(wait)
        return moving
