"""Making a submission: the runs of one line become lines of a file, each with its pending row, and it is sent once."""

import asyncio
import tempfile
from typing import IO

from fullstop.common import clock
from fullstop.common.group_commit import GroupCommit
from fullstop.errors import GenerationError
from fullstop.limits.reserve import Answer, Granted, Refused, Reservation
from fullstop.rules.plan import ArmPlan, StepPlan
from fullstop.rules.prompts import Prompt
from fullstop.runs import reuse
from fullstop.runs.claim import Claimed
from fullstop.runs.progress import End, HandBack, Progress
from fullstop.store.tables.runs import Step, StepState
from fullstop.store.tables.submissions import SubmissionState, SubmittedCall
from fullstop.submissions import gathering, tending
from fullstop.submissions.gathering import Room, TakenOver

from .. import cache_marks, caching, call, chain, economy, guard, settle, wires
from ..live import LiveRun
from ..wires.reading import Json
from . import collect
from .api import ApiError
from .held import HeldSubmission
from .line_file import LineFile
from .protocol import line_id

_RUNS_AT_ONCE = 100
# A batch's lines run for up to a day, and an entry that lasts an hour pays once this many lines read it.
_LINES_FOR_AN_HOUR = 10
# For the provider's limit on queued tokens. Too high an estimate only makes submissions smaller.
_BYTES_PER_TOKEN, _TOKENS_PER_FILE = 3, 1500


async def gather(held: HeldSubmission, room: Room) -> None:
    """Whatever goes wrong before the create leaves the row `gathering`, and the next look puts its runs back."""
    with tempfile.TemporaryFile() as file:
        lines = _Lines(held, room, file)
        try:
            await lines.fill()
        except TakenOver:
            return
        if lines.file.lines and await held.database.read(tending.is_awaited, held.row.id):
            await _send(held, lines)


async def _send(held: HeldSubmission, lines: "_Lines") -> None:
    row, api, file = held.row, held.batch_api, lines.file
    row.lines, row.tokens = file.lines, lines.tokens
    try:
        if upload := await api.upload(row.id, file.file, file.size):
            held.add_files([upload])
    except ApiError as error:
        return await collect.turned_away(held, error.completion)
    if held.context.draining:
        await held.move(SubmissionState.UNSENT)
        return
    held.is_creating, row.sent_at = True, clock.now()
    row.deadline = row.sent_at + collect.LONGEST_BATCH
    if not await held.move(SubmissionState.CREATING):
        return await api.delete(None, held.files)
    try:
        row.handle = await api.create(held.draft(lines.headers), file.file, file.size)
    except ApiError as error:
        held.note(error.words)
        verdict = guard.failure(error.completion)
        if verdict and verdict.unbilled:
            await collect.turned_away(held, error.completion)
        return  # Otherwise it may exist, and the next look searches for it.
    await held.move(SubmissionState.OPEN, SubmissionState.LOST)


