"""Letting requests in: a bearer key for the API, a session for the dashboard, and the scope of either."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fullstop.access.keyring import Access, Keyring
from fullstop.errors import Problem, invalid
from fullstop.store.database import Unavailable

from . import scopes


class RequireAccess:
    """Leaves what the caller may do in `request.state.access`."""

    def __init__(
        self,
        app: ASGIApp,
        keyring: Keyring,
        is_dashboard: Callable[[str], bool],
        session_of: Callable[[Request], Awaitable[Access | None]],
        refuse: Callable[[Request, Problem], Awaitable[Response]],
    ) -> None:
        self._app, self._keyring, self._refuse = app, keyring, refuse
        self._is_dashboard, self._session_of = is_dashboard, session_of

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            app = await self._admit(scope)
        except Problem as problem:
            app = await self._refuse(Request(scope), problem)
        await app(scope, receive, send)

    async def _admit(self, scope: Scope) -> ASGIApp:
        app, method, path = self._app, scope["method"], scope["path"]
        if needed := scopes.needed(method, path):
            if self._is_dashboard(path):
                access = await self._session_of(Request(scope))
            else:
                secret = _bearer(scope)
                access = await self._keyring.check(secret)
                if access and access.key_id:
                    app = _UntilRevoked(app, self._keyring, secret, self._refuse)
            if access is None:
                raise _unauthorized()
            scope.setdefault("state", {})["access"] = access
            if not scopes.includes(access.scope, needed):
                detail = f"This needs the scope {needed}, and your key has {access.scope}."
                raise Problem(403, "forbidden", detail)
        if "\x00" in path or b"%00" in scope["query_string"]:
            raise invalid("url", "must not contain a NUL character")
        return app


class _UntilRevoked:
    """One request with a stored key. It can last minutes, so the key is checked whenever data is to pass."""

    def __init__(
        self,
        app: ASGIApp,
        keyring: Keyring,
        secret: str,
        refuse: Callable[[Request, Problem], Awaitable[Response]],
    ) -> None:
        self._app, self._keyring, self._secret, self._refuse = app, keyring, secret, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_cut_off = False

        async def checked_receive() -> Message:
            message = await receive()
            if message.get("body") and await self._is_revoked():
                raise _unauthorized()
            return message

        async def checked_send(message: Message) -> None:
            nonlocal is_cut_off
            is_start = message["type"] == "http.response.start"
            if is_cut_off:
                return
            if not ((is_start or message.get("more_body")) and await self._is_revoked()):
                return await send(message)
            # A download that is under way is left unfinished, which makes the server close the connection.
            is_cut_off = True
            if is_start:
                refusal = await self._refuse(Request(scope), _unauthorized())
                await refusal(scope, receive, send)

        await self._app(scope, checked_receive, checked_send)

    async def _is_revoked(self) -> bool:
        # The request was let in and may have started a run, so an outage must not take its answer away.
        with suppress(Unavailable):
            return await self._keyring.check(self._secret) is None
        return False


def _unauthorized() -> Problem:
    return Problem(
        401,
        "unauthorized",
        "The API key is missing, wrong or revoked. Send it as `Authorization: Bearer KEY`.",
    )


def _bearer(scope: Scope) -> str:
    for name, value in scope["headers"]:
        if name == b"authorization":
            scheme, _, key = value.partition(b" ")
            return str(key.strip(), "latin-1") if scheme.lower() == b"bearer" else ""
    return ""
