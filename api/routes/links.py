"""What a run's signed links lead to. They need no key."""

from fastapi import APIRouter, Request, Response

from fullstop.common import jsontext, signing
from fullstop.errors import Problem
from fullstop.runs import inputs, outputs, views
from fullstop.store.blobs import MissingBlob

from ..state import runs_of, runtime_of

router = APIRouter(tags=["links"])
# An SVG from a model is a picture, never a page that runs scripts on this origin.
_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; sandbox",
    "x-content-type-options": "nosniff",
    "cache-control": "private, max-age=3600",
}


def _check_signature(request: Request, subject: str, token: str) -> None:
    if not signing.verify(runtime_of(request).link_secret, subject, token):
        raise Problem(
            403, "bad_signature", "This link is wrong or has expired. Read the run again for a new one."
        )


@router.get("/images/{image_id}", response_class=Response, responses={200: {"content": {"image/*": {}}}})
async def get_image(image_id: str, request: Request, token: str = "") -> Response:
    _check_signature(request, image_id, token)
    try:
        run_id, step_name, index = image_id.split(".")
        steps = {step.name: step for step in (await runs_of(request).get(run_id)).steps}
        image = outputs.images(steps[step_name])[int(index)]
        data = await runtime_of(request).blobs.get(image.blob_id)
    except (ValueError, LookupError, MissingBlob):
        raise Problem(404, "unknown_image", "This image has been pruned.") from None
    return Response(data, headers=_HEADERS, media_type=image.media_type)


@router.get("/inputs/{run_id}", response_model=dict[str, object])
async def get_inputs(run_id: str, request: Request, token: str = "") -> Response:
    """All of a run's inputs, the large ones included."""
    _check_signature(request, views.inputs_subject(run_id), token)
    run = (await runs_of(request).get(run_id)).run
    try:
        if not run.pruned:
            values = await inputs.load(runtime_of(request).blobs, inputs.StoredInputs.of(run))
            return Response(jsontext.dumps(values), headers=_HEADERS, media_type="application/json")
    except MissingBlob:
        pass
    raise Problem(404, "pruned", "This run's inputs have been pruned.")