class _Lines:
    def __init__(self, held: HeldSubmission, room: Room, file: IO[bytes]) -> None:
        self._held, self._context, self._room, self._api = held, held.context, room, held.batch_api
        self.file = LineFile(self._api, file)
        self.headers: dict[str, str] = {}
        # These include the lines whose rows are being opened.
        self.tokens = self._count = self._bytes = 0
        self._is_full = False
        self._seen_runs = 0
        self._prefixes: set[str] = set()
        settings = self._context.runtime.settings
        self._open = GroupCommit[tuple[Reservation, SubmittedCall], Answer](
            lambda asked: held.database.write(gathering.open_lines, asked, settings), retry_forever=True
        )

    async def fill(self) -> None:
        while not (self._is_full or self._context.draining):
            runs = await self._held.database.write(gathering.head, self._held.row.queue, _RUNS_AT_ONCE)
            if runs is None:
                return
            self._seen_runs += len(runs)
            # All must end before the file is used or dropped, whichever fails.
            for failure in await asyncio.gather(*map(self._take, runs), return_exceptions=True):
                if failure:
                    raise failure

    async def _take(self, claimed: Claimed) -> None:
        run = LiveRun(self._context, claimed, claimed.run.claim or "")
        try:
            progress = await self._add(run)
        except (TakenOver, OSError):
            raise  # A full disk is no fault of the run's.
        except GenerationError as error:
            progress = Progress(leaving=End(error))
        except Exception as bug:
            progress = Progress(leaving=End(settle.internal_error(run.id, bug)))
        if progress:
            await run.record(progress)

    async def _add(self, run: LiveRun) -> Progress | None:
        """Gives a Progress if the run has to leave the line some other way."""
        plan = await run.plan()
        rows = ((step, run.step_row(step, position)) for position, step in enumerate(plan.steps))
        step, row = next((step, row) for step, row in rows if row.state is not StepState.SUCCEEDED)
        arm = step.arms[row.arm]
        with self._context.request_memory.hold() as memory:
            await memory.take(call.bytes_to_prepare(run, plan, step))
            if self._is_full:
                return None
            prompt = await run.render(step, plan.defaults)
            if economy.queue_of(arm, prompt) != self._held.row.queue:
                return Progress(leaving=HandBack())  # The provider's settings have changed since it joined.
            answer = await self._open_line(run, step, row, prompt)
        return chain.after_refusal(run, step, row, answer) if isinstance(answer, Refused) else None

    async def _open_line(self, run: LiveRun, step: StepPlan, row: Step, prompt: Prompt) -> Answer | None:
        arm, submission = step.arms[row.arm], self._held.row
        cap = arm.cap(prompt.items, self._context.runtime.rules.reasoners)
        submission.path, body, headers = wires.unstreamed(wires.request(arm, prompt, cap))
        await self._mark(arm, prompt, body)
        worst_case = arm.worst_case(prompt, cap, batch=True)
        pending = call.pending_call(run, step, arm, cap, prompt.items, worst_case)
        pending.economy, pending.gated = True, False
        line, tokens = (
            self.file.encode(line_id(submission.id, pending.id), submission.path, body),
            _tokens(prompt),
        )
        if not self._make_room(len(line), tokens):
            return None
        fingerprint = reuse.fingerprints(run.row.job_id, step, prompt, run.answered_steps())[row.arm]
        submitted = SubmittedCall(
            call_id=pending.id,
            submission_id=submission.id,
            run_id=run.id,
            arm=row.arm,
            fingerprint=fingerprint,
        )
        reservation = Reservation(pending, run.claim, arm.provider, settle.arm_id(arm), worst_case)
        if isinstance(answer := await self._open((reservation, submitted)), Granted):
            self.file.add(line)
            self.headers |= headers
        else:
            self._hold(-1, len(line), tokens)
        return answer

    async def _mark(self, arm: ArmPlan, prompt: Prompt, body: Json) -> None:
        if found := await caching.candidates(arm, prompt, body):
            style, possible = found
            shared = [p for p in possible if p.id in self._prefixes or (p.constant and self._seen_runs > 1)]
            self._prefixes.update(prefix.id for prefix in possible)
            cache_marks.mark(arm, style, body, shared, for_an_hour=self._seen_runs >= _LINES_FOR_AN_HOUR)

    def _make_room(self, size: int, tokens: int) -> bool:
        fits = (
            self._count < self._api.most_lines
            and self._bytes + size < self._api.most_bytes
            and self.tokens + tokens <= self._room.tokens
        )
        self._is_full |= not fits and not (self._room.alone and self._count == 0)
        if not self._is_full:
            self._hold(1, size, tokens)
        return not self._is_full

    def _hold(self, sign: int, size: int, tokens: int) -> None:
        self._count += sign
        self._bytes += sign * (size + len(self._api.separator))
        self.tokens += sign * tokens


def _tokens(prompt: Prompt) -> int:
    text = sum(len(text.encode()) for text in prompt.texts()) + len(str(prompt.schema or ""))
    return 10 + text // _BYTES_PER_TOKEN + (len(prompt.images) + len(prompt.files)) * _TOKENS_PER_FILE
