"""Keeping a batch's rows: one for each item that it was sent, whatever became of the item."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import bindparam, select
from sqlmodel import col

from fullstop.common import clock, jsontext
from fullstop.errors import Problem
from fullstop.runs.unchanged import Unchanged
from fullstop.store.rows import columns_of
from fullstop.store.sql import among
from fullstop.store.tables.batches import BatchDetail, BatchRow, BatchRows, RowState
from fullstop.store.tables.runs import IdempotencyKey, Run, RunStatus
from fullstop.store.tx import Tx

_ROWS = select(*columns_of(BatchRow))
_REFUSED = _ROWS.where(
    col(BatchRows.batch_id) == bindparam("batch"),
    col(BatchRows.state) == RowState.REFUSED,
    among(BatchRows.key, "keys"),
).order_by(col(BatchRows.position))
_OF_RUNS = _ROWS.where(
    among(BatchRows.run_id, "runs"), col(BatchRows.state).in_([RowState.OWN, RowState.JOINED])
)


class Given(NamedTuple):
    """The run that a request was answered with."""

    run: Run
    created: bool


def add(
    tx: Tx, batch_id: str, request_id: str, answers: Sequence[tuple[str, Given | Unchanged | Problem]]
) -> None:
    """Add a request's items, each as its key and its answer. A repeat of the request adds none.

    An item takes the place of a refused row with its key, so that sending it again leaves no failure behind.
    """
    detail = tx.fetch(BatchDetail, [batch_id], lock=True)[batch_id]
    is_repeat = tx.get(IdempotencyKey, request_id) is not None
    if is_repeat and tx.replay:
        return
    refused = defaultdict(list)
    for row in (
        tx.load(BatchRow, _REFUSED, batch=batch_id, keys=[key for key, _ in answers])
        if detail.refused
        else ()
    ):
        refused[row.key].append(row.position)
    new, replaced = [], []
    for key, answer in answers:
        if is_repeat and not (isinstance(answer, Given) and answer.created):
            continue
        row = _row(batch_id, detail.total, key, answer)
        if (key or is_repeat) and refused.get(key):
            row.position = refused[key].pop(0)
            detail.refused -= 1
            replaced.append(row)
        else:
            detail.total += 1
            new.append(row)
        detail.reused += row.state is RowState.REUSED
        detail.refused += row.state is RowState.REFUSED
    tx.insert(new)
    tx.update(replaced)
    tx.update([detail])
    tx.insert_new([IdempotencyKey(id=request_id, digest="", run_id=batch_id, created_at=clock.now())])


def _row(batch_id: str, position: int, key: str, answer: Given | Unchanged | Problem) -> BatchRow:
    if isinstance(answer, Problem):
        # A detail can quote what was sent, and that need not be valid Unicode.
        problem = jsontext.dumps({"code": answer.code, "message": jsontext.whole_characters(answer.detail)})
        return BatchRow(
            batch_id=batch_id, position=position, key=key, state=RowState.REFUSED, problem=problem
        )
    if isinstance(answer, Unchanged):
        return BatchRow(
            batch_id=batch_id, position=position, key=key, state=RowState.REUSED, run_id=answer.run_id
        )
    if answer.created:
        state = RowState.OWN
    else:
        state = RowState.REUSED if answer.run.status is RunStatus.SUCCEEDED else RowState.JOINED
    return BatchRow(batch_id=batch_id, position=position, key=key, state=state, run_id=answer.run.id)


def follow_resumes(tx: Tx, successors: Mapping[str, Given]) -> None:
    """Point the rows of resumed runs at the runs that took their places."""
    if not successors:
        return
    rows = tx.load(BatchRow, _OF_RUNS, runs=list(successors))
    owned: set[str] = set()
    for row in rows:
        run, created = successors[row.run_id or ""]
        is_own = created and run.batch_id == row.batch_id and run.id not in owned
        row.run_id, row.state = run.id, RowState.OWN if is_own else RowState.JOINED
        if is_own:
            owned.add(run.id)
    tx.update(rows, BatchRows.run_id, BatchRows.state)
