"""Putting waiting runs back on the queue as they become able to move."""

from fullstop.common.background import wait_for
from fullstop.limits import lines
from fullstop.limits.release import release
from fullstop.runs import next_runs
from fullstop.runtime import Runtime

# Much of what runs wait for changes with time or in another process, so it is looked at this often.
_POLL_SECONDS = 0.1


async def release_waiting(runtime: Runtime) -> None:
    """It goes on until no run waits."""
    runtime.has_waiting_runs = True
    database, last_label = runtime.database, lines.BEFORE_LABELS
    try:
        while (released := await database.write(release, runtime.settings, last_label)).any_waiting:
            await runtime.queue.enqueue(released.jobs)
            if released.any_next:
                await runtime.queue.enqueue(await database.write(next_runs.start_due))
            last_label = released.last_label
            await wait_for(runtime.line_may_move, _POLL_SECONDS)
            runtime.line_may_move.clear()
    finally:
        runtime.has_waiting_runs = False
