"""Recording what a job has done. A call's outcome, its step and the run's next state share one commit."""

from dataclasses import dataclass

from fullstop.errors import GenerationError
from fullstop.limits import arms, lines
from fullstop.limits.arms import ArmReport
from fullstop.limits.lines import LineKind
from fullstop.limits.reserve import is_claimed_by
from fullstop.queues import Job
from fullstop.store.tables.ledger import Call
from fullstop.store.tables.rules import Reasoner
from fullstop.store.tables.runs import Run, RunStatus, Step, StepState, Wait
from fullstop.store.tables.submissions import Submission, SubmittedCall
from fullstop.store.tx import Tx
from fullstop.store.unit_of_work import UnitOfWork


@dataclass(slots=True)
class End:
    error: GenerationError | None = None


@dataclass(slots=True)
class HandBack:
    """Leave the run for the next worker."""

    # A submission's runs come back all at once, so those of a batch go through its window again.
    to_batch: bool = False


@dataclass(slots=True)
class InBackground:
    """The provider keeps the answer, and any worker collects it."""

    call_id: str


@dataclass(slots=True)
class PauseBatch:
    """Give the run back to its batch, which a cap or a budget has stopped."""

    reason: str


@dataclass(slots=True)
class Gone:
    """The run is no longer this worker's, so there is nothing to decide."""


Leaving = End | HandBack | InBackground | PauseBatch | Wait | Gone


@dataclass(slots=True)
class Submitted:
    """A call that the provider will be asked about later."""

    submission: Submission
    line: SubmittedCall


@dataclass(slots=True)
class Progress:
    call: Call | None = None  # With its outcome.
    unsent_call_id: str | None = None  # Of a call that was opened and surely never sent.
    arm_report: ArmReport | None = None
    reasoner: str | None = None  # A model that has just shown that it reasons.
    step: Step | None = None
    leaving: Leaving | None = None  # None if the job goes on.
    submitted: Submitted | None = None
    collected: bool = False  # True if `call` was a line of a submission, and is one no longer.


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
    submitted: list[Submitted] = []
    for entry in entries:
        run, progress = runs[entry.run_id], entry.progress
        stored = calls.get(_call_id(progress) or "")
        if stored and not stored.settled:
            _settle(work, run, stored, entry)
            reports += [progress.arm_report] if progress.arm_report else []
            submitted += [progress.submitted] if progress.submitted else []
        jobs.append(_move_on(work, run, entry) if is_claimed_by(run, entry.claim) else None)
    reasoners = sorted({entry.progress.reasoner for entry in entries if entry.progress.reasoner})
    tx.insert_new(Reasoner(model=model) for model in reasoners)
    if reports:
        arms.learn(tx, reports, work.now, outage_seconds)
    work.close()
    tx.insert_new(each.submission for each in submitted)
    tx.insert_new(each.line for each in submitted)
    tx.delete(
        SubmittedCall, (e.progress.call.id for e in entries if e.progress.call and e.progress.collected)
    )
    return jobs


def _call_id(progress: Progress) -> str | None:
    if progress.submitted:
        return progress.submitted.line.call_id
    return progress.call.id if progress.call else progress.unsent_call_id


def _settle(work: UnitOfWork, run: Run, stored: Call, entry: Entry) -> None:
    """A worker that has lost its run still does this."""
    call, step = entry.progress.call, entry.progress.step
    if call is None:
        return None if entry.progress.submitted else work.withdraw_call(run, stored)
    if run.pruned:
        call.message, call.rejected_text = call.message and "", None
    work.settle_call(run, stored, call)
    # A late answer is stored, so that a resume gets it free.
    if (
        run.status in (RunStatus.FAILED, RunStatus.CANCELLED)
        and not run.pruned
        and step
        and step.state is StepState.SUCCEEDED
    ):
        _save_step(work, run, step, entry.size)


def _save_step(work: UnitOfWork, run: Run, step: Step, size: int) -> None:
    work.save_step(step)
    run.size = size
    work.save(run)


def _move_on(work: UnitOfWork, run: Run, entry: Entry) -> Job | None:
    if run.status is RunStatus.QUEUED:
        work.leave_line(run)  # It was waiting for a submission.
    if step := entry.progress.step:
        _save_step(work, run, step, entry.size)
    match entry.progress.leaving:
        case End(None):
            work.end_run(run, RunStatus.SUCCEEDED, None)
        case End(error) if error:
            work.end_run(run, RunStatus.FAILED, error.error)
        case Wait() as wait if lines.parse(wait.line)[0] == LineKind.ECONOMY:
            work.leave_for_collector(run, entry.claim, wait)
            if run.batch_id:
                work.batches.widen(run.batch_id)
        case Wait() as wait:
            work.put_in_line(run, wait)
        case PauseBatch(reason) if run.batch_id:
            work.hold(run)
            work.batches.pause(run.batch_id, reason)
        case InBackground(call_id):
            work.leave_for_collector(run, call_id, None)
        case HandBack(to_batch=True) if run.batch_id:
            work.hold(run)
        case HandBack():
            work.requeue(run)
            return Job.of(run, work.now)
    return None
