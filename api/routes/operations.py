"""Health and metrics."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from sqlalchemy import literal, select

from .. import metrics, web
from ..state import runtime_of

router = APIRouter(tags=["operations"])


@router.get("/healthz")
async def health() -> dict[str, str]:
    """The process is up."""
    return {"status": "ok"}


@router.get("/readyz", response_model=dict[str, str])
async def readiness(request: Request) -> Response:
    """503 without the database. Without Redis the API still takes runs, so it stays ready and says so."""
    runtime = runtime_of(request)
    await runtime.database.read(lambda tx: tx.value(select(literal(1))))
    queue = "ok" if await runtime.queue.is_up() else "unavailable"
    return web.answer({"status": "ok" if queue == "ok" else "degraded", "database": "ok", "queue": queue})


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def get_metrics(request: Request) -> Response:
    """For Prometheus. The figures cover all processes."""
    return Response(await metrics.render(runtime_of(request)), media_type=CONTENT_TYPE_LATEST)
