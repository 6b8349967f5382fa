"""Reading requests and writing responses."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any

import orjson
from fastapi import Query, Request, Response
from pydantic_core import from_json

from fullstop.common import clock, sizes
from fullstop.errors import Problem, invalid
from fullstop.rules.schema import LABEL_NAME

from . import bodies

Limit = Annotated[int, Query(ge=1, le=1000)]
Moment = Annotated[
    str | None, Query(description="An RFC 3339 time, a date, a month, `today`, or an age such as `7d`.")
]
_WAIT = re.compile(r'(?:^|[,;])\s*wait\s*=\s*"?(\d{1,9}(?:\.\d+)?)', re.IGNORECASE | re.ASCII)


def answer(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def problem_response(problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    if problem.status in (429, 503):
        headers = {"retry-after": "5" if problem.status == 429 else "1"}
    # A detail can quote what was sent, and that need not be valid Unicode.
    body = json.dumps(problem.document())
    return Response(body, problem.status, headers, "application/problem+json")


async def read_bytes(request: Request, limit: int) -> bytes:
    return await bodies.read(request, limit)


async def read_json(request: Request) -> Any:
    """An empty body is an empty object. The content type is not looked at, since `curl -d` gets it wrong."""
    body = await bodies.read_json_text(request)
    try:
        found = from_json(body, allow_inf_nan=False) if body and not body.isspace() else None
    except ValueError as error:
        deep = "recursion" in str(error)
        raise invalid(
            "body", f"is nested more than {sizes.NESTING} levels deep" if deep else f"is not JSON: {error}"
        ) from None
    return {} if found is None else found


def wait_seconds(request: Request) -> float:
    found = _WAIT.search(request.headers.get("prefer", ""))
    return min(float(found[1]), sizes.WAIT_SECONDS) if found else 0


def idempotency_key(request: Request) -> str | None:
    return request.headers.get("idempotency-key") or None


def moment(name: str, text: str | None, timezone: str = "UTC") -> int | None:
    try:
        return clock.parse_moment(text, timezone) if text else None
    except ValueError as error:
        raise invalid(name, str(error)) from None


def span(since: str | None, until: str | None, zone: str) -> tuple[int | None, int | None]:
    timezone(zone)
    if since and since == until and re.fullmatch(r"(?i)today|\d{4}-\d\d", since):
        raise invalid("until", f"is exclusive, so this span is empty. Give the day or month after {since}")
    return moment("since", since, zone), moment("until", until, zone)


def timezone(name: str) -> str:
    try:
        return clock.check_timezone(name)
    except ValueError as error:
        raise invalid("tz", str(error)) from None


def label_filters(request: Request) -> dict[str, str]:
    return checked_labels(
        {name[6:]: value for name, value in request.query_params.items() if name.startswith("label.")}
    )


def checked_labels(found: dict[str, str]) -> dict[str, str]:
    for name in found:
        if not re.fullmatch(LABEL_NAME, name) or len(found) > 8:
            raise invalid(
                f"label.{name[:80]}", "a label's name is letters, digits, _ and -, and 8 are the most"
            )
    return found
