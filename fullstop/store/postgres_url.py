"""Database URLs as hosts hand them out, which carry options for libpq, Prisma, JDBC or the host itself."""

import re
import ssl
from typing import Any
from urllib.parse import parse_qsl, urlencode

# asyncpg sends any option that it does not know to the server, which refuses it. So only these are kept.
_FOR_ASYNCPG = {
    *("host", "port", "dbname", "database", "user", "password", "passfile", "service"),
    *("sslmode", "sslcert", "sslkey", "sslrootcert", "sslcrl", "sslpassword", "sslnegotiation"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version", "target_session_attrs", "krbsrvname", "gsslib"),
}
_FOR_THE_SERVER = {
    *("options", "application_name", "search_path", "role"),
    *("statement_timeout", "lock_timeout", "synchronous_commit"),
}
_SSL_MODES = {"true": "require", "1": "require", "no-verify": "require", "false": "disable", "0": "disable"}
_CONNECT_SECONDS = 5


def connect_arguments(url: str) -> dict[str, Any]:
    """For `asyncpg.connect`."""
    address, _, query = url.partition("?")
    given = dict(parse_qsl(query))
    options = {name: value for name, value in given.items() if name in _FOR_ASYNCPG | _FOR_THE_SERVER}
    if mode := given.get("sslmode") or given.get("ssl"):
        options["sslmode"] = _SSL_MODES.get(mode.lower(), mode)
    if (schema := given.get("schema") or given.get("currentSchema")) and schema != "public":
        options.setdefault("search_path", '"{}"'.format(schema.replace('"', '""')))
    seconds = given.get("connect_timeout", "")
    arguments: dict[str, Any] = {"timeout": (seconds.isdecimal() and int(seconds)) or _CONNECT_SECONDS}
    if given.get("sslrootcert") == "system" or (
        given.get("sslaccept") == "strict" and "sslrootcert" not in given
    ):
        arguments["ssl"] = _system_trust(options)
    dsn = re.sub(r"^[\w+]+", "postgresql", address)
    return arguments | {"dsn": f"{dsn}?{urlencode(options)}" if options else dsn}


def _system_trust(options: dict[str, str]) -> ssl.SSLContext:
    """As in libpq, the system's authorities go with a check of the host's name."""
    context = ssl.create_default_context()
    if "sslcert" in options:
        context.load_cert_chain(options["sslcert"], options.get("sslkey"), options.get("sslpassword"))
    return context
