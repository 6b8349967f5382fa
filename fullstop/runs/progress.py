"""Recording what a job has done. A call's outcome, its step and the run's next state share one commit."""

from dataclasses import dataclass

from fullstop.errors import GenerationError
from fullstop.limits import arms
from fullstop.limits.arms import ArmReport
from fullstop.limits.reserve import is_claimed_by
from fullstop.queues import Job
from fullstop.store.tables.ledger import Call
from fullstop.store.tables.rules import Reasoner
from fullstop.store.tables.runs import LIVE, Run, RunStatus, Step, StepState, Wait
from fullstop.store.tx import Tx
from fullstop.store.unit_of_work import UnitOfWork


@dataclass(slots=True)
class End:
    error: GenerationError | None = None


@dataclass(slots=True)
class HandBack:
    """Leave the run for the next worker."""


@dataclass(slots=True)
class PauseBatch:
    """Give the run back to its batch, which a cap or a budget has stopped."""

    reason: str


@dataclass(slots=True)
class Gone:
    """The run is no longer this worker's, so there is nothing to decide."""


Leaving = End | HandBack | PauseBatch | Wait | Gone


@dataclass(slots=True)
class Progress:
    call: Call | None = None  # With its outcome.
    unsent_call_id: str | None = None  # Of a call that was opened and surely never sent.
    arm_report: ArmReport | None = None
    reasoner: str | None = None  # A model that has just shown that it reasons.
    step: Step | None = None
    leaving: Leaving | None = None  # None if the job goes on.


@dataclass(slots=True)
class Entry:
    run_id: str
    claim: str
    size: int  # The run's, with this progress.
    progress: Progress


def record(tx: Tx, entries: list[Entry], outage_seconds: float) -> list[Job | None]:
    """Gives the jobs of the runs that were handed back."""
    work = UnitOfWork(tx)
    runs = work.lock_runs(entry.run_id for entry in entries)
    calls = tx.fetch(Call, filter(None, (_call_id(entry.progress) for entry in entries)))
    jobs: list[Job | None] = []
    reports: list[ArmReport] = []
    for entry in entries:
        run, progress = runs[entry.run_id], entry.progress
        stored = calls.get(_call_id(progress) or "")
        if stored and not stored.settled:
            _settle(work, run, stored, entry)
            reports += [progress.arm_report] if progress.arm_report else []
        jobs.append(_move_on(work, run, entry) if is_claimed_by(run, entry.claim) else None)
    reasoners = sorted({entry.progress.reasoner for entry in entries if entry.progress.reasoner})
    tx.insert_new(Reasoner(model=model) for model in reasoners)
    if reports:
        arms.learn(tx, reports, work.now, outage_seconds)
    work.close()
    return jobs


def _call_id(progress: Progress) -> str | None:
    return progress.call.id if progress.call else progress.unsent_call_id


def _settle(work: UnitOfWork, run: Run, stored: Call, entry: Entry) -> None:
    """A worker that has lost its run still does this."""
    call, step = entry.progress.call, entry.progress.step
    if call is None:
        return work.withdraw_call(run, stored)
    if run.pruned:
        call.message, call.rejected_text = call.message and "", None
    work.settle_call(run, stored, call)
    # A late answer is stored, so that a resume gets it free.
    if run.status not in LIVE and not run.pruned and step and step.state is StepState.SUCCEEDED:
        _save_step(work, run, step, entry.size)


def _save_step(work: UnitOfWork, run: Run, step: Step, size: int) -> None:
    work.save_step(step)
    run.size = size
    work.save(run)


def _move_on(work: UnitOfWork, run: Run, entry: Entry) -> Job | None:
    if step := entry.progress.step:
        _save_step(work, run, step, entry.size)
    match entry.progress.leaving:
        case End(None):
            work.end_run(run, RunStatus.SUCCEEDED, None)
        case End(error) if error:
            work.end_run(run, RunStatus.FAILED, error.error)
        case Wait() as wait:
            work.put_in_line(run, wait)
        case PauseBatch(reason) if run.batch_id:
            work.hold(run)
            work.batches.pause(run.batch_id, reason)
        case HandBack():
            work.requeue(run)
            return Job.of(run, work.now)
    return None
