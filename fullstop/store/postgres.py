"""PostgreSQL, through asyncpg. Store functions run on the event loop, in a greenlet that awaits for them."""

import asyncio
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from itertools import count
from typing import Any, TypeVar

import asyncpg
from sqlalchemy import Connection, NullPool
from sqlalchemy.dialects import postgresql
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.util import await_, greenlet_spawn

from fullstop.errors import Problem
from fullstop.store.pools import REPORT, Pool
from fullstop.store.tx import Tx, Write, numbered, table_named

T = TypeVar("T")
# Connection trouble, deadlock, lack of room, shutdown, I/O, a read-only standby, a frozen session.
_TRANSIENT_STATES = ("08", "40", "53", "57", "58", "25006", "25P03")
_NOW = "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000000 AS BIGINT)"
_FOR_REPORTS = "SET plan_cache_mode = force_custom_plan; SET work_mem = '64MB'"
# All other statements find rows by key. A plan made while a table was empty would go on scanning it.
_FOR_KEYS = (
    "SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off;"
    " SET enable_bitmapscan = off; SET plan_cache_mode = force_generic_plan"
)


class Postgres:
    def __init__(self, url: str, lease_seconds: float) -> None:
        # asyncpg reads libpq's URLs itself, sslmode included, but would pass this one on as a setting.
        url = re.sub(r"(?<=[?&])channel_binding=\w+&?", "", url).rstrip("?&")
        self._dsn = re.sub(r"^[\w+]+", "postgresql", url)
        self._frozen_ms = int(1000 * min(max(lease_seconds / 2, 2), 10))
        self._pools: dict[Pool, Any] = {}

    async def run(self, pool: Pool, work: Callable[[Tx], T]) -> T:
        connections = self._pools.get(pool) or await self._open(pool)
        async with asyncio.timeout(pool.seconds), connections.acquire() as connection:
            try:
                return await greenlet_spawn(_PostgresTx(connection).perform, work, pool.writes)
            except BaseException as error:
                # Hanging up rolls back too, and does not wait on a server that may be frozen.
                if pool.writes or not isinstance(error, Problem):
                    with suppress(asyncpg.InterfaceError):
                        connection.terminate()
                raise

    async def _open(self, pool: Pool) -> Any:
        async def set_up(connection: Any) -> None:
            # A frozen process must not keep its locks.
            shared = f"SET jit = off; SET idle_in_transaction_session_timeout = {self._frozen_ms}"
            await connection.execute(f"{shared}; {_FOR_REPORTS if pool is REPORT else _FOR_KEYS}")

        async def keep_settings(_: Any) -> None:
            pass

        connections = await asyncpg.create_pool(
            self._dsn,
            min_size=0,
            max_size=pool.connections,
            init=set_up,
            reset=keep_settings,
            timeout=5,
            statement_cache_size=500,
        )
        return self._pools.setdefault(pool, connections)

    async def with_sqlalchemy(self, work: Callable[[Connection], T]) -> T:
        engine = create_async_engine(
            "postgresql+asyncpg://",
            async_creator=lambda: asyncpg.connect(self._dsn, timeout=5),
            poolclass=NullPool,
        )
        async with engine.begin() as connection:
            await connection.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext('fullstop.schema'))")
            return await connection.run_sync(work)

    def is_transient(self, error: Exception) -> bool:
        if isinstance(error, asyncpg.InterfaceError):
            return "closed" in str(error) or "released" in str(error)
        lost = isinstance(error, OSError | asyncpg.InternalClientError)
        return lost or str(getattr(error, "sqlstate", "")).startswith(_TRANSIENT_STATES)

    async def close(self) -> None:
        for connections in self._pools.values():
            try:
                await asyncio.wait_for(connections.close(), 1)
            except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError):
                connections.terminate()


class _PostgresTx(Tx):
    """Writes wait for the next read or the commit, and then travel as one statement, each column an array."""

    postgres = True

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._writes: list[Write] = []
        self._arrays: list[Sequence[Any]] = []

    def perform(self, work: Callable[[Tx], T], writes: bool) -> T:
        if not writes:
            return work(self)
        await_(self._connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED"))
        result = work(self)
        self._flush()
        await_(self._connection.execute("COMMIT"))
        return result

    def run(self, sql: str, /, **params: Any) -> Sequence[Any]:
        self._flush()
        statement, names = _prepare(sql)
        rows: list[Any] = await_(self._connection.fetch(statement, *[params[name] for name in names]))
        return rows

    def serialize(self, name: str) -> None:
        self.run("SELECT pg_advisory_xact_lock(hashtext(:name))", name=f"fullstop.{name}")

    def write(self, write: Write, rows: list[tuple[Any, ...]]) -> None:
        # The parts of one statement do not see one another's changes.
        if any(earlier.table == write.table for earlier in self._writes):
            self._flush()
        self._writes.append(write)
        self._arrays += zip(*rows, strict=True)

    def _flush(self) -> None:
        if self._writes:
            sql, arrays = _combined(tuple(self._writes)), self._arrays
            self._writes, self._arrays = [], []
            await_(self._connection.execute(sql, *arrays))


@lru_cache(maxsize=2048)
def _prepare(sql: str) -> tuple[str, list[str]]:
    return numbered(sql.replace("DATABASE_NOW", _NOW), "$")


@cache
def _combined(writes: tuple[Write, ...]) -> str:
    dialect = postgresql.dialect()  # type: ignore[no-untyped-call]
    parts, numbers = [], count(1)
    for write in writes:
        types = (table_named(write.table).c[name].type.compile(dialect).split()[0] for name in write.columns)
        arrays = ", ".join(f"${next(numbers)}::{kind}[]" for kind in types)
        given = f"unnest({arrays}) AS given({', '.join(write.columns)})"
        parts.append(write.sql([f"given.{name}" for name in write.columns], given))
    # Counting the parts one after another makes them run, and so take their locks, in the order written.
    steps = [f"w{i} AS ({part} RETURNING 1)" for i, part in enumerate(parts)]
    return f"WITH {', '.join(steps)} SELECT " + ", ".join(
        f"(SELECT count(*) FROM w{i})" for i in range(len(parts))
    )
