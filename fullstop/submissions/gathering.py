"""Gathering waiting runs into a submission, and putting them back if it never leaves."""

from dataclasses import dataclass

from sqlalchemy import bindparam, func
from sqlmodel import col, select

from fullstop.common import clock
from fullstop.limits import lines
from fullstop.limits.reserve import Answer, Granted, Reservation, is_claimed_by, reserve_calls
from fullstop.runs import claim, proof
from fullstop.runs.claim import Claimed
from fullstop.settings import Settings
from fullstop.store.rows import columns_of
from fullstop.store.sql import LIMIT, distinct_values
from fullstop.store.tables.ledger import Call
from fullstop.store.tables.runs import Batch, Wait, WaitReason, Waits
from fullstop.store.tables.submissions import (
    Submission,
    SubmissionQueue,
    Submissions,
    SubmissionState,
    SubmittedCall,
)
from fullstop.store.tx import Tx
from fullstop.store.unit_of_work import UnitOfWork
from fullstop.submissions import tending

# A line is gathered once no run has joined it for a moment, or once its first has waited this long.
_QUIET = clock.SECOND // 2
_LONGEST_GATHER = 30 * clock.SECOND
# OpenAI takes 2,000 batches an hour and Gemini 100 at once, so each open submission delays the next.
_SPACING = 2 * clock.SECOND
_MOST_OPEN = 40
_MOST_QUEUES = 1000
_LONGEST_BACKOFF = 300 * clock.SECOND
# A limit that the provider named lasts a day. A guess is soon dropped, since others may have filled the queue.
_NAMED_LIMIT_LIFE, _GUESSED_LIMIT_LIFE = clock.DAY, 600 * clock.SECOND
_UNLIMITED = 2**62

_UNRELEASED = ~col(Waits.released)
_IN_QUEUE = (_UNRELEASED, col(Waits.line) == bindparam("queue"))
_QUEUES = distinct_values(Waits.line, _UNRELEASED, col(Waits.line) < lines.AFTER_ECONOMY)
_JOINED = select(
    *(select(pick(col(Waits.wake_at))).where(*_IN_QUEUE).scalar_subquery() for pick in (func.min, func.max))
)
_HEAD = select(Waits.run_id).where(*_IN_QUEUE).order_by(col(Waits.wake_at), col(Waits.run_id)).limit(LIMIT)
_UNDER_WAY = select(*columns_of(Submission)).where(
    tending.UNFINISHED,
    col(Submissions.queue) == bindparam("queue"),
    col(Submissions.state).in_([SubmissionState.GATHERING, SubmissionState.CREATING, SubmissionState.OPEN]),
)


class TakenOver(Exception):
    """This worker lost its lease, and another has put the submission's runs back."""


def wait_in(queue: str, run_id: str, why: str = "") -> Wait:
    message = f"It waits for a `fullstop worker` to put it in a submission to {lines.model_of(queue)}. {why}"
    return Wait(
        run_id=run_id, line=queue, reason=WaitReason.ECONOMY, message=message.strip(), wake_at=clock.now()
    )


def ready_queues(tx: Tx) -> tuple[list[str], bool]:
    """The lines that can be gathered now, and whether any run waits to be."""
    now, names = clock.now(), tx.column(_QUEUES, after=lines.SUBMITTED, limit=_MOST_QUEUES)
    known, ready = tx.fetch(SubmissionQueue, names), []
    for name in names:
        if name not in known or known[name].next_at <= now:
            ((first, last),) = tx.execute(_JOINED, queue=name)
            if last and (last < now - _QUIET or first < now - _LONGEST_GATHER):
                ready.append(name)
    return ready, bool(names)


@dataclass(slots=True)
class Room:
    tokens: int
    # Nothing else of this model is queued, so one line goes even if it seems too large.
    alone: bool


