"""PostgreSQL, through asyncpg. Store functions run on the event loop, in a greenlet that awaits for them."""

import asyncio
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import asyncpg
from sqlalchemy import Connection, NullPool, Text, bindparam, func, select
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.util import await_, greenlet_spawn

from fullstop.errors import Problem
from fullstop.store.bulk import Write, array_name, for_postgres
from fullstop.store.pools import REPORT, Pool
from fullstop.store.tx import Tx

T = TypeVar("T")
# Connection trouble, deadlock, lack of room, shutdown, I/O, a read-only standby, a frozen session.
_TRANSIENT_STATES = ("08", "40", "53", "57", "58", "25006", "25P03")
_ADVISORY_LOCK = select(func.pg_advisory_xact_lock(func.hashtext(bindparam("name", type_=Text))))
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
        self._arrays: dict[str, list[Any]] = {}

    def perform(self, work: Callable[[Tx], T], writes: bool) -> T:
        if not writes:
            return work(self)
        await_(self._connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED"))
        result = work(self)
        self._flush()
        await_(self._connection.execute("COMMIT"))
        return result

    def _send(self, sql: str, values: list[Any]) -> Sequence[Any]:
        self._flush()
        rows: list[Any] = await_(self._connection.fetch(sql, *values))
        return rows

    def serialize(self, name: str) -> None:
        self.execute(_ADVISORY_LOCK, name=f"fullstop.{name}")

    def _write(self, write: Write, rows: Sequence[dict[str, Any]]) -> None:
        # The parts of one statement do not see one another's changes.
        if any(earlier.table is write.table for earlier in self._writes):
            self._flush()
        for name in write.columns:
            self._arrays[array_name(len(self._writes), name)] = [row[name] for row in rows]
        self._writes.append(write)

    def _flush(self) -> None:
        if self._writes:
            statement, arrays = for_postgres(tuple(self._writes)), self._arrays
            self._writes, self._arrays = [], {}
            await_(self._connection.execute(statement.sql, *statement.values(arrays)))
