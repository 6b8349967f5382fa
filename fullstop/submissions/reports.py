"""Submissions as users see them."""

from typing import Any

from fullstop.common import clock
from fullstop.store import pages
from fullstop.store.tables.submissions import Submission, SubmissionKind, Submissions, SubmissionState
from fullstop.store.tx import Tx
from fullstop.submissions.tending import UNFINISHED


def page(tx: Tx, unfinished: bool, limit: int, cursor: str | None) -> tuple[list[Submission], str | None]:
    """The providers' batches, newest first."""
    conditions = [Submissions.kind == SubmissionKind.BATCH, *([UNFINISHED] if unfinished else [])]
    return pages.newest_first(tx, Submission, conditions, limit, cursor)


def view(row: Submission) -> dict[str, Any]:
    state = row.state
    if state in (SubmissionState.COLLECTED, SubmissionState.DONE):
        state = SubmissionState.DONE if row.handle else SubmissionState.UNSENT
    return {
        "id": row.id,
        "provider": row.provider,
        "model": row.model,
        "state": state,
        "provider_id": row.handle,
        "lines": row.lines,
        "answered": row.answered,
        "message": row.message or None,
        "created_at": clock.rfc3339(clock.time_of(row.id)),
    }
