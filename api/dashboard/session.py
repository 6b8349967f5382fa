"""Signing in. The cookie is signed with the API key, so changing the key ends every session."""

import hmac

from fastapi import APIRouter, Depends, Request, Response

from fullstop.common import clock, signing
from fullstop.errors import Problem

from ..state import api_key, runtime_of
from .pages import form, page, redirect

router = APIRouter()
_COOKIE = "fullstop_session"
_SESSION_SECONDS = 7 * 86_400
_CROSS_SITE = "This request did not come from the dashboard. Reload the page and try again."


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(), expected.encode())


def _refuse_cross_site(request: Request) -> None:
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site not in (None, "same-origin", "none") or (
        not site and origin and origin.partition("://")[2] != request.headers.get("host")
    ):
        raise Problem(403, "cross_site", _CROSS_SITE)


async def require(request: Request) -> None:
    key, cookie = api_key(runtime_of(request)), request.cookies.get(_COOKIE, "")
    if not signing.verify(key, "session", cookie):
        raise Problem(401, "unauthorized", "Sign in.")
    request.state.csrf = signing.sign(key, f"csrf:{cookie}", 0)
    if request.method == "POST":
        _refuse_cross_site(request)
        if not _same((await form(request)).get("csrf", ""), request.state.csrf):
            raise Problem(403, "cross_site", _CROSS_SITE)


@router.get("/ui/sign-in")
async def sign_in_page(request: Request, token: str = "") -> Response:
    if signing.verify(api_key(runtime_of(request)), signing.SIGN_IN, token):
        return _signed_in(request)
    return page(request, "sign_in", error="That link has expired. Enter the API key." if token else None)


@router.post("/ui/sign-in")
async def sign_in(request: Request) -> Response:
    _refuse_cross_site(request)
    if _same((await form(request)).get("key", "").strip(), api_key(runtime_of(request))):
        return _signed_in(request)
    return page(request, "sign_in", 401, error="That is not this server's API key.")


def _signed_in(request: Request) -> Response:
    token = signing.sign(
        api_key(runtime_of(request)), "session", clock.now() // clock.SECOND + _SESSION_SECONDS
    )
    secure = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
    response = redirect("/")
    response.set_cookie(_COOKIE, token, _SESSION_SECONDS, httponly=True, samesite="lax", secure=secure)
    return response


@router.post("/ui/sign-out", dependencies=[Depends(require)])
async def sign_out(request: Request) -> Response:
    response = redirect("/ui/sign-in")
    response.delete_cookie(_COOKIE)
    return response
