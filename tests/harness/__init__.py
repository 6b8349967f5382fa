"""Real servers and processes for the tests and the benchmarks. Only the provider is simulated."""

import socket
import time


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, seconds=20, every=0.02):
    """Wait for a condition to hold, and give what it returned."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(every)
    return found
