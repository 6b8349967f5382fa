"""Health and metrics."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from fullstop.runs.readiness import storage

from .. import metrics, web
from ..state import runtime_of

router = APIRouter(tags=["operations"])


@router.get("/healthz")
async def health() -> dict[str, str]:
    """The process is up."""
    return {"status": "ok"}


@router.get("/readyz", response_model=dict[str, str])
async def readiness(request: Request) -> Response:
    """503 without the database. While runs are taken or shown but cannot be worked on, it is `degraded`."""
    runtime = runtime_of(request)
    is_read_only, troubles = await runtime.database.read(storage)
    parts = {
        "database": "read_only" if is_read_only else "ok",
        "queue": "unavailable" if await runtime.queue.trouble() else "ok",
        "workers": "cannot_store" if troubles else "ok",
    }
    return web.answer({"status": "ok" if set(parts.values()) == {"ok"} else "degraded"} | parts)


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def get_metrics(request: Request) -> Response:
    """For Prometheus. The figures cover all processes."""
    return Response(await metrics.render(runtime_of(request)), media_type=CONTENT_TYPE_LATEST)
