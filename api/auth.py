"""The bearer key. Every path needs it unless it is listed here, so a new route is closed by default."""

import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from fullstop.errors import Problem, invalid

from .web import problem_response

OPEN_PATHS = ("/", "/healthz", "/readyz", "/docs", "/openapi.json", "/favicon.ico")
# Links to images and inputs are signed, and the dashboard has its own sign-in.
OPEN_PREFIXES = ("/images/", "/inputs/", "/ui/")


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, path = self._app, scope["path"]
        if not (self._has_key(scope) or path in OPEN_PATHS or path.startswith(OPEN_PREFIXES)):
            problem = Problem(401, "unauthorized", "Send the API key as `Authorization: Bearer KEY`.")
            app = problem_response(problem, {"www-authenticate": "Bearer"})
        elif "\x00" in path or b"%00" in scope["query_string"]:
            app = problem_response(invalid("url", "must not contain a NUL character"))
        await app(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        for name, value in scope["headers"]:
            if name == b"authorization":
                scheme, _, key = value.partition(b" ")
                return scheme.lower() == b"bearer" and hmac.compare_digest(key.strip(), self._key)
        return False
