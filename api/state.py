"""What a request's handler works with."""

from typing import Any

from fastapi import Request

from fullstop.access.keyring import Keyring
from fullstop.runs import views
from fullstop.runs.reading import RunRecord
from fullstop.runs.service import RunService
from fullstop.runtime import Runtime


def runs_of(request: Request) -> RunService:
    service: RunService = request.app.state.runs
    return service


def runtime_of(request: Request) -> Runtime:
    return runs_of(request).runtime


def keys_of(request: Request) -> Keyring:
    keyring: Keyring = request.app.state.keys
    return keyring


def api_key(runtime: Runtime) -> str:
    assert runtime.settings.api_key
    return runtime.settings.api_key.get_secret_value()


def links_of(request: Request) -> views.Links:
    """Links to the host that the user asked."""
    runtime, host = runtime_of(request), request.headers.get("host")
    base_url = f"{scheme_of(request)}://{host}" if host else runtime.settings.url
    return views.Links(base_url, runtime.link_secret)


def scheme_of(request: Request) -> str:
    """Any proxy is believed when it says https, since a page on https may not fetch a link that says http."""
    return "https" if request.headers.get("x-forwarded-proto") == "https" else str(request.scope["scheme"])


async def run_view(request: Request, record: RunRecord) -> dict[str, Any]:
    return await views.run(record, runtime_of(request).blobs, links_of(request))
