"""PostgreSQL, through asyncpg. Store functions run on the event loop, in a greenlet that awaits for them."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import asyncpg
from sqlalchemy import Connection, NullPool, Text, bindparam, func, select
from sqlalchemy.dialects.postgresql.asyncpg import PGDialect_asyncpg
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.util import await_, greenlet_spawn

from fullstop.errors import Problem
from fullstop.store.bulk import Write, array_name, array_value, for_postgres
from fullstop.store.pools import REPORT, Pool
from fullstop.store.postgres_url import connect_arguments
from fullstop.store.tx import Tx

T = TypeVar("T")
# Connection trouble, a refused login, deadlock, lack of room, a lock or a database that is not available, shutdown,
# I/O, a read-only standby, a frozen session.
_TRANSIENT_STATES = ("08", "28", "3D", "40", "53", "55", "57", "58", "25006", "25P03")
_ADVISORY_LOCK = select(func.pg_advisory_xact_lock(func.hashtext(bindparam("name", type_=Text))))
_FOR_REPORTS = {"plan_cache_mode": "force_custom_plan", "work_mem": "'64MB'"}
# All other statements find rows by key. A plan made while a table was empty would go on scanning it.
_FOR_KEYS = {
    **dict.fromkeys(("enable_seqscan", "enable_hashjoin", "enable_mergejoin", "enable_bitmapscan"), "off"),
    "plan_cache_mode": "force_generic_plan",
}
_BEGIN_WRITE = "BEGIN ISOLATION LEVEL READ COMMITTED"
# Planning again takes a few milliseconds, so this keeps its cost under 1%.
_REPLAN_SECONDS = 1


class _Direct(asyncpg.Connection):
    """A connection that drops its plans after each second of work.

    A plan that was made for a table of ten rows may read all of it. PostgreSQL keeps that plan until it next
    analyses the table, which can be a minute after 100,000 more have come.
    """

    _busy_seconds = 0.0

    def count_work(self, seconds: float) -> None:
        self._busy_seconds += seconds

    async def drop_old_plans(self) -> None:
        if self._busy_seconds > _REPLAN_SECONDS:
            self._busy_seconds = 0
            await self.execute("DISCARD PLANS")


class _Connections(NamedTuple):
    pool: Any
    begin: str = ""  # Empty for work that needs no transaction.


class Postgres:
    def __init__(self, url: str, lease_seconds: float) -> None:
        self._url = url
        self._frozen_ms = int(1000 * min(max(lease_seconds / 2, 2), 10))
        self._is_pooled: bool | None = None
        self._pools: dict[Pool, _Connections] = {}

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        return connect_arguments(self._url)

    async def run(self, pool: Pool, work: Callable[[Tx], T]) -> T:
        async with asyncio.timeout(pool.seconds):
            connections = self._pools.get(pool) or await self._open(pool)
            async with connections.pool.acquire() as connection:
                try:
                    return await self._perform(connection, connections, work)
                except BaseException as error:
                    # Hanging up rolls back too, and does not wait on a server that may be frozen.
                    if connections.begin or not isinstance(error, Problem):
                        with suppress(asyncpg.InterfaceError):
                            connection.terminate()
                    raise

    async def _perform(self, connection: Any, connections: _Connections, work: Callable[[Tx], T]) -> T:
        def perform() -> T:
            return _PostgresTx(connection).perform(work, connections)

        if self._is_pooled:
            return await greenlet_spawn(perform)
        await connection.drop_old_plans()
        began = time.monotonic()
        result = await greenlet_spawn(perform)
        connection.count_work(time.monotonic() - began)
        return result

    async def _open(self, pool: Pool) -> _Connections:
        if self._is_pooled is None:
            self._is_pooled = await self._find_pooler()
        # A frozen process must not keep its locks.
        settings = {"idle_in_transaction_session_timeout": str(self._frozen_ms), "jit": "off"}
        if self._is_pooled:
            connections = await self._through_a_pooler(pool, settings)
        else:
            connections = await self._direct(pool, settings)
        return self._pools.setdefault(pool, connections)

    async def _find_pooler(self) -> bool:
        """A pooler gives its clients a process id of its own."""
        connection = await self._connect()
        try:
            return bool(connection.get_server_pid() != await connection.fetchval("SELECT pg_backend_pid()"))
        finally:
            await connection.close()

    async def _direct(self, pool: Pool, settings: dict[str, str]) -> _Connections:
        settings = settings | (_FOR_REPORTS if pool is REPORT else _FOR_KEYS)

        async def set_up(connection: Any) -> None:
            await connection.execute("; ".join(f"SET {name} = {value}" for name, value in settings.items()))

        opened = await self._create_pool(
            pool, init=set_up, statement_cache_size=500, connection_class=_Direct
        )
        return _Connections(opened, _BEGIN_WRITE if pool.writes else "")

    async def _through_a_pooler(self, pool: Pool, settings: dict[str, str]) -> _Connections:
        """Other clients get the same sessions, so no setting or named statement may outlast a transaction.

        Each statement is then planned for its values and for the tables as they are, and needs no planner setting.
        """
        opened = await self._create_pool(pool, init=_leave_jit_alone, statement_cache_size=0)
        if not pool.writes and pool is not REPORT:
            return _Connections(opened)
        settings = settings | (_FOR_REPORTS if pool is REPORT else {})
        begin = "; ".join(
            [_BEGIN_WRITE, *(f"SET LOCAL {name} = {value}" for name, value in settings.items())]
        )
        return _Connections(opened, begin)

    async def _create_pool(self, pool: Pool, **options: Any) -> Any:
        async def keep_as_it_is(_: Any) -> None:
            pass

        return await asyncpg.create_pool(
            min_size=0, max_size=pool.connections, reset=keep_as_it_is, **self._arguments, **options
        )

    async def _connect(self) -> Any:
        connection = await asyncpg.connect(statement_cache_size=0, **self._arguments)
        await _leave_jit_alone(connection)
        return connection

    async def with_sqlalchemy(self, work: Callable[[Connection], T]) -> T:
        engine = create_async_engine(
            "postgresql+asyncpg://",
            creator=self._connect_for_sqlalchemy,
            poolclass=NullPool,
        )
        async with engine.begin() as connection:
            await connection.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext('fullstop.schema'))")
            return await connection.run_sync(work)

    def _connect_for_sqlalchemy(self) -> Any:
        # Unnamed statements leave nothing behind on a pooler's session.
        return PGDialect_asyncpg.import_dbapi().connect(  # type: ignore[no-untyped-call]
            async_creator_fn=self._connect,
            prepared_statement_cache_size=0,
            prepared_statement_name_func=lambda: "",
        )

    def is_transient(self, error: Exception) -> bool:
        if isinstance(error, asyncpg.InterfaceError):
            return "closed" in str(error) or "released" in str(error)
        lost = isinstance(error, OSError | asyncpg.InternalClientError)
        return lost or str(getattr(error, "sqlstate", "")).startswith(_TRANSIENT_STATES)

    async def close(self) -> None:
        for connections, _ in self._pools.values():
            try:
                await asyncio.wait_for(connections.close(), 1)
            except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError):
                connections.terminate()


async def _leave_jit_alone(connection: Any) -> None:
    """asyncpg would set `jit` for the whole session when it first meets a type, and has no option against it."""
    connection._server_caps = connection._server_caps._replace(jit=False)


class _PostgresTx(Tx):
    """Writes wait for the next read or the commit, and then travel as one statement, each column an array."""

    postgres = True

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._writes: list[Write] = []
        self._arrays: dict[str, list[Any] | str] = {}

    def perform(self, work: Callable[[Tx], T], connections: _Connections) -> T:
        if not connections.begin:
            return work(self)
        await_(self._connection.execute(connections.begin))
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
            values = array_value(write.table.c[name], [row[name] for row in rows])
            self._arrays[array_name(len(self._writes), name)] = values
        self._writes.append(write)

    def _flush(self) -> None:
        if self._writes:
            statement, arrays = for_postgres(tuple(self._writes)), self._arrays
            self._writes, self._arrays = [], {}
            await_(self._connection.execute(statement.sql, *statement.values(arrays)))
