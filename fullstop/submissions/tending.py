"""Submissions at their provider: which are due for a look, and which of their lines are still out."""

from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import BigInteger, bindparam, exists, or_
from sqlmodel import col, select

from fullstop.common import clock
from fullstop.runs import claim
from fullstop.runs.claim import Claimed
from fullstop.store.rows import columns_of
from fullstop.store.sql import DATABASE_NOW, LIMIT, among
from fullstop.store.tables.ledger import Call
from fullstop.store.tables.operations import Workers
from fullstop.store.tables.runs import Run, Runs
from fullstop.store.tables.submissions import (
    Submission,
    SubmissionKind,
    Submissions,
    SubmissionState,
    SubmittedCall,
    SubmittedCalls,
)
from fullstop.store.tx import Tx
from fullstop.store.unit_of_work import UnitOfWork

_LINES_AT_ONCE = 100
UNFINISHED = col(Submissions.state) != SubmissionState.DONE
_LEASED = select(Workers.id).where(col(Workers.lease_until) > DATABASE_NOW)
_IS_DUE = (
    UNFINISHED,
    col(Submissions.due_at) <= bindparam("now", type_=BigInteger),
    or_(col(Submissions.worker_id).is_(None), col(Submissions.worker_id).not_in(_LEASED)),
)
_ANY = select(exists().where(*_IS_DUE), exists().where(UNFINISHED))
_DUE = select(*columns_of(Submission))
_LOCK_DUE = (
    _DUE.where(*_IS_DUE).order_by(col(Submissions.due_at)).limit(LIMIT).with_for_update(skip_locked=True)
)
_TAKEN = _DUE.where(UNFINISHED, col(Submissions.worker_id) == bindparam("worker"))
_OF_SUBMISSION = col(SubmittedCalls.submission_id) == bindparam("submission")
_LINES = (
    select(*columns_of(SubmittedCall))
    .where(_OF_SUBMISSION, col(SubmittedCalls.call_id) > bindparam("after"))
    .order_by(col(SubmittedCalls.call_id))
    .limit(_LINES_AT_ONCE)
)
# A run shows its call's id as its claim for as long as it waits for that call.
_IS_AWAITED = select(
    exists().where(
        _OF_SUBMISSION,
        col(Runs.id) == SubmittedCalls.run_id,
        col(Runs.claim) == SubmittedCalls.call_id,
        col(Runs.finished_at).is_(None),
    )
)
_STILL_OUT = select(SubmittedCalls.fingerprint, Submissions.id).where(
    among(SubmittedCalls.fingerprint, "fingerprints"),
    col(Submissions.id) == SubmittedCalls.submission_id,
    col(Submissions.state).not_in([SubmissionState.LOST, SubmissionState.DONE]),
    col(Submissions.kind) != SubmissionKind.COST_LOOKUP,
)


def any_due(tx: Tx) -> tuple[bool, bool]:
    """Whether a submission is due now, and whether any is unfinished."""
    ((due, unfinished),) = tx.rows(_ANY, now=clock.now())
    return bool(due), bool(unfinished)


def take_due(tx: Tx, worker_id: str, limit: int) -> list[Submission]:
    """Gives all that the worker now holds, so that none is missed when an acknowledgement is lost."""
    due = tx.load(Submission, _LOCK_DUE, now=clock.now(), limit=limit)
    for submission in due:
        submission.worker_id = worker_id
    tx.update(due, Submissions.worker_id)
    return tx.load(Submission, _TAKEN, worker=worker_id)


def move(tx: Tx, submission: Submission, sources: Collection[SubmissionState]) -> bool:
    """Store the submission, if its stored state is one of `sources`. Another worker may have moved it on."""
    stored = tx.get(Submission, submission.id, lock=True)
    if stored is None or stored.state not in sources:
        return bool(stored and tx.replay and stored.state is submission.state)
    submission.worker_id, submission.due_at = stored.worker_id, stored.due_at
    # Only a batch that was sent is worth showing afterwards.
    if submission.state is SubmissionState.DONE and not (
        submission.kind is SubmissionKind.BATCH and submission.lines
    ):
        tx.delete(Submission, [submission.id])
    else:
        tx.update([submission])
    return True


def let_go(tx: Tx, tended: list[tuple[Submission, int]], worker_id: str) -> list[None]:
    """Give up each submission until the time paired with it."""
    stored = tx.fetch(Submission, (submission.id for submission, _ in tended), lock=True)
    changed = []
    for submission, due_at in tended:
        if (row := stored.get(submission.id)) and row.worker_id == worker_id:
            # A cancel that came meanwhile has asked for another look.
            row.due_at = due_at if row.due_at == submission.due_at else row.due_at
            row.worker_id, row.answered, row.message = None, submission.answered, submission.message
            changed.append(row)
    tx.update(changed, Submissions.worker_id, Submissions.due_at, Submissions.answered, Submissions.message)
    return [None] * len(tended)


def is_awaited(tx: Tx, submission_id: str) -> bool:
    return bool(tx.value(_IS_AWAITED, submission=submission_id))


def lines_of(tx: Tx, submission_id: str, after: str = "") -> list[SubmittedCall]:
    """Some of those that are not yet settled."""
    return tx.load(SubmittedCall, _LINES, submission=submission_id, after=after)


def still_out(tx: Tx, asked: list[list[str]]) -> list[str | None]:
    """For each list of fingerprints, a submission that may yet bring an answer to one of them."""
    found = dict(tx.rows(_STILL_OUT, fingerprints=list({key for listed in asked for key in listed})))
    return [next((found[key] for key in listed if key in found), None) for listed in asked]


@dataclass(slots=True)
class OpenLine:
    line: SubmittedCall
    call: Call
    run: Claimed


def open_lines(tx: Tx, submission_id: str, call_ids: list[str]) -> list[OpenLine]:
    """Those of the calls that are lines of this submission and are not yet settled."""
    found = [
        line for line in tx.fetch(SubmittedCall, call_ids).values() if line.submission_id == submission_id
    ]
    calls = tx.fetch(Call, (line.call_id for line in found))
    runs = tx.fetch(Run, (line.run_id for line in found))
    steps = claim.steps_of(tx, list(runs))
    return [
        OpenLine(line, calls[line.call_id], Claimed(runs[line.run_id], steps[line.run_id], []))
        for line in found
        if line.call_id in calls
    ]


def record_cost(tx: Tx, submission_id: str, priced: Call | None) -> None:
    """End a cost look-up. `priced` is its call with the cost that was found."""
    if priced:
        work = UnitOfWork(tx)
        run, stored = work.lock_runs([priced.run_id])[priced.run_id], tx.fetch(Call, [priced.id])[priced.id]
        priced.message, priced.rejected_text = (
            stored.message,
            stored.rejected_text,
        )  # It may have been pruned.
        work.settle_call(run, stored, priced)
        work.close()
    tx.delete(SubmittedCall, (line.call_id for line in lines_of(tx, submission_id)))
    tx.delete(Submission, [submission_id])
