"""The database, and what happens when it does not answer. Store functions are plain functions of a `Tx`."""

import asyncio
import logging
import math
import sqlite3
import time
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from sqlalchemy import Connection

from fullstop.errors import Problem
from fullstop.settings import Settings
from fullstop.store.pools import READ, REPORT, WRITE, Pool
from fullstop.store.postgres import Postgres
from fullstop.store.sqlite import Sqlite
from fullstop.store.tx import Tx

log = logging.getLogger(__name__)
T = TypeVar("T")
Args = TypeVarTuple("Args")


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
        self._driver = Sqlite(url) if url.startswith("sqlite") else Postgres(url, settings.lease_seconds)
        # When contact was last found broken, by the monotonic clock.
        self.failed_at = time.monotonic()
        self._warned_at = -math.inf

    async def read(self, work: Callable[[Tx, *Args], T], *args: *Args) -> T:
        return await self.run(READ, work, *args)

    async def report(self, work: Callable[[Tx, *Args], T], *args: *Args) -> T:
        return await self.run(REPORT, work, *args)

    async def write(self, work: Callable[[Tx, *Args], T], *args: *Args) -> T:
        return await self.run(WRITE, work, *args)

    async def run(
        self, pool: Pool, work: Callable[[Tx, *Args], T], *args: *Args, retry_forever: bool = False
    ) -> T:
        """Run `work` in a transaction, again if the connection fails, so it must be safe to replay.

        With `retry_forever` it outwaits an outage. Otherwise it raises `Unavailable` after three quick tries.
        """
        tries, started = 0, time.monotonic()

        def attempt(tx: Tx) -> T:
            tx.replay = tries > 0
            return work(tx, *args)

        while True:
            try:
                return await self._driver.run(pool, attempt)
            except Exception as error:
                if not self._driver.is_transient(error):
                    raise
                self.failed_at = time.monotonic()
                tries += 1
                gives_up = tries == 3 or self.failed_at - started > 2
                if gives_up and self.failed_at - self._warned_at > 10:
                    self._warned_at = self.failed_at
                    log.warning(
                        "database_unavailable", extra={"fields": {"reason": Unavailable.reason_of(error)}}
                    )
                if gives_up and not retry_forever:
                    raise Unavailable(error) from None
            await asyncio.sleep(min(0.05 * (tries - 1), 0.5))

    async def erase_deleted(self) -> None:
        """Leave no deleted data in SQLite's files. PostgreSQL's files are its operator's to vacuum."""
        if isinstance(self._driver, Sqlite):
            try:
                await self._driver.erase_deleted()
            except sqlite3.OperationalError as error:
                detail = f"SQLite's files may still hold what was pruned ({error}). Prune again."
                raise Problem(503, "database_unavailable", detail) from None

    async def with_sqlalchemy(self, work: Callable[[Connection], T]) -> T:
        """For Alembic: a transaction that no other change of the schema overlaps."""
        return await self._driver.with_sqlalchemy(work)

    async def close(self) -> None:
        await self._driver.close()
