"""Opening calls. One commit reads the limits as they are now, and writes each pending row or puts its run in a line."""

from collections.abc import Container
from dataclasses import dataclass

from sqlalchemy import select
from sqlmodel import col

from fullstop.errors import DailyCapError, GenerationError, ProviderError, RateLimitedError
from fullstop.limits import arms, budgets, daily_cap, lines, outages, rate_limits
from fullstop.providers.presets import Provider
from fullstop.settings import Settings
from fullstop.store import counters
from fullstop.store.rows import columns_of, shape_of
from fullstop.store.sql import among
from fullstop.store.tables.ledger import Call, Outcome
from fullstop.store.tables.limits import ArmState, RateLimit
from fullstop.store.tables.rules import RuleLimits, Rules
from fullstop.store.tables.runs import LIVE, CapPlace, Run, RunKind, Runs, Wait, WaitReason
from fullstop.store.tx import Tx
from fullstop.store.unit_of_work import UnitOfWork

_LOCK_RUNS = (
    select(*columns_of(Run), *columns_of(RuleLimits))
    .join_from(Runs, Rules, col(Rules.id) == Runs.rule_id)
    .where(among(Runs.id, "ids"))
    .order_by(col(Runs.id))
    .with_for_update(of=Runs)
)


@dataclass(slots=True)
class Reservation:
    call: Call  # Its `day` is filled in here, from the rule as it is now.
    claim: str
    provider: Provider
    arm_id: str
    worst_case: int | None
    # The outcomes that would move the chain on to another arm. Empty for the last arm.
    moves_on: Container[Outcome] = ()
    # The arms passed over on the way here. If the run must wait, it waits for any of them too.
    skipped: tuple[str, ...] = ()
    asked: bool = False  # True once a commit may have opened the call.


@dataclass(slots=True)
class Granted:
    """The pending row is committed."""

    start_at: int
    arm: ArmState  # As the commit left it.
    may_free_others: bool  # Its end may let a waiting run move.


@dataclass(slots=True)
class Skipped:
    """The arm is down or paused, and the chain has another."""

    error: type[GenerationError]
    message: str


@dataclass(slots=True)
class Refused:
    error: type[GenerationError]
    message: str


class Waiting:
    """The run is in a line, and no longer this worker's."""


class Lost:
    """The run was no longer this worker's."""


Answer = Granted | Skipped | Refused | Waiting | Lost


def is_claimed_by(run: Run, claim: str) -> bool:
    """A queued run has a claim only in economy, where it is moved on without a job."""
    return run.status in LIVE and run.claim == claim


def reserve_calls(tx: Tx, reservations: list[Reservation], settings: Settings) -> list[Answer]:
    opening = _Opening(tx, reservations, settings)
    answers = [opening.answer(reservation) for reservation in reservations]
    opening.close()
    return answers


