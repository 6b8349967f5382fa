"""Serving the app inside a process that handles its own signals."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn

from fullstop.errors import ConfigError
from fullstop.runs.service import RunService
from fullstop.runtime import Runtime

from .app import create_app
from .bounded_memory import BoundedMemory


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@asynccontextmanager
async def listening(runtime: Runtime, host: str, port: int) -> AsyncIterator[str]:
    """Gives the URL at which the API answers."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise ConfigError(
            f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port."
        ) from None
    port = listener.getsockname()[1]
    service = RunService(runtime)
    app = create_app(service)
    # No access log: URLs carry signed tokens. Connections outlast the idle time of common load balancers.
    config = uvicorn.Config(
        BoundedMemory(app),
        log_config=None,
        access_log=False,
        lifespan="off",
        proxy_headers=False,  # `scheme_of` reads the one that matters.
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=5,
        ws="none",
    )
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    async with service.waiters.running(), app.state.keys.running():
        try:
            while not server.started and not serving.done():
                await asyncio.sleep(0.005)
            shown = "127.0.0.1" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
            yield f"http://{shown}:{port}"
        finally:
            service.waiters.release_all()
            server.should_exit = True
            await serving
