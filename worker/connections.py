"""Telling a request that never left from one that may have arrived."""

import aiohttp
import httpx

from .completion import Completion


def note_failure(completion: Completion, error: Exception, url: httpx.URL, started: bool = True) -> None:
    # httpx.ConnectError is also raised when the server read the whole request and hung up.
    cause = error if isinstance(error, aiohttp.ClientError) else error.__cause__ or error
    host = url.netloc.decode()
    if isinstance(cause, aiohttp.ClientHttpProxyError):
        why = f"the proxy answered {cause.status}; check HTTPS_PROXY"
        completion.break_off("unsent", f"no connection to {host} ({why})")
    elif not started or isinstance(cause, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        why = getattr(cause, "strerror", "") or type(cause).__name__
        completion.break_off("unsent", f"no connection to {host} ({why})")
    else:
        completion.break_off("lost", f"the connection to {host} broke ({type(cause).__name__})")
