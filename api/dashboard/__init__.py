"""The dashboard: pages rendered on the server, with no build step and nothing loaded from other hosts."""

from pathlib import Path

from fastapi import Depends, FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles

from fullstop.errors import Problem

from . import overview, rules, runs, session, usage
from .pages import page, redirect


def mount(app: FastAPI) -> None:
    app.include_router(session.router, include_in_schema=False)
    for module in (overview, rules, runs, usage):
        app.include_router(module.router, include_in_schema=False, dependencies=[Depends(session.require)])
    app.mount("/ui/static", StaticFiles(directory=Path(__file__).parent / "static"))


def owns(path: str) -> bool:
    return path == "/" or path.startswith("/ui/")


def problem_page(request: Request, problem: Problem) -> Response:
    if problem.status == 401:
        return redirect("/ui/sign-in")
    return page(request, "problem", problem.status, problem=problem.document())
