"""Submissions: the batches that runs in economy were sent to their providers in."""

from fastapi import APIRouter, Request, Response

from fullstop.submissions import reports

from ..state import runtime_of
from .pages import page

router = APIRouter(prefix="/ui")


@router.get("/submissions")
async def submissions_page(request: Request, cursor: str | None = None) -> Response:
    rows, cursor = await runtime_of(request).database.report(reports.page, False, 50, cursor)
    return page(request, "submissions", submissions=[reports.view(row) for row in rows], next=cursor)
