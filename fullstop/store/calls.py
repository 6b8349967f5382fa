"""A job's writes: a usage row opened before each request, and settled with what came of it."""

from dataclasses import dataclass, field

from fullstop.common import clock
from fullstop.providers.presets import Provider
from fullstop.store import days
from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx
from fullstop.store.unit_of_work import UnitOfWork

_CALL_STATE = (
    "id, rule_id, labels, step, outcome, provider, model, max_tokens, items, input_tokens, output_tokens,"
    " reasoning_tokens, cost, reserved, latency_ms, day, gated, settled, created_at"
)


@dataclass(slots=True)
class Reservation:
    call: Row
    claim: str
    provider: Provider
    model: str
    worst_case: int | None
    budgets: list[days.Budget]
    again: bool = False  # The row may already be there.


@dataclass(slots=True)
class Granted:
    at: int


@dataclass(slots=True)
class Wait:
    line: str
    seconds: float


@dataclass(slots=True)
class OverBudget:
    message: str


class Lost:
    """The run is no longer this worker's."""


Turn = Granted | Wait | OverBudget | Lost


def open_calls(tx: Tx, reservations: list[Reservation]) -> list[Turn]:
    """Write each pending row together with its reservation and its turn, or say why not."""
    work = UnitOfWork(tx)
    runs = tx.text_fetch("runs", (o.call["run_id"] for o in reservations), "id, status, claim", lock=True)
    opened = tx.text_fetch("calls", (o.call["id"] for o in reservations if tx.replay or o.again), "id")
    work.gates.lock([o.provider for o in reservations], {o.model for o in reservations})
    if any(o.budgets for o in reservations):
        work.days.lock(
            {d for o in reservations for d in (o.call["day"], days.global_day(o.call["created_at"]))}
        )
    turns: list[Turn] = []
    for reservation in reservations:
        if not _is_mine(runs[reservation.call["run_id"]], reservation.claim):
            turns.append(Lost())
        elif reservation.call["id"] in opened:
            turns.append(Granted(0))
        else:
            turns.append(_open(work, reservation))
    work.close()
    return turns


def _open(work: UnitOfWork, reservation: Reservation) -> Turn:
    for budget in reservation.budgets:
        if refusal := budget.refusal(reservation.worst_case, work.days[budget.day]):
            return OverBudget(refusal)
    for budget in reservation.budgets:
        day = work.days[budget.day]
        if day["spent"] + day["reserved"] + reservation.worst_case > budget.amount:
            return Wait(budget.day, 0.2)  # The calls in flight may free enough.
    if shut := work.gates.wait(reservation.provider, reservation.model):
        return Wait(shut[0], shut[1] / clock.SECOND)
    work.open_call(reservation.call)
    return Granted(work.gates.take(reservation.provider, reservation.model))


@dataclass(slots=True)
class Progress:
    """What a job has to record. A call's row, its step's output and the run's end can share a commit."""

    run_id: str
    claim: str
    call_id: str | None = None
    call: Row = field(default_factory=dict)
    retry_after: float | None = None
    reasoner: str | None = None
    results: Row = field(default_factory=dict)
    images: list[Row] = field(default_factory=list)
    status: str | None = None
    error: Row | None = None


def record(tx: Tx, entries: list[Progress]) -> list[None]:
    """A worker that has lost its run still settles its usage row, and changes nothing else."""
    work = UnitOfWork(tx)
    runs = work.lock_runs(entry.run_id for entry in entries)
    calls = tx.text_fetch("calls", (entry.call_id for entry in entries if entry.call_id), _CALL_STATE)
    images = []
    for entry in entries:
        run, call = runs[entry.run_id], calls.get(entry.call_id or "")
        if call and not call["settled"]:
            work.settle_call(run, call, entry.call | {"settled": True})
            if entry.retry_after is not None:
                work.gates.slow_down(
                    f"{call['provider']}/{call['model']}", call["created_at"], entry.retry_after
                )
        if _is_mine(run, entry.claim):
            images += entry.images
            if entry.results:
                work.change_run(run, **entry.results)
            if entry.status:
                work.end_run(run, entry.status, entry.error)
    tx.text_insert("images", images, "ON CONFLICT DO NOTHING")
    reasoners = sorted({entry.reasoner for entry in entries if entry.reasoner})
    tx.text_insert("reasoners", ({"model": model} for model in reasoners), "ON CONFLICT DO NOTHING")
    work.close()
    return [None] * len(entries)


def _is_mine(run: Row, claim: str) -> bool:
    return bool(run["status"] == "running" and run["claim"] == claim)


def reasoners(tx: Tx) -> list[str]:
    return tx.text_column("SELECT model FROM reasoners")
