"""Ending or taking back runs without their worker."""

from collections.abc import Collection

from sqlalchemy import select
from sqlmodel import col

from fullstop.common import clock
from fullstop.errors import GenerationError, RunCancelledError, RunInterruptedError
from fullstop.queues import Job
from fullstop.runs import next_runs
from fullstop.store.rows import columns_of
from fullstop.store.sql import among
from fullstop.store.tables.ledger import Call, Calls, Outcome
from fullstop.store.tables.runs import LIVE, Run, RunStatus
from fullstop.store.tables.submissions import Submission, Submissions, SubmittedCall
from fullstop.store.tx import Tx
from fullstop.store.unit_of_work import UnitOfWork

_PENDING = select(*columns_of(Call)).where(among(Calls.run_id, "ids"), col(Calls.outcome) == Outcome.PENDING)
_LOST_WORKER = (
    "The worker stopped while this run's call was in flight. Nothing was sent again. The call may have been"
    " billed; resume the run to go on from its last finished step."
)


def cancel(tx: Tx, ids: list[str]) -> int:
    """The marker clears now, and a worker that holds the run drops its call. Gives how many were live."""
    work = UnitOfWork(tx)
    live = [run for run in work.lock_runs(ids).values() if run.status in LIVE]
    calls = _calls_in_flight(tx, live)
    next_runs.drop(work, live)
    for run in live:
        _end(work, run, calls.get(run.id), RunStatus.CANCELLED, RunCancelledError("The run was cancelled."))
    work.close()
    _look_again(tx, calls.values())
    return len(live)


def _look_again(tx: Tx, cancelled: Collection[Call]) -> None:
    """A worker cancels a submission at its provider once no run waits for it."""
    lines = tx.fetch(SubmittedCall, (call.id for call in cancelled)).values()
    submissions = tx.fetch(Submission, {line.submission_id for line in lines}, lock=True).values()
    for submission in submissions:
        submission.due_at = clock.now()
    tx.update(submissions, Submissions.due_at)


def take_back(work: UnitOfWork, runs: Collection[Run]) -> tuple[list[Job], list[str]]:
    """For locked runs that no worker is working on. Only one with a call in flight is interrupted.

    Gives the jobs of those that go back on the queue, and the ids of the interrupted.
    """
    calls = _calls_in_flight(work.tx, runs)
    jobs = []
    for run in runs:
        if call := calls.get(run.id):
            _end(work, run, call, RunStatus.FAILED, RunInterruptedError(_LOST_WORKER))
        else:
            work.requeue(run)
            jobs.append(Job.of(run, work.now))
    return jobs, list(calls)


def _calls_in_flight(tx: Tx, runs: Collection[Run]) -> dict[str, Call]:
    """By run id. A run has one at most."""
    return {call.run_id: call for call in tx.load(Call, _PENDING, ids=[run.id for run in runs])}


def _end(work: UnitOfWork, run: Run, call: Call | None, status: RunStatus, error: GenerationError) -> None:
    """The call becomes `unknown`, until its worker records better."""
    fields = {}
    if call:
        unknown = call.clone()
        unknown.outcome, unknown.message = Outcome.UNKNOWN, str(error)
        work.settle_call(run, call, unknown)
        fields = {
            "step": call.step,
            "provider": call.provider,
            "model": call.model,
            "max_tokens": call.max_tokens,
        }
    work.end_run(run, status, error.error | fields)
