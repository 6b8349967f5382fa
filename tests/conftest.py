"""Behaviour tests take `app` or `start`, and so run in both modes from one source."""

import signal
from contextlib import ExitStack, closing

import pytest

from .harness import servers
from .harness.provider import Provider
from .harness.simulator import Simulator
from .harness.stack import Stack

# A shell starts background jobs with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

MODES = ["serve", "procfile"]
procfile_only = pytest.mark.parametrize("mode", ["procfile"], indirect=True, scope="session")
serve_only = pytest.mark.parametrize("mode", ["serve"], indirect=True, scope="session")


@pytest.fixture(scope="session", params=MODES)
def mode(request):
    return request.param


@pytest.fixture(scope="session")
def provider():
    return Provider()


@pytest.fixture(scope="session")
def postgres():
    with closing(servers.Postgres()) as server:
        yield server


def _stack(cleanup, mode, folder, provider, postgres, database_url=None, **options):
    redis = None
    if mode == "procfile":
        redis = cleanup.enter_context(closing(servers.Redis()))
        database_url = database_url or postgres.new_database()
    return cleanup.enter_context(closing(Stack(folder, provider.url, database_url, redis, **options)))


@pytest.fixture(scope="session")
def _shared(tmp_path_factory, provider, postgres):
    stacks = {}
    with ExitStack() as cleanup:

        def get(mode):
            if mode not in stacks:
                stacks[mode] = _stack(
                    cleanup, mode, tmp_path_factory.mktemp(mode), provider, postgres
                ).start()
            return stacks[mode]

        yield get


@pytest.fixture
def app(mode, _shared):
    """A running service that tests share. Each test makes its own rules."""
    stack = _shared(mode)
    logged = stack.logs().count('"traceback"')
    yield stack
    assert stack.logs().count('"traceback"') == logged, stack.logs()[-4000:]


@pytest.fixture
def build(mode, tmp_path, provider, postgres):
    """Makes a service of the test's own, not yet started."""
    with ExitStack() as cleanup:
        yield lambda **options: _stack(cleanup, mode, tmp_path, provider, postgres, **options)


@pytest.fixture
def start(build):
    """Starts a service of the test's own, with a short lease."""

    def start(workers=1, concurrency=None, env=None, **options):
        return build(env={"FULLSTOP_LEASE_SECONDS": 2} | (env or {}), **options).start(workers, concurrency)

    return start


@pytest.fixture
def simulator():
    with closing(Simulator()) as simulator:
        yield simulator


@pytest.fixture
def simulated(start, simulator):
    """Starts a service of the test's own, on the simulated provider."""
    stacks = []

    def simulated(env=None, **options):
        stacks.append(start(env=simulator.environment() | (env or {}), **options))
        return stacks[-1]

    yield simulated
    for stack in stacks:
        assert '"traceback"' not in stack.logs(), stack.logs()[-4000:]
