"""Usage: filters, rollups, the ranking and CSV."""

from fastapi import APIRouter, Request, Response

from fullstop.errors import Problem, invalid
from fullstop.ledger import reports, rollups, usage, views

from .. import web
from ..routes.usage import streamed
from ..state import runtime_of
from .pages import page
from .rule_form import errors_by_field

router = APIRouter(prefix="/ui")
_DEFAULTS = {
    "by": "rule,tag",
    "since": "30d",
    "until": "",
    "rule": "",
    "outcome": "",
    "label": "",
    "tz": "UTC",
}
_ROWS_SHOWN = 200
# Excel reads a CSV as UTF-8 only if it starts with this.
_BOM = "\ufeff"


def _fields(request: Request) -> dict[str, str]:
    return {name: request.query_params.get(name, default).strip() for name, default in _DEFAULTS.items()}


def _query(fields: dict[str, str]) -> rollups.RollupQuery:
    tz = web.timezone(fields["tz"] or "UTC")
    name, equals, value = fields["label"].partition("=")
    if name and not equals:
        raise invalid("label", "write it as name=value")
    wanted = usage.CallFilter(
        rule=fields["rule"] or None,
        outcome=fields["outcome"] or None,
        since=web.moment("since", fields["since"], tz),
        until=web.moment("until", fields["until"], tz),
        labels=web.checked_labels({name.strip(): value.strip()} if name else {}),
    )
    return rollups.RollupQuery(rollups.names_in(fields["by"]), wanted, tz)


@router.get("/usage")
async def usage_page(request: Request) -> Response:
    runtime, fields = runtime_of(request), _fields(request)
    try:
        query = _query(fields)
    except Problem as problem:
        return page(request, "usage", 422, fields=fields, errors=errors_by_field(problem, fields))
    found = await reports.rollup(runtime, query)
    ranking = await reports.model_ranking(runtime, query.wanted) if not fields["outcome"] else []
    shown = views.rollup(found.first(_ROWS_SHOWN)) | {"count": len(found.rows)}
    return page(
        request, "usage", fields=fields, errors={}, by=query.by, ranking=ranking[:_ROWS_SHOWN], **shown
    )


@router.get("/rollups.csv")
async def rollups_csv(request: Request) -> Response:
    query = _query(_fields(request))
    found = await reports.rollup(runtime_of(request), query)
    return await streamed("rollups", reports.rollup_csv(found), _BOM)


@router.get("/calls.csv")
async def calls_csv(request: Request) -> Response:
    wanted = _query(_fields(request)).wanted
    return await streamed("calls", reports.calls_csv(runtime_of(request), wanted, None, None), _BOM)
