"""The unit of work: every change to a run or a usage row goes through here, and the totals follow from it.

A total moves only by the difference between a row as it was locked and as it is written, in the same
transaction. A replayed write finds no difference, so nothing is counted twice.

Locks are taken in one order: rules, runs, arm states, rate limits, label budgets, counters, batches.
"""

from collections import Counter
from collections.abc import Iterable

from fullstop.common import clock, jsontext
from fullstop.store.brake import BatchChanges, Error
from fullstop.store.counters import CounterChanges
from fullstop.store.deltas import Deltas
from fullstop.store.tables.ledger import Call, Calls, Outcome
from fullstop.store.tables.limits import RateLimit
from fullstop.store.tables.runs import (
    Delivery,
    Marker,
    MarkerPlace,
    MarkerState,
    Run,
    Runs,
    RunStatus,
    Step,
    Wait,
)
from fullstop.store.tx import Tx

_RUN_CHANGES = (
    *(Runs.status, Runs.in_line, Runs.resumed_as, Runs.day, Runs.cap_place, Runs.claim, Runs.size),
    *(Runs.cost, Runs.unpriced_calls, Runs.billed_calls, Runs.started_at, Runs.finished_at, Runs.error),
)
_CALL_RESULTS = (
    *(Calls.outcome, Calls.model, Calls.finish_reason, Calls.cost, Calls.latency_ms, Calls.request_id),
    *(Calls.input_tokens, Calls.cached_tokens, Calls.output_tokens, Calls.reasoning_tokens),
    *(Calls.cache_saving, Calls.economy_saving),
    *(Calls.settled, Calls.failed_fast, Calls.blocks, Calls.message, Calls.rejected_text),
)


