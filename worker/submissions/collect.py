"""One look at a submission: find it, poll it, cancel it, collect it or clear it away, as its state asks."""

import re
from contextlib import suppress
from copy import deepcopy

from fullstop.common import clock
from fullstop.rules.plan import ArmPlan
from fullstop.store.tables.submissions import Submission, SubmissionKind
from fullstop.store.tables.submissions import SubmissionState as State
from fullstop.submissions import gathering, tending

from .. import guard
from ..completion import Completion, Fault
from . import answers, openrouter
from .api import ApiError, unreadable
from .background import BackgroundCalls
from .held import HeldSubmission
from .protocol import Collectable, Status

# A batch ends within 24 hours, or 48 on Gemini.
LONGEST_BATCH = 3 * clock.DAY
# A batch that no listing has shown for this long was most likely never created. That proves nothing, so its
# lines become `unknown` and are not sent again.
_LONGEST_UNLISTED = 60 * clock.MINUTE
_LONGEST_SEARCH = 7 * clock.DAY
# For a provider to show what it has just created, and to end what it was told to cancel.
_GRACE = clock.MINUTE
_LONGEST_COST_LOOKUP = 60 * clock.MINUTE
_NAMED_LIMIT = re.compile(r"Limit: ([\d,]{1,15})")


def next_look(row: Submission, now: int) -> int:
    """Soon at first, and then less often. A background answer may be kept for only ten minutes."""
    if row.state in (State.GATHERING, State.UNSENT):
        return now + clock.SECOND
    delay = (now - (row.sent_at or clock.time_of(row.id))) // 10
    if row.state is State.LOST:
        return now + min(max(delay, clock.SECOND), 60 * clock.MINUTE)
    if row.kind is SubmissionKind.BACKGROUND:
        return now + min(max(delay, clock.SECOND // 2), 10 * clock.SECOND)
    return now + min(max(delay, clock.SECOND), clock.MINUTE)


async def look(held: HeldSubmission) -> None:
    row = held.row
    if row.kind is SubmissionKind.COST_LOOKUP:
        return await _look_up_cost(held)
    try:
        if row.state in (State.CREATING, State.LOST) and row.handle is None:
            await _search(held)
        if row.state in (State.OPEN, State.LOST) and row.handle:
            await _poll(held, row.handle)
    except ApiError as error:
        held.note(error.words)
        is_gone = error.status == 404 and row.state is State.OPEN and clock.now() > row.sent_at + _GRACE
        if is_gone:
            await _give_up(held, "the provider no longer has it")
    await give_up_if_late(held)
    if row.state is State.GATHERING:
        await held.move(State.UNSENT)
    if row.state is State.UNSENT:
        while await held.database.write(gathering.put_back, row):
            pass
        await held.move(State.COLLECTED)
    if row.state is State.COLLECTED:
        await _clear_away(held)


async def give_up_if_late(held: HeldSubmission) -> None:
    row, now = held.row, clock.now()
    if row.state in (State.CREATING, State.OPEN) and now > row.deadline + 10 * _GRACE:
        await _give_up(held, f"the provider gave no result in time ({row.message or 'no word from it'})")
    elif row.state is State.LOST and now > row.deadline + _LONGEST_SEARCH:
        await answers.record_rest(held, lambda _: _lost("the provider never gave its result"))
        await held.move(State.COLLECTED)


async def _search(held: HeldSubmission) -> None:
    row = held.row
    found = await held.batch_api.find(held.draft())
    if found.handle:
        row.handle = found.handle
        await held.move(State.OPEN)
    elif (
        row.state is State.CREATING and not found.undecided and clock.now() > row.sent_at + _LONGEST_UNLISTED
    ):
        await _give_up(held, "the provider never acknowledged its submission, and does not list it")


async def _give_up(held: HeldSubmission, why: str) -> None:
    """The runs go on. If results turn up after all, they still reach the ledger."""
    held.note(why)
    await answers.record_rest(held, lambda _: _lost(why), final=False)
    await held.move(State.LOST)


def _lost(why: str) -> Completion:
    return Completion(broken="lost", cause=why)


def _protocol(held: HeldSubmission) -> Collectable:
    return held.batch_api if held.row.kind is SubmissionKind.BATCH else BackgroundCalls(held.api)


async def _poll(held: HeldSubmission, handle: str) -> None:
    row, protocol = held.row, _protocol(held)
    status = await protocol.status(handle)
    row.answered = status.answered
    if row.queue and not status.ended and status.state not in (row.message, "validating"):
        await held.database.write(gathering.note_taken, row.queue)
    held.note(status.fault.message if status.fault else status.state)
    if status.ended:
        collect = _collect_batch if row.kind is SubmissionKind.BATCH else _collect_background
        await collect(held, status)
    elif not row.cancelled and await _is_unwanted(held):
        await protocol.cancel(handle)
        row.cancelled = True
        await held.move(row.state)


async def _is_unwanted(held: HeldSubmission) -> bool:
    """A batch goes on while any of its runs waits for it. The lines of the others are billed, and kept."""
    return clock.now() > held.row.deadline or not await held.database.read(tending.is_awaited, held.row.id)


async def _collect_batch(held: HeldSubmission, status: Status) -> None:
    row, fault = held.row, status.fault
    if fault and "token_limit_exceeded" in fault.words:
        named = _NAMED_LIMIT.search(fault.message)
        await held.database.write(
            gathering.note_overflow, row, int(named[1].replace(",", "")) if named else None
        )
        return await turned_away(held, Completion(status=429, fault=Fault(fault.message, 429, fault.words)))
    await held.database.write(gathering.note_taken, row.queue)
    async with held.context.downloads:
        if await answers.record_results(held, held.batch_api.results(status)) < status.answered:
            raise unreadable("the results broke off before their end")
    if not status.rest_unbilled:
        rest = _lost(f"its submission ended as {status.state}, with no result for it")
    else:
        rest = Completion(status=400, fault=fault) if fault else answers.never_run()
    await answers.record_rest(held, lambda _: deepcopy(rest))
    held.add_files(status.files)
    await held.move(State.COLLECTED)


async def _collect_background(held: HeldSubmission, status: Status) -> None:
    row = held.row

    def read(arm: ArmPlan) -> Completion:
        completion = answers.read_result(status.inline[0], arm)
        if status.state == "cancelled" and clock.now() > row.deadline:
            completion.break_off("timeout", "no whole answer within the step's timeout_seconds")
        elif status.state == "cancelled":
            completion.break_off("lost", "it was cancelled")
        return completion

    await answers.record_rest(held, read)
    await held.move(State.DONE)


async def turned_away(held: HeldSubmission, completion: Completion) -> None:
    """The provider surely ran nothing. If that may pass, the lines wait for a later submission. If not, they fail."""
    held.note(ApiError(completion).words)
    # The state comes first, so that after a crash the lines that are left are known to be unsent.
    if await held.move(State.UNSENT, State.LOST) and not await _may_pass(held, completion):
        await answers.record_rest(held, lambda _: _refusal(held, completion))


async def _may_pass(held: HeldSubmission, completion: Completion) -> bool:
    verdict = guard.failure(completion)
    if verdict is None or verdict.out_of_credit or (verdict.unbilled and not verdict.may_repeat):
        return False
    since = await held.database.write(gathering.note_refusal, held.row.queue)
    # A queue that others have filled empties within a day.
    seconds = 86_400 if completion.status == 429 else held.context.runtime.settings.outage_seconds
    return clock.now() < since + seconds * clock.SECOND


def _refusal(held: HeldSubmission, completion: Completion) -> Completion:
    why = f"the provider did not take its submission: {held.row.message.rstrip('.')}"
    if completion.status in (404, 405):
        why += (
            f". If this server has no batch API, set batches = false for {held.row.provider} in fullstop.toml"
        )
    if (completion.status or 0) < 300:
        return Completion(broken="unsent", cause=why)
    words = completion.fault.words if completion.fault else ""
    return Completion(status=completion.status, fault=Fault(why, None, words), cost=0)


async def _clear_away(held: HeldSubmission) -> None:
    row = held.row
    try:
        await _protocol(held).delete(row.handle, held.files)
    except ApiError as error:
        held.note(error.words)
        if clock.now() < clock.time_of(row.id) + LONGEST_BATCH + _LONGEST_SEARCH:
            return
    await held.move(State.DONE)


async def _look_up_cost(held: HeldSubmission) -> None:
    row, found = held.row, None
    with suppress(ApiError):
        found = await openrouter.look_up(held.api, row.handle or "")
    if found is None and clock.now() < row.sent_at + _LONGEST_COST_LOOKUP:
        return
    ids = [line.call_id for line in await held.database.read(tending.lines_of, row.id)]
    priced = None
    if found and (lines := await held.database.read(tending.open_lines, row.id, ids)):
        priced, usage = lines[0].call, found.total_usage()
        priced.cost, priced.input_tokens, priced.cached_tokens = (
            found.cost,
            usage.input_tokens,
            usage.cached_tokens,
        )
        priced.output_tokens, priced.reasoning_tokens = usage.output_tokens, usage.reasoning_tokens
    await held.database.write(tending.record_cost, row.id, priced)