class _Opening:
    def __init__(self, tx: Tx, reservations: list[Reservation], settings: Settings) -> None:
        self.tx, self.work, self.settings = tx, UnitOfWork(tx), settings
        self.now = self.work.now
        self._lock_runs([reservation.call.run_id for reservation in reservations])
        self.opened = tx.fetch(Call, (r.call.id for r in reservations if r.asked))
        for reservation in reservations:
            reservation.asked = True
        self._lock_arms(reservations)
        self._lock_providers({r.provider.name for r in reservations if rate_limits.is_limited(r.provider)})
        self._lock_counters(reservations)
        self.occupied = lines.occupied(tx, {line for r in reservations for line in self._lines_of(r)})

    def _lock_runs(self, ids: list[str]) -> None:
        rows = self.tx.execute(_LOCK_RUNS, ids=ids)
        run_shape, rule_shape = shape_of(Run), shape_of(RuleLimits)
        self.runs = self.work.track(map(run_shape.row, rows))
        one_per_rule = {row[len(run_shape.names)]: row for row in rows}
        self.rules = {key: rule_shape.row(row[len(run_shape.names) :]) for key, row in one_per_rule.items()}

    def _lock_arms(self, reservations: list[Reservation]) -> None:
        """A healthy arm is only read, so that workers do not wait for one another."""
        wanted = {reservation.arm_id: reservation.call for reservation in reservations}
        self.arms = self.tx.fetch(ArmState, wanted)
        paced = [arm.id for arm in self.arms.values() if arms.is_paced(arm, self.now)]
        self.paced_arms = self.tx.fetch(ArmState, paced, lock=True)
        self.arms |= self.paced_arms
        for key in wanted.keys() - self.arms.keys():
            self.arms[key] = ArmState(id=key, model=f"{wanted[key].provider}/{wanted[key].model}")

    def _lock_providers(self, names: set[str]) -> None:
        self.tx.add(RateLimit(id=name) for name in names)
        self.providers = self.tx.fetch(RateLimit, names)

    def _lock_counters(self, reservations: list[Reservation]) -> None:
        self.budgets: dict[str, list[budgets.Budget]] = {}
        labels = self.work.counters.labels
        labels.load((reservation.call.labels for reservation in reservations), lock=True)
        for reservation in reservations:
            call, rule = reservation.call, self.rules[reservation.call.rule_id]
            call.day = counters.rule_day(rule.id, rule.timezone, call.created_at)
            # A label's come first, so that a customer's own limit neither pauses a batch nor fills a shared line.
            self.budgets[call.id] = [
                *budgets.of_labels(labels[call.labels], call.created_at),
                *budgets.of_rule(rule, self.settings.global_budget, call.created_at),
            ]
        if any(self.budgets.values()) or any(rule.daily_cap is not None for rule in self.rules.values()):
            ids = {run.day for run in self.runs.values()}
            for call in (reservation.call for reservation in reservations):
                ids |= {call.day, counters.global_day(call.created_at)}
                ids.update(labels.counter_ids(call.labels, call.created_at))
            self.work.counters.lock(ids)

    def _lines_of(self, reservation: Reservation) -> list[str]:
        found = [budget.line for budget in self.budgets[reservation.call.id]]
        if reservation.provider.name in self.providers:
            found.append(lines.of_provider(reservation.provider.name))
        if reservation.arm_id in self.paced_arms:
            found.append(_arms_line(reservation))
        return found

    def answer(self, reservation: Reservation) -> Answer:
        run, arm = self.runs[reservation.call.run_id], self.arms[reservation.arm_id]
        # Opening a line makes its call's id the claim, which is what a replay finds.
        if not (is_claimed_by(run, reservation.claim) or is_claimed_by(run, reservation.call.id)):
            return Lost()
        if stored := self.opened.get(reservation.call.id):
            reservation.call.day = stored.day
            return Granted(self.now, arm, may_free_others=True)
        if reservation.call.economy:
            return self._answer_line(run, reservation, arm)
        if turned_away := self._refusal(run, reservation) or self._unavailable(run, reservation, arm):
            return turned_away
        if wait := self._wait(run, reservation, arm):
            return self._put_in_line(run, wait)
        return self._grant(run, reservation, arm)

    def _answer_line(self, run: Run, reservation: Reservation, arm: ArmState) -> Answer:
        """Caps and budgets hold for a line of a submission. The pace of ordinary calls does not."""
        call = reservation.call
        if refused := self._refusal(run, reservation):
            return refused
        if wait := self._budget_wait(run, reservation):
            return self._put_in_line(run, wait)
        self._open(run, call)
        message = f"Its call is in a submission to {call.provider}/{call.model}, which can take a day."
        wait = Wait(run_id=run.id, line=lines.SUBMITTED, reason=WaitReason.ECONOMY, message=message)
        self.work.leave_for_collector(run, call.id, wait)
        return Granted(self.now, arm, may_free_others=False)

    def _put_in_line(self, run: Run, wait: Wait) -> Waiting:
        self.work.put_in_line(run, wait)
        self.occupied.add(wait.line)
        return Waiting()

    def _refusal(self, run: Run, reservation: Reservation) -> Refused | None:
        rule, call = self.rules[run.rule_id], reservation.call
        if rule.daily_cap is not None and daily_cap.is_over(run, rule, self.work.counters[call.day]):
            return Refused(DailyCapError, daily_cap.message(rule))
        for budget in self.budgets[call.id]:
            if message := budget.refusal(reservation.worst_case, self.work.counters[budget.counter_id]):
                return Refused(budget.error, message)
        return None

    def _unavailable(self, run: Run, reservation: Reservation, arm: ArmState) -> Skipped | Refused | None:
        if Outcome.ERROR in reservation.moves_on:
            if self._is_shut_out(run, arm):
                return Skipped(ProviderError, outages.message(arm))
        elif run.created_at < outages.gives_up_before(arm, self.now, self.settings.outage_seconds):
            return Refused(ProviderError, f"{outages.message(arm)} Resume the run when it is back.")
        if rate_limits.is_paused(arm, self.now) and Outcome.RATE_LIMITED in reservation.moves_on:
            return Skipped(RateLimitedError, rate_limits.arm_message(arm))
        return None

    def _is_shut_out(self, run: Run, arm: ArmState) -> bool:
        # A probe is meant to find out how an arm does, so it goes through.
        return arm.down and run.kind is RunKind.GENERATE and not outages.is_trial_due(arm, self.now)

    def _must_wait(self, run: Run, line: str, has_room: bool) -> bool:
        # A run that a line has let go is ahead of those still in it. A newcomer is behind them.
        return not has_room or (line in self.occupied and not run.in_line)

    def _wait(self, run: Run, reservation: Reservation, arm: ArmState) -> Wait | None:
        line, provider = _arms_line(reservation), reservation.provider
        if self._is_shut_out(run, arm):
            return Wait(
                run_id=run.id, line=line, reason=WaitReason.PROVIDER_DOWN, message=outages.message(arm)
            )
        has_room = rate_limits.arm_room(arm, self.now) > 0
        if not has_room or (not arm.down and self._must_wait(run, line, has_room)):
            return Wait(
                run_id=run.id, line=line, reason=WaitReason.RATE_LIMIT, message=rate_limits.arm_message(arm)
            )
        if wait := self._budget_wait(run, reservation):
            return wait
        if use := self.providers.get(provider.name):
            line = lines.of_provider(provider.name)
            if self._must_wait(run, line, rate_limits.provider_room(provider, use, self.now) > 0):
                message = rate_limits.provider_message(provider)
                return Wait(run_id=run.id, line=line, reason=WaitReason.RATE_LIMIT, message=message)
        return None

    def _budget_wait(self, run: Run, reservation: Reservation) -> Wait | None:
        for budget in self.budgets[reservation.call.id]:
            line, need = budget.line, reservation.call.reserved
            if self._must_wait(run, line, need <= budget.room(self.work.counters[budget.counter_id])):
                message = budget.waiting_message()
                return Wait(run_id=run.id, line=line, reason=WaitReason.BUDGET, message=message, need=need)
        return None

    def _open(self, run: Run, call: Call) -> None:
        self.work.leave_line(run)
        if daily_cap.needs_a_place(run):
            run.cap_place, run.day = CapPlace.TAKEN, call.day
            self.work.save(run)
        self.work.open_call(call)

    def _grant(self, run: Run, reservation: Reservation, arm: ArmState) -> Granted:
        call, use = reservation.call, self.providers.get(reservation.provider.name)
        self._open(run, call)
        if arm.down:
            outages.take_trial(arm, self.now, self.settings.outage_seconds)
        start_at = rate_limits.take_start(reservation.provider, use, arm, self.now)
        return Granted(start_at, arm, may_free_others=bool(use or self.budgets[call.id] or arm.down))

    def close(self) -> None:
        self.tx.update(self.paced_arms.values())
        self.tx.update(self.providers.values())
        self.work.close()


def _arms_line(reservation: Reservation) -> str:
    return lines.of_arms([*reservation.skipped, reservation.arm_id])
