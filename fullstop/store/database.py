"""Connections, and what happens when they fail.

Store functions are plain functions of a `Tx`. They run on the event loop for PostgreSQL, through asyncpg,
and on a thread for SQLite.
"""

import asyncio
import logging
import re
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

import asyncpg
from sqlalchemy import Connection, Engine, create_engine, event, exc
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from fullstop.errors import Problem
from fullstop.settings import Settings
from fullstop.store.tx import Tx

log = logging.getLogger(__name__)
T = TypeVar("T")
Args = TypeVarTuple("Args")
# Connection trouble, deadlock, lack of room, shutdown, I/O, a read-only standby, a frozen session.
_PASSING_STATES = ("08", "40", "53", "57", "58", "25006", "25P03")
_PASSING_SQLITE = ("BUSY", "LOCKED", "FULL", "IOERR", "CANTOPEN")


@dataclass(frozen=True)
class Lane:
    """Kinds of work that never wait for one another's connections."""

    name: str
    connections: int
    seconds: float
    writes: bool


READ = Lane("read", 3, 10, writes=False)
WRITE = Lane("write", 5, 20, writes=True)
REPORT = Lane("report", 2, 600, writes=False)
LEASE = Lane("lease", 1, 5, writes=True)
FOLD = Lane("fold", 1, 600, writes=True)
MIGRATE = Lane("migrate", 1, 86_400, writes=True)


class Unavailable(Problem):
    def __init__(self, cause: BaseException) -> None:
        super().__init__(503, "database_unavailable", "The database is not answering. Try again shortly.")
        self.reason: str = self.reason_of(cause)

    @staticmethod
    def reason_of(error: BaseException) -> str:
        if isinstance(error, Unavailable):
            return error.reason
        return str(getattr(error, "orig", None) or error) or type(error).__name__


class Database:
    def __init__(self, settings: Settings) -> None:
        url = settings.database_url.get_secret_value()
        self._driver = _Sqlite(url) if url.startswith("sqlite") else _Postgres(url, settings.lease_seconds)
        # When contact was last found broken, by the monotonic clock.
        self.failed_at = time.monotonic()

    async def read(self, work: Callable[[Tx, *Args], T], *args: *Args) -> T:
        return await self.run(READ, work, *args)

    async def report(self, work: Callable[[Tx, *Args], T], *args: *Args) -> T:
        return await self.run(REPORT, work, *args)

    async def write(self, work: Callable[[Tx, *Args], T], *args: *Args) -> T:
        return await self.run(WRITE, work, *args)

    async def run(self, lane: Lane, work: Callable[[Tx, *Args], T], *args: *Args, patient: bool = False) -> T:
        """Run `work` in a transaction, again if the connection fails, so it must be safe to replay.

        Patient work outwaits an outage. Other work raises `Unavailable` after three quick tries.
        """
        tries, started = 0, time.monotonic()
        while True:
            try:
                return await self._driver.run(lane, lambda c: work(Tx(c, tries > 0), *args))  # noqa: B023
            except Exception as error:
                if not _is_passing(error):
                    raise
                self.failed_at = time.monotonic()
                tries += 1
                if not patient and (tries == 3 or self.failed_at - started > 2):
                    raise Unavailable(error) from None
                if tries == 3:
                    log.warning(
                        "database_unavailable", extra={"fields": {"reason": Unavailable.reason_of(error)}}
                    )
            await asyncio.sleep(min(0.05 * (tries - 1), 0.5))

    async def close(self) -> None:
        await self._driver.close()


def _is_passing(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, OSError | exc.TimeoutError) or getattr(error, "connection_invalidated", False):
            return True
        if isinstance(error, asyncpg.InterfaceError) and "closed" in str(error):
            return True
        if str(getattr(error, "sqlstate", "")).startswith(_PASSING_STATES):
            return True
        if str(getattr(error, "sqlite_errorname", "")).removeprefix("SQLITE_").startswith(_PASSING_SQLITE):
            return True
        error = error.__cause__
    return False


class _Postgres:
    def __init__(self, url: str, lease_seconds: float) -> None:
        # asyncpg reads libpq's URLs itself, sslmode included, but would pass this one on as a setting.
        url = re.sub(r"(?<=[?&])channel_binding=\w+&?", "", url).rstrip("?&")
        self._dsn = re.sub(r"^[\w+]+", "postgresql", url)
        self._frozen_ms = int(1000 * min(max(lease_seconds / 2, 2), 10))
        self._engines: dict[Lane, AsyncEngine] = {}

    async def run(self, lane: Lane, work: Callable[[Connection], T]) -> T:
        engine = self._engines.get(lane) or self._engines.setdefault(lane, self._engine(lane))
        async with asyncio.timeout(lane.seconds), engine.connect() as connection:
            result = await connection.run_sync(work)
            if lane.writes:
                await connection.commit()
            return result

    def _engine(self, lane: Lane) -> AsyncEngine:
        # A frozen process must not keep its locks.
        setup = f"SET jit = off; SET idle_in_transaction_session_timeout = {self._frozen_ms};"
        if lane is REPORT:
            setup += "SET plan_cache_mode = force_custom_plan; SET work_mem = '64MB'"
        elif lane is not MIGRATE:
            # These statements find rows by key. A plan made while a table was empty would go on scanning it.
            setup += "SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off;"
            setup += "SET enable_bitmapscan = off; SET plan_cache_mode = force_generic_plan"

        async def connect() -> Any:
            connection = await asyncpg.connect(self._dsn, timeout=5)
            await connection.execute(setup)
            return connection

        return create_async_engine(
            "postgresql+asyncpg://",
            async_creator=connect,
            pool_size=lane.connections,
            max_overflow=0,
            pool_use_lifo=True,
            isolation_level="READ COMMITTED" if lane.writes else "AUTOCOMMIT",
            hide_parameters=True,
        )

    async def close(self) -> None:
        for engine in self._engines.values():
            await engine.dispose()


class _Sqlite:
    def __init__(self, url: str) -> None:
        self._path = Path(url.partition(":///")[2].partition("?")[0])
        self._lanes: dict[Lane, tuple[Engine, ThreadPoolExecutor]] = {}

    async def run(self, lane: Lane, work: Callable[[Connection], T]) -> T:
        # SQLite has one writer. Taking turns on one thread is fair, and its busy handler is not.
        lane = WRITE if lane.writes else lane
        engine, threads = self._lanes.get(lane) or self._lanes.setdefault(lane, self._open(lane))

        def transact() -> T:
            with engine.begin() as connection:
                return work(connection)

        return await asyncio.get_running_loop().run_in_executor(threads, transact)

    def _open(self, lane: Lane) -> tuple[Engine, ThreadPoolExecutor]:
        def connect() -> sqlite3.Connection:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            connection = sqlite3.connect(self._path, timeout=3, isolation_level=None, check_same_thread=False)
            connection.executescript(
                "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA cache_size=-16000"
            )
            return connection

        engine = create_engine(f"sqlite:///{self._path}", creator=connect, hide_parameters=True)
        if lane.writes:
            event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN IMMEDIATE"))
        return engine, ThreadPoolExecutor(1 if lane.writes else lane.connections, f"sqlite-{lane.name}")

    async def close(self) -> None:
        for engine, threads in self._lanes.values():
            threads.shutdown()
            engine.dispose()
