"""The demo command."""

from typing import Annotated

import typer

from fullstop.cli.processes import Host, Port


def demo(
    host: Host = "127.0.0.1",
    port: Port = None,
    once: Annotated[bool, typer.Option("--once", help="Print the tour and exit.")] = False,
) -> None:
    """Serve example rules on a simulated provider. Nothing is paid for."""
    from fullstop import process
    from fullstop.cli.tour import run_demo

    process.run(run_demo(host, port, once))
