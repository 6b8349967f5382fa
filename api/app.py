"""The FastAPI app."""

from functools import partial
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from fullstop.access.keyring import Keyring
from fullstop.errors import Problem, invalid_fields
from fullstop.runs.service import RunService

from . import dashboard, openapi
from .auth import RequireAccess
from .dashboard import session
from .routes import batches, budgets, keys, links, operations, prune, rules, runs, usage
from .state import api_key
from .web import problem_response

_CODES = {404: "not_found", 405: "method_not_allowed"}


def create_app(service: RunService) -> FastAPI:
    app = FastAPI(
        title="Fullstop",
        version=version("fullstop"),
        summary="LLM generations as background jobs.",
        generate_unique_id_function=lambda route: route.name,
        redoc_url=None,
        redirect_slashes=False,
        # Traces would carry URLs with signed tokens, and asking whether any are wanted slows every request.
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.state.runs = service
    app.state.keys = Keyring(service.database, api_key(service.runtime))
    # Routes are tried in order, so the busiest come first.
    app.router.routes += runs.SHORTCUTS
    for module in (runs, links, rules, batches, usage, budgets, prune, keys, operations):
        app.include_router(module.router)
    dashboard.mount(app)
    app.add_middleware(
        RequireAccess,
        keyring=app.state.keys,
        is_dashboard=dashboard.owns,
        session_of=session.access_of,
        refuse=_on_error,
    )
    for kind in (Problem, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    app.openapi = partial(openapi.document, app)  # type: ignore[method-assign]
    return app


async def _on_error(request: Request, error: Exception) -> Response:
    headers = None
    match error:
        case Problem():
            problem = error
        case RequestValidationError():
            problem = invalid_fields({**found, "loc": found["loc"][1:]} for found in error.errors())
        case HTTPException():
            problem = Problem(error.status_code, _CODES.get(error.status_code, "bad_request"), error.detail)
            headers = error.headers
        case _:
            problem = Problem(500, "internal", "Fullstop failed. See the API's log.")
    if dashboard.owns(request.url.path):
        is_signed_out = problem.status == 401
        return session.to_sign_in(request) if is_signed_out else dashboard.problem_page(request, problem)
    if problem.status == 401:
        headers = {"www-authenticate": "Bearer"}
    return problem_response(problem, headers)
