"""Rendering pages. Everything is escaped, and the policy header lets no inline script run."""

import json
from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

import jinja2
import orjson
from fastapi import Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from fullstop.common import clock, sizes
from fullstop.common.money import usd
from fullstop.errors import invalid
from fullstop.runs.reading import RunRecord
from fullstop.store.tables.runs import OutputForm

from .. import web
from ..state import run_view, runtime_of

_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


def page(request: Request, name: str, status: int = 200, /, **values: Any) -> Response:
    shared = {
        "path": request.url.path,
        "query": dict(request.query_params),
        "csrf": getattr(request.state, "csrf", None),
        "demo": runtime_of(request).settings.demo,
    }
    return HTMLResponse(_templates.get_template(f"{name}.html").render(shared | values), status, _HEADERS)


def redirect(path: str, **query: str | None) -> Response:
    return RedirectResponse(_link(path, query), 303, _HEADERS)


async def form(request: Request) -> dict[str, str]:
    if not hasattr(request.state, "form"):
        body = await web.read_bytes(request, sizes.BODY_BYTES if hasattr(request.state, "csrf") else 2**20)
        try:
            pairs = parse_qsl(body.decode(errors="replace"), keep_blank_values=True, max_num_fields=2000)
        except ValueError:
            raise invalid("form", "has too many fields") from None
        # Browsers send every line break as CRLF.
        request.state.form = {name: value.replace("\r\n", "\n") for name, value in pairs}
    return dict(request.state.form)


async def shown_run(request: Request, record: RunRecord) -> dict[str, Any]:
    run: dict[str, Any] = json.loads(orjson.dumps(await run_view(request, record)))
    pictures = [step.name for step in record.steps if step.form is OutputForm.IMAGES]
    return run | {"pictures": pictures, "live": record.is_live}


async def shown_runs(request: Request, records: Iterable[RunRecord]) -> list[dict[str, Any]]:
    return [await shown_run(request, record) for record in records]


def _link(path: str, query: dict[str, Any], **changes: Any) -> str:
    kept = {name: value for name, value in (query | changes).items() if value}
    return f"{path}?{urlencode(kept)}" if kept else path


def _money(amount: str | None) -> str:
    if amount is None:
        return "unknown"
    value = Decimal(amount)
    if value >= Decimal("0.1") or not value:
        return f"${value:,.2f}"
    return f"${value:.4f}" if value >= Decimal("0.0001") else "<$0.0001"


def _ago(moment: str) -> str:
    seconds = (clock.now() - clock.from_datetime(datetime.fromisoformat(moment))) // clock.SECOND
    for size, unit in ((86_400, "d"), (3600, "h"), (60, "min")):
        if abs(seconds) >= size:
            return f"{seconds // size} {unit} ago" if seconds > 0 else f"in {-seconds // size} {unit}"
    return "just now" if seconds >= 0 else "in under a minute"


def _text(value: Any, most: int = 100_000) -> str:
    text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
    return text if len(text) <= most else f"{text[:most]}… ({len(text) - most:,} more characters)"


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals["link"] = _link
_templates.filters |= {
    "money": _money,
    "usd": usd,
    "ago": _ago,
    "text": _text,
    "number": lambda value: "\u2013" if value is None else f"{value:,}",
    "percent": lambda share: "<1%" if 0 < share < 0.005 else f"{share:.0%}",
}