class UnitOfWork:
    def __init__(self, tx: Tx) -> None:
        self.tx = tx
        self.now = clock.now()
        self.counters = CounterChanges(tx)
        self.batches = BatchChanges()
        self.unmarked: set[str] = set()  # The ids of runs that end while another has their job's marker.
        self._deltas = Deltas()
        self._counted: dict[str, Run] = {}  # Each run as the totals now count it.
        self._new_runs: list[Run] = []
        self._changed_runs: dict[str, Run] = {}
        self._ended_runs: list[Run] = []
        self._steps: dict[tuple[str, str], Step] = {}
        self._new_markers: list[Marker] = []
        self._moved_markers: dict[str, MarkerPlace] = {}
        self._waits: dict[str, Wait | None] = {}  # None removes the run's row.
        self._opened_calls: list[Call] = []
        self._settled_calls: list[Call] = []
        self._withdrawn_calls: list[str] = []
        self._freed_slots: Counter[str] = Counter()

    def lock_runs(self, ids: Iterable[str]) -> dict[str, Run]:
        return self.track(self.tx.fetch(Run, ids, lock=True).values())

    def track(self, runs: Iterable[Run]) -> dict[str, Run]:
        """Take charge of runs that the caller has locked with a statement of its own."""
        by_id = {run.id: run for run in runs}
        self._counted |= {run.id: run.clone() for run in by_id.values()}
        return by_id

    def add_run(self, run: Run, marker: Marker | None) -> None:
        self._new_runs.append(run)
        self._count_run(run, 1)
        if marker:
            self._new_markers.append(marker)

    def save(self, run: Run) -> None:
        """Call it after changing a locked run."""
        self._count_run(self._counted[run.id], -1)
        self._count_run(run, 1)
        self._counted[run.id] = run.clone()
        self._changed_runs[run.id] = run

    def save_step(self, step: Step) -> None:
        self._steps[step.run_id, step.name] = step

    def start_run(self, run: Run, claim: str, worker_id: str) -> None:
        run.status, run.claim, run.started_at = RunStatus.RUNNING, claim, run.started_at or self.now
        self.save(run)
        self._move(run, MarkerState.RUNNING, worker_id)

    def requeue(self, run: Run) -> None:
        """The caller enqueues its job after the commit. If that is lost, the sweep does."""
        self._let_go(run, MarkerState.QUEUED)

    def hold(self, run: Run) -> None:
        """Give the run back to its batch."""
        self.leave_line(run)
        self._let_go(run, MarkerState.HELD)

    def put_in_line(self, run: Run, wait: Wait) -> None:
        run.in_line, self._waits[run.id] = True, wait
        self._let_go(run, MarkerState.WAITING)

    def leave_for_collector(self, run: Run, claim: str, wait: Wait | None) -> None:
        """No worker holds the run, and whoever shows `claim` may move it on.

        In economy it waits in a line. With no `wait` it is still running, since its call is in the background.
        """
        run.claim = claim
        if wait:
            run.status, run.in_line, self._waits[run.id] = RunStatus.QUEUED, True, wait
        self.save(run)
        self._move(run, MarkerState.WAITING, None)
        self._moved_markers[run.job_id].in_economy = wait is not None

    def leave_line(self, run: Run) -> None:
        if run.in_line:
            run.in_line, self._waits[run.id] = False, None
            self.save(run)

    def end_run(self, run: Run, status: RunStatus, error: Error | None) -> None:
        """The result or error, the marker's removal and the webhook all land in this one commit."""
        self.leave_line(run)
        run.status, run.finished_at = status, self.now
        run.error = jsontext.dumps(error) if error else None
        self.save(run)
        self._ended_runs.append(run)
        self.batches.count_end(run, error)

    def open_call(self, call: Call) -> None:
        self._opened_calls.append(call)
        self._count_call(call, 1)

    def settle_call(self, run: Run, stored: Call, settled: Call) -> None:
        self._uncount_call(run, stored)
        self._count_call(settled, 1)
        _add_to_run(run, settled, 1)
        self.save(run)
        self._settled_calls.append(settled)

    def withdraw_call(self, run: Run, stored: Call) -> None:
        """Remove the row of a request that surely never left."""
        self._uncount_call(run, stored)
        self.save(run)
        self._withdrawn_calls.append(stored.id)

    def _let_go(self, run: Run, state: MarkerState) -> None:
        run.status, run.claim = RunStatus.QUEUED, None
        self.save(run)
        self._move(run, state, None)

    def _move(self, run: Run, state: MarkerState, worker_id: str | None) -> None:
        place = MarkerPlace(job_id=run.job_id, state=state, worker_id=worker_id, enqueued_at=self.now)
        self._moved_markers[run.job_id] = place

    def _count_run(self, run: Run, sign: int) -> None:
        self.counters.count_run(run, sign)
        self.batches.count_run(run, sign)
        self._deltas.count_run(run, sign)

    def _count_call(self, call: Call, sign: int) -> None:
        self.counters.count_call(call, sign)
        self._deltas.count(call, sign)

    def _uncount_call(self, run: Run, stored: Call) -> None:
        self._count_call(stored, -1)
        _add_to_run(run, stored, -1)
        if stored.gated and stored.outcome is Outcome.PENDING:
            self._freed_slots[stored.provider] += 1

    def close(self) -> None:
        tx = self.tx
        tx.insert(self._new_runs)
        tx.update(self._changed_runs.values(), *_RUN_CHANGES)
        tx.put(self._steps.values())
        tx.insert(self._opened_calls)
        tx.update(self._settled_calls, *_CALL_RESULTS)
        tx.delete(Call, self._withdrawn_calls)
        tx.update(self._moved_markers.values())
        tx.delete(Marker, (run.job_id for run in self._ended_runs if run.id not in self.unmarked))
        tx.insert(self._new_markers)
        tx.put(wait for wait in self._waits.values() if wait)
        tx.delete(Wait, (run_id for run_id, wait in self._waits.items() if wait is None))
        tx.insert(
            Delivery(run_id=run.id, receiver=jsontext.text_digest(run.webhook), due_at=self.now)
            for run in self._ended_runs
            if run.webhook
        )
        self._deltas.append(tx)
        # The rows that all workers share come last, so that their locks are held for the shortest time.
        tx.add(RateLimit(id=provider, in_flight=-count) for provider, count in self._freed_slots.items())
        self.counters.write()
        self.batches.write(tx)


def _add_to_run(run: Run, call: Call, sign: int) -> None:
    if call.outcome is Outcome.PENDING:
        return
    refused = call.outcome in (Outcome.ERROR, Outcome.RATE_LIMITED)
    turned_away = call.failed_fast or (refused and call.cost == 0 and not call.output_tokens)
    run.cost += sign * (call.cost or 0)
    run.unpriced_calls += sign * (call.cost is None)
    run.billed_calls += sign * (not turned_away)
