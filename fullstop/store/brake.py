"""A batch's totals and its brake: it starts narrow, widens with each success, and pauses before it wastes money."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fullstop.errors import BudgetError, RunInterruptedError
from fullstop.store.tables.runs import Batch, Run, RunStatus
from fullstop.store.tx import Tx

FIRST_WIDTH = 4
_FEWEST_JUDGED = 16
_MOST_JUDGED = 50
Error = Mapping[str, Any]


@dataclass
class _Change:
    runs: Counter[RunStatus] = field(default_factory=Counter)
    cost: int = 0
    unpriced_calls: int = 0
    ends: list[Error | None] = field(default_factory=list)
    # The ends of runs that made a call or failed. One that only kept its answers proves nothing.
    trials: list[Error | None] = field(default_factory=list)
    widened: int = 0
    pause_reason: str | None = None


class BatchChanges:
    def __init__(self) -> None:
        self._changes: dict[str, _Change] = defaultdict(_Change)

    def count_run(self, run: Run, sign: int) -> None:
        if run.batch_id:
            change = self._changes[run.batch_id]
            change.cost += sign * run.cost
            change.unpriced_calls += sign * run.unpriced_calls
            # A resumed run's place in its batch goes to its successor.
            if not run.resumed_as:
                change.runs[run.status] += sign

    def count_end(self, run: Run, error: Error | None) -> None:
        # A cancel, a lost worker or one customer's empty budget says nothing about the rule.
        blameless = error is not None and error["code"] in (RunInterruptedError.code, BudgetError.code)
        if run.batch_id and run.status is not RunStatus.CANCELLED and not blameless:
            self._changes[run.batch_id].ends.append(error)
            if error or run.billed_calls:
                self._changes[run.batch_id].trials.append(error)

    def widen(self, batch_id: str) -> None:
        """For a run that waits for a submission, whose success would come too late to do it."""
        self._changes[batch_id].widened += 1

    def pause(self, batch_id: str, reason: str) -> None:
        self._changes[batch_id].pause_reason = reason

    def write(self, tx: Tx) -> None:
        changes = {batch_id: change for batch_id, change in self._changes.items() if _matters(change)}
        batches = tx.fetch(Batch, changes, lock=True)
        for batch in batches.values():
            _apply(batch, changes[batch.id])
        tx.update(batches.values())


def _matters(change: _Change) -> bool:
    return any(
        (
            *change.runs.values(),
            change.cost,
            change.unpriced_calls,
            change.ends,
            change.widened,
            change.pause_reason,
        )
    )


def _apply(batch: Batch, change: _Change) -> None:
    batch.queued += change.runs[RunStatus.QUEUED]
    batch.running += change.runs[RunStatus.RUNNING]
    batch.succeeded += change.runs[RunStatus.SUCCEEDED]
    batch.failed += change.runs[RunStatus.FAILED]
    batch.cancelled += change.runs[RunStatus.CANCELLED]
    batch.cost += change.cost
    batch.unpriced_calls += change.unpriced_calls
    batch.width += change.widened
    for error in change.trials:
        _judge_proof(batch, error)
    for error in change.ends:
        _judge(batch, error)
    if change.pause_reason:
        _pause(batch, change.pause_reason)


def _judge(batch: Batch, error: Error | None) -> None:
    batch.recent = (batch.recent + ("-" if error else "+"))[-_MOST_JUDGED:]
    batch.width = max(batch.width + (-1 if error else 1), FIRST_WIDTH)
    if error is None:
        return
    failed, judged = batch.recent.count("-"), len(batch.recent)
    if error.get("out_of_credit"):
        _pause(batch, error["message"])
    elif judged >= _FEWEST_JUDGED and failed * 2 > judged:
        latest = f"the latest as {error['code']}: {error['message']}"
        _pause(batch, f"{failed} of its last {judged} runs failed, {latest}")


def proof_needs(batch: Batch) -> int:
    """How many more runs must succeed before any goes in a submission. Half of those allowed must."""
    return (batch.proof_runs + 1) // 2 - batch.proof.count("+")


def _judge_proof(batch: Batch, error: Error | None) -> None:
    if proof_needs(batch) <= 0:
        return
    batch.proof += "-" if error else "+"
    if error and proof_needs(batch) > batch.proof_runs - len(batch.proof):
        tally = f"{batch.proof.count('-')} of its first {len(batch.proof)} runs failed"
        _pause(
            batch,
            f"{tally}, so nothing more is submitted. The latest was {error['code']}: {error['message']}",
        )


def _pause(batch: Batch, reason: str) -> None:
    if not batch.paused:
        batch.paused, batch.pause_reason = True, reason


def release(batch: Batch) -> None:
    batch.paused, batch.pause_reason, batch.recent, batch.width = False, "", "", FIRST_WIDTH
    batch.proof = ""
