"""A job's writes: a usage row opened before each request, and settled with what came of it."""

from dataclasses import dataclass, field

from fullstop.common import clock
from fullstop.providers.presets import Provider
from fullstop.store import days
from fullstop.store.books import Books
from fullstop.store.tx import Row, Tx

_CALL_STATE = (
    "id, rule_id, labels, step, outcome, provider, model, max_tokens, items, input_tokens, output_tokens,"
    " reasoning_tokens, cost, reserved, latency_ms, day, gated, settled, created_at"
)


@dataclass(slots=True)
class Opening:
    call: Row
    claim: str
    provider: Provider
    model: str
    worst_case: int | None
    budgets: list[days.Budget]
    again: bool = False  # The row may already be there.


@dataclass(slots=True)
class Go:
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


Turn = Go | Wait | OverBudget | Lost


def open_calls(tx: Tx, openings: list[Opening]) -> list[Turn]:
    """Write each pending row together with its reservation and its turn, or say why not."""
    books = Books(tx)
    runs = tx.fetch("runs", (o.call["run_id"] for o in openings), "id, status, claim", lock=True)
    opened = tx.fetch("calls", (o.call["id"] for o in openings if tx.replay or o.again), "id")
    books.gates.lock([o.provider for o in openings], {o.model for o in openings})
    if any(o.budgets for o in openings):
        books.days.lock({d for o in openings for d in (o.call["day"], days.global_day(o.call["created_at"]))})
    turns: list[Turn] = []
    for opening in openings:
        if not _is_mine(runs[opening.call["run_id"]], opening.claim):
            turns.append(Lost())
        elif opening.call["id"] in opened:
            turns.append(Go(0))
        else:
            turns.append(_open(books, opening))
    books.close()
    return turns


def _open(books: Books, opening: Opening) -> Turn:
    for budget in opening.budgets:
        if refusal := budget.refusal(opening.worst_case, books.days[budget.day]):
            return OverBudget(refusal)
    for budget in opening.budgets:
        day = books.days[budget.day]
        if day["spent"] + day["reserved"] + opening.worst_case > budget.amount:
            return Wait(budget.day, 0.2)  # The calls in flight may free enough.
    if shut := books.gates.wait(opening.provider, opening.model):
        return Wait(shut[0], shut[1] / clock.SECOND)
    books.open_call(opening.call)
    return Go(books.gates.take(opening.provider, opening.model))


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
    books = Books(tx)
    runs = books.lock_runs(entry.run_id for entry in entries)
    calls = tx.fetch("calls", (entry.call_id for entry in entries if entry.call_id), _CALL_STATE)
    images = []
    for entry in entries:
        run, call = runs[entry.run_id], calls.get(entry.call_id or "")
        if call and not call["settled"]:
            books.settle_call(run, call, entry.call | {"settled": True})
            if entry.retry_after is not None:
                books.gates.slow_down(
                    f"{call['provider']}/{call['model']}", call["created_at"], entry.retry_after
                )
        if _is_mine(run, entry.claim):
            images += entry.images
            if entry.results:
                books.change_run(run, **entry.results)
            if entry.status:
                books.end_run(run, entry.status, entry.error)
    tx.insert("images", images, "ON CONFLICT DO NOTHING")
    reasoners = sorted({entry.reasoner for entry in entries if entry.reasoner})
    tx.insert("reasoners", ({"model": model} for model in reasoners), "ON CONFLICT DO NOTHING")
    books.close()
    return [None] * len(entries)


def _is_mine(run: Row, claim: str) -> bool:
    return bool(run["status"] == "running" and run["claim"] == claim)


def reasoners(tx: Tx) -> list[str]:
    return tx.column("SELECT model FROM reasoners")
