"""SQLite in WAL mode. Store functions run on threads, each with a connection of its own."""

import asyncio
import sqlite3
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import Connection, NullPool, create_engine

from fullstop.store.bulk import Write, for_sqlite
from fullstop.store.pools import WRITE, Pool
from fullstop.store.tx import Tx

T = TypeVar("T")
_TRANSIENT = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")


class Sqlite:
    def __init__(self, url: str) -> None:
        self._path = Path(url.partition(":///")[2].partition("?")[0])
        self._threads: dict[Pool, ThreadPoolExecutor] = {}
        self._local = threading.local()

    async def run(self, pool: Pool, work: Callable[[Tx], T]) -> T:
        return await self._on_thread(pool, lambda: self._perform(work, pool.writes))

    async def _on_thread(self, pool: Pool, work: Callable[[], T]) -> T:
        # SQLite has one writer. Taking turns on one thread is fair, and its busy handler is not.
        shared, size = (WRITE, 1) if pool.writes else (pool, pool.connections)
        threads = self._threads.get(shared) or self._threads.setdefault(shared, ThreadPoolExecutor(size))
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    def _perform(self, work: Callable[[Tx], T], writes: bool) -> T:
        if not hasattr(self._local, "connection"):
            self._local.connection = self._connect()
        with self._local.connection as connection:
            connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            return work(_SqliteTx(connection))

    async def erase_deleted(self) -> None:
        await self._on_thread(WRITE, self._erase_deleted)

    def _erase_deleted(self) -> None:
        """Old rows stay in free pages, in the unused parts of pages and in the log, until all are written anew."""
        with closing(self._connect()) as connection:
            connection.executescript("PRAGMA busy_timeout=15000; VACUUM")
            is_busy, _, _ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if is_busy:
            raise sqlite3.OperationalError("a long read keeps the log from being emptied")

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        connection = sqlite3.connect(self._path, timeout=3, isolation_level=None, cached_statements=500)
        connection.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA cache_size=-16000; PRAGMA threads=2"
        )
        return connection

    async def with_sqlalchemy(self, work: Callable[[Connection], T]) -> T:
        with create_engine("sqlite://", creator=self._connect, poolclass=NullPool).begin() as connection:
            connection.exec_driver_sql("PRAGMA busy_timeout=30000")
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            return work(connection)

    def is_transient(self, error: Exception) -> bool:
        return str(getattr(error, "sqlite_errorname", "")).startswith(_TRANSIENT)

    async def close(self) -> None:
        for threads in self._threads.values():
            threads.shutdown()


class _SqliteTx(Tx):
    postgres = False

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def _send(self, sql: str, values: list[Any]) -> Sequence[Any]:
        return self._connection.execute(sql, values).fetchall()

    def serialize(self, name: str) -> None:
        pass  # Every write here already waits for all others.

    def _write(self, write: Write, rows: Sequence[dict[str, Any]]) -> None:
        sql, names = for_sqlite(write)
        self._connection.executemany(sql, ([row[name] for name in names] for row in rows))
