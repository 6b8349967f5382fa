"""The scope that each request needs, in the API and the dashboard alike.

Reading needs `read`, and anything else needs `admin`. The only exceptions are listed here, so a new route is
closed by default.
"""

import re

from fullstop.store.tables.access import Scope

# Each pattern is matched against `METHOD /path`, and `*` is one part of the path. None needs no key.
_EXCEPTIONS: dict[Scope | None, tuple[str, ...]] = {
    None: (
        r"GET /(healthz|readyz|docs|openapi\.json|favicon\.ico|ui/static/.+)",
        "(GET|POST) /ui/sign-in",
        # These check their URL's signature.
        "GET /(images|inputs)/*",
        "(GET|OPTIONS) /status/*",
    ),
    Scope.READ: ("POST /ui/sign-out",),
    Scope.GENERATE: (
        "POST (/ui)?/rules/*/(generate|generate-batch|estimate|probe)",
        "POST /ui/catalogues(/*)?",
        "POST (/ui)?/(runs|runs/*|batches/*)/(cancel|resume)",
    ),
    Scope.ADMIN: ("GET (/ui)?/keys(/.+)?", "GET /ui/(new-rule|rules/*/edit)"),
}
# They end in `$`, as the router's do, so that the two agree about a path that ends in a line break.
_PATTERNS = [
    (scope, re.compile(f"(?:{'|'.join(patterns).replace('*', '[^/]+')})$", re.DOTALL))
    for scope, patterns in _EXCEPTIONS.items()
]
_RANKS: dict[Scope | None, int] = {scope: rank for rank, scope in enumerate([None, *Scope])}


def needed(method: str, path: str) -> Scope | None:
    method = "GET" if method == "HEAD" else method
    request = f"{method} {path}"
    for scope, pattern in _PATTERNS:
        if pattern.match(request):
            return scope
    return Scope.READ if method == "GET" else Scope.ADMIN


def includes(scope: Scope, other: Scope | None) -> bool:
    return _RANKS[scope] >= _RANKS[other]


def permits(scope: Scope, method: str, path: str) -> bool:
    return includes(scope, needed(method, path))
