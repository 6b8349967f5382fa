"""Pruning."""

from fastapi import APIRouter, Request, Response

from fullstop.client.customers import Pruned
from fullstop.common.documents import checked
from fullstop.errors import invalid
from fullstop.runs import prune

from .. import web
from ..openapi import takes
from ..state import runtime_of

router = APIRouter(tags=["operations"])


@router.post("/prune", response_model=Pruned, openapi_extra=takes(prune.Prune, required=True))
async def prune_runs(request: Request) -> Response:
    """Drop the inputs, outputs and error messages of runs. Their keys, labels and usage rows stay."""
    # A `dry_run` or a label that was ignored would prune more than was meant.
    if request.query_params:
        raise invalid("query", "older_than, labels and dry_run go in the JSON body")
    wanted = checked(prune.Prune, await web.read_json(request))
    return web.answer(await prune.prune(runtime_of(request), wanted))