def start(tx: Tx, submission: Submission, token_limit: int | None) -> Room | None:
    """Write the submission's row, unless it is too soon or the provider's queue is full."""
    now, queue = clock.now(), _lock_queue(tx, submission.queue)
    others = [found for found in tx.load(Submission, _UNDER_WAY, queue=queue.id) if found.id != submission.id]
    learned = queue.token_limit if queue.token_limit_until > now else None
    limit = min(filter(None, (token_limit, learned)), default=_UNLIMITED)
    room = Room(limit - sum(other.tokens for other in others), alone=not others)
    if tx.replay and tx.get(Submission, submission.id):
        return room
    if queue.next_at > now or any(other.state is SubmissionState.GATHERING for other in others):
        return None
    full = len(others) >= _MOST_OPEN or room.tokens < limit // 4
    queue.next_at = now + _SPACING * (1 if full else len(others) + 1)
    tx.update([queue])
    if full:
        return None
    tx.insert([submission])
    return room


def _lock_queue(tx: Tx, name: str) -> SubmissionQueue:
    tx.insert_new([SubmissionQueue(id=name)])
    return tx.fetch(SubmissionQueue, [name], lock=True)[name]


def head(tx: Tx, queue: str, limit: int) -> list[Claimed] | None:
    """The runs at the head of a line, or None if it is empty. Those whose batch has stopped go back to it."""
    if not (ids := tx.column(_HEAD, queue=queue, limit=limit)):
        return None
    work = UnitOfWork(tx)
    locked = work.lock_runs(ids)
    waits = tx.fetch(Wait, locked)
    runs = [run for run in locked.values() if run.id in waits and waits[run.id].line == queue]
    batches = tx.fetch(Batch, {run.batch_id for run in runs if run.batch_id})
    stopped = {batch.id for batch in batches.values() if batch.paused or proof.is_under_way(batch)}
    for run in runs:
        if run.batch_id in stopped:
            work.hold(run)
    work.close()
    steps = claim.steps_of(tx, ids)
    return [Claimed(run, steps[run.id], []) for run in runs if run.batch_id not in stopped]


def open_lines(tx: Tx, asked: list[tuple[Reservation, SubmittedCall]], settings: Settings) -> list[Answer]:
    """One commit gives each line its pending row, its reservation and its place in the submission."""
    answers = reserve_calls(tx, [reservation for reservation, _ in asked], settings)
    submission = tx.get(Submission, asked[0][1].submission_id, lock=True)
    if submission is None or submission.state is not SubmissionState.GATHERING:
        raise TakenOver
    tx.insert_new(
        line for (_, line), answer in zip(asked, answers, strict=True) if isinstance(answer, Granted)
    )
    return answers


def put_back(tx: Tx, submission: Submission) -> bool:
    """Withdraw some lines of a submission that was never run. False once none is left."""
    found = tending.lines_of(tx, submission.id)
    work = UnitOfWork(tx)
    runs = work.lock_runs(line.run_id for line in found)
    for call in tx.fetch(Call, (line.call_id for line in found)).values():
        run = runs[call.run_id]
        if not call.settled:
            work.withdraw_call(run, call)
        if is_claimed_by(run, call.id):
            work.leave_for_collector(
                run, clock.new_id(), wait_in(submission.queue, run.id, submission.message)
            )
    tx.delete(SubmittedCall, (line.call_id for line in found))
    work.close()
    return bool(found)


def note_refusal(tx: Tx, name: str) -> int:
    """Back off, and give the time since which the provider has taken nothing."""
    now, queue = clock.now(), _lock_queue(tx, name)
    queue.refused_since = queue.refused_since if queue.refusals else now
    queue.next_at = now + min(_SPACING << min(queue.refusals, 10), _LONGEST_BACKOFF)
    queue.refusals += 1
    tx.update([queue])
    return queue.refused_since


def note_taken(tx: Tx, name: str) -> None:
    queue = _lock_queue(tx, name)
    queue.refusals = 0
    tx.update([queue])


def note_overflow(tx: Tx, submission: Submission, named_limit: int | None) -> None:
    """The provider's queue could not take the submission, so the next ones are smaller."""
    now, queue = clock.now(), _lock_queue(tx, submission.queue)
    queued = sum(other.tokens for other in tx.load(Submission, _UNDER_WAY, queue=queue.id))
    if named_limit and named_limit < queued:
        queue.token_limit, queue.token_limit_until = named_limit, now + _NAMED_LIMIT_LIFE
    else:
        queue.token_limit, queue.token_limit_until = max(queued // 2, 1), now + _GUESSED_LIMIT_LIFE
    tx.update([queue])
