"""Health, metrics and images."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from fullstop.common import signing
from fullstop.errors import Problem
from fullstop.store import images

from .. import metrics, web
from ..desk import desk_of

router = APIRouter(tags=["operations"])
# An SVG from a model is a picture, never a page that runs scripts on this origin.
_IMAGE_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; sandbox",
    "x-content-type-options": "nosniff",
    "cache-control": "private, max-age=3600",
}


@router.get("/healthz")
async def health() -> dict[str, str]:
    """The process is up."""
    return {"status": "ok"}


@router.get("/readyz", response_model=dict[str, str])
async def readiness(request: Request) -> Response:
    """503 without the database. Without Redis the API still takes runs, so it stays ready and says so."""
    desk = desk_of(request)
    await desk.database.read(lambda tx: tx.text_value("SELECT 1"))
    queue = "ok" if await desk.runtime.queue.is_up() else "unavailable"
    return web.answer({"status": "ok" if queue == "ok" else "degraded", "database": "ok", "queue": queue})


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def get_metrics(request: Request) -> Response:
    """For Prometheus. The figures cover all processes."""
    return Response(await metrics.render(desk_of(request).runtime), media_type=CONTENT_TYPE_LATEST)


@router.get("/images/{image_id}", response_class=Response, responses={200: {"content": {"image/*": {}}}})
async def get_image(image_id: str, request: Request, token: str = "") -> Response:
    desk = desk_of(request)
    if not signing.verify(desk.runtime.image_secret, image_id, token):
        raise Problem(
            403, "bad_signature", "This link is wrong or has expired. Read the run again for a new one."
        )
    if (image := await desk.database.read(images.get, image_id)) is None:
        raise Problem(404, "unknown_image", "This image has been pruned.")
    return Response(image["data"], headers=_IMAGE_HEADERS, media_type=image["media_type"])
