"""Enqueuing queued runs whose job is not waiting in the queue, whatever RQ's record says.

The queue is first in, first out. So a run that was enqueued before the job now at the head, and is still
unclaimed, has lost its job. Finding those costs the same with ten runs queued or a million.
"""

import logging

from fullstop.common import clock
from fullstop.queues import Job
from fullstop.runtime import Runtime
from fullstop.store.batches import hand_over
from fullstop.store.tx import Tx

log = logging.getLogger(__name__)
# Time for a job to get from a commit to the queue, or from the queue to its claim.
GRACE = 2 * clock.SECOND
_AT_ONCE = 1000


async def enqueue_lost(runtime: Runtime) -> None:
    if (head := await runtime.queue.oldest()) is None:
        return
    while jobs := await runtime.database.write(_lost, min(head, clock.now()) - GRACE):
        await runtime.queue.enqueue(jobs)
        log.info("jobs_enqueued_again", extra={"fields": {"jobs": len(jobs)}})


def _lost(tx: Tx, before: int) -> list[Job]:
    return hand_over(
        tx, "state = 'queued' AND enqueued_at < :before ORDER BY enqueued_at", _AT_ONCE, before=before
    )
