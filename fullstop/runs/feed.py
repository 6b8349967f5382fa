"""Feeding batches: their runs are held in SQL and reach the queue through a bounded window."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from sqlalchemy import Select, bindparam, exists, false, func, literal_column, select
from sqlmodel import col

from fullstop.common import clock
from fullstop.limits import lines
from fullstop.providers.presets import Provider
from fullstop.queues import Job
from fullstop.runs import leases, proof
from fullstop.runtime import Runtime
from fullstop.store.rows import columns_of
from fullstop.store.sql import LIMIT
from fullstop.store.tables.runs import Batch, Batches, Marker, Markers, MarkerState, Waits
from fullstop.store.tx import Tx

# The rest of the fleet stays free for single runs.
_SHARE_OF_FLEET = 0.9
# Stock RQ workers hold no lease between jobs, so their number is not known.
_UNKNOWN_FLEET = 10

ACTIVE = select(*columns_of(Batch)).where(col(Batches.queued) + Batches.running > literal_column("0"))
ANY_TO_FEED = ACTIVE.where(~col(Batches.paused), col(Batches.queued) > 0).exists()
_ACTIVE_IN_ORDER = ACTIVE.order_by(col(Batches.id))
# Such a run takes no part of its batch's width, so that one customer at their limit holds up no other.
_WAITS_FOR_ITS_LABEL = exists().where(
    col(Waits.run_id) == Markers.run_id, ~col(Waits.released), col(Waits.line).like(lines.of_label("%"))
)
_RELEASED = (
    select(
        col(Markers.batch_id), func.count(), func.count().filter(col(Markers.state) != MarkerState.WAITING)
    )
    .where(col(Markers.batch_id).is_not(None), col(Markers.state) != MarkerState.HELD)
    .where(col(Markers.in_economy) == false(), ~_WAITS_FOR_ITS_LABEL)
    .group_by(col(Markers.batch_id))
)
UNLOCKED_MARKERS = select(*columns_of(Marker)).with_for_update(skip_locked=True)
_HELD = UNLOCKED_MARKERS.where(col(Markers.state) == MarkerState.HELD)
_NEXT_OF_BATCH = (
    _HELD.where(col(Markers.batch_id) == bindparam("batch")).order_by(col(Markers.run_id)).limit(LIMIT)
)
_ONE = _HELD.where(col(Markers.job_id) == bindparam("job"))


async def feed_batches(runtime: Runtime) -> None:
    await runtime.queue.enqueue(await runtime.database.write(feed, runtime.settings.providers))


def feed(tx: Tx, providers: Mapping[str, Provider]) -> list[Job]:
    """Release held runs. Each provider gets an equal part of the window, so a slow one starves no other."""
    tx.serialize("feed")
    active = tx.load(Batch, _ACTIVE_IN_ORDER)
    rows = tx.rows(_RELEASED)
    released = Counter({batch_id: count for batch_id, count, _ in rows})
    # A run that waits in a line counts against its batch and its provider, and takes no room in a worker.
    in_workers = sum(working for _, _, working in rows)
    at_provider = Counter[str]()
    for batch in active:
        at_provider[batch.provider] += released[batch.id]
    waiting = [b for b in active if not b.paused and b.queued + b.running > released[b.id]]
    window = max(int((sum(leases.concurrencies(tx)) or _UNKNOWN_FLEET) * _SHARE_OF_FLEET), 1)
    sharing = Counter(batch.provider for batch in waiting)
    jobs: list[Job] = []
    for batch in sorted(waiting, key=lambda batch: released[batch.id]):
        name = batch.provider
        share = max(window // len(sharing), 1)
        if name in providers and (limit := providers[name].max_concurrency):
            share = min(share, 2 * limit)
        room = min(
            min(proof.width(batch), max(share // sharing[name], 1)) - released[batch.id],
            share - at_provider[name],
            max(window - in_workers - len(jobs), 0 if at_provider[name] else 1),
        )
        if room > 0:
            more = hand_over(tx, _NEXT_OF_BATCH, batch=batch.id, limit=room)
            jobs += more
            at_provider[name] += len(more)
    return jobs


def release_one(tx: Tx, job_id: str) -> Job | None:
    return next(iter(hand_over(tx, _ONE, job=job_id)), None)


def hand_over(tx: Tx, statement: Select[Any], **params: Any) -> list[Job]:
    """Mark the markers that the statement locks as enqueued now, and give their jobs."""
    now, markers = clock.now(), tx.load(Marker, statement, **params)
    for marker in markers:
        marker.state, marker.enqueued_at = MarkerState.QUEUED, now
    tx.update(markers, Markers.state, Markers.enqueued_at)
    return [Job.of(marker, now) for marker in markers]
