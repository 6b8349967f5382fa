"""Batches as users see them. Their counts are of rows, so those that needed or got no run count too."""

from collections import Counter, defaultdict
from typing import Any

from sqlalchemy import func, select
from sqlmodel import col

from fullstop.common import clock
from fullstop.common.money import total_usd
from fullstop.errors import refusal
from fullstop.store import pages
from fullstop.store.sql import among
from fullstop.store.tables.batches import BatchDetail, BatchRows, RowState
from fullstop.store.tables.runs import Batch, Batches, Runs, RunStatus
from fullstop.store.tx import Tx

Json = dict[str, Any]
_JOINED = (
    select(col(BatchRows.batch_id), col(Runs.status), func.count())
    .join_from(BatchRows, Runs, col(Runs.id) == BatchRows.run_id)
    .where(among(BatchRows.batch_id, "batches"), col(BatchRows.state) == RowState.JOINED)
    .group_by(col(BatchRows.batch_id), col(Runs.status))
)


def stored(tx: Tx, batch_id: str) -> Batch:
    if (batch := tx.get(Batch, batch_id)) is None:
        raise refusal("unknown_batch", f"There is no batch {batch_id[:80]!r}.")
    return batch


def get(tx: Tx, batch_id: str) -> Json:
    return shown(tx, [stored(tx, batch_id)])[0]


def page(tx: Tx, rule: str | None, limit: int, cursor: str | None) -> tuple[list[Json], str | None]:
    batches, cursor = pages.newest_first(
        tx, Batch, [] if rule is None else [Batches.rule_id == rule], limit, cursor
    )
    return shown(tx, batches), cursor


def shown(tx: Tx, batches: list[Batch]) -> list[Json]:
    details = tx.fetch(BatchDetail, (batch.id for batch in batches))
    joined: dict[str, Counter[RunStatus]] = defaultdict(Counter)
    for batch_id, status, count in tx.rows(_JOINED, batches=list(details)):
        joined[batch_id][RunStatus(status)] = count
    return [_shown(batch, details[batch.id], joined[batch.id]) for batch in batches]


def _shown(batch: Batch, detail: BatchDetail, joined: Counter[RunStatus]) -> Json:
    counts = {
        RunStatus.QUEUED: batch.queued,
        RunStatus.RUNNING: batch.running,
        RunStatus.SUCCEEDED: batch.succeeded + detail.reused,
        RunStatus.FAILED: batch.failed + detail.refused,
        RunStatus.CANCELLED: batch.cancelled,
    }
    counts = {status: count + joined[status] for status, count in counts.items()}
    paused = batch.paused and batch.queued > 0
    return {
        "id": batch.id,
        "name": detail.name,
        "rule_id": batch.rule_id,
        "key_column": detail.key_column,
        "status": "paused" if paused else _status(counts),
        "paused_reason": batch.pause_reason if paused else None,
        "total": sum(counts.values()),
        "counts": {status.value: count for status, count in counts.items()},
        "reused": detail.reused + joined[RunStatus.SUCCEEDED],
        "refused": detail.refused,
        "cost_usd": total_usd(batch.cost, batch.unpriced_calls),
        "unpriced_calls": batch.unpriced_calls,
        "created_at": clock.rfc3339(clock.time_of(batch.id)),
    }


def _status(counts: dict[RunStatus, int]) -> str:
    if counts[RunStatus.QUEUED] or counts[RunStatus.RUNNING]:
        return "running"
    if counts[RunStatus.CANCELLED]:
        return "cancelled"
    return "failed" if counts[RunStatus.FAILED] and not counts[RunStatus.SUCCEEDED] else "finished"
