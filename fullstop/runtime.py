"""What the parts of one server process share."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fullstop.errors import ConfigError
from fullstop.queues import Queue
from fullstop.queues.local import LocalQueue
from fullstop.rules.registry import RuleRegistry
from fullstop.settings import Settings
from fullstop.store import schema, shared_secrets
from fullstop.store.blobs import BlobStore
from fullstop.store.database import Database, Unavailable

T = TypeVar("T")


class Runtime:
    def __init__(self, settings: Settings, has_worker: bool = False) -> None:
        self.settings = settings
        self.database = Database(settings)
        self.blobs = BlobStore(self.database, settings)
        self.rules = RuleRegistry(self.database, settings)
        self.queue: Queue = LocalQueue(has_worker)
        if settings.redis_url:
            from fullstop.queues.rq import RedisQueue

            self.queue = RedisQueue(settings.redis_url.get_secret_value())
        self.link_secret = ""
        # Setting one of these makes this process's sweep look at once.
        self.batch_has_room = asyncio.Event()
        self.line_may_move = asyncio.Event()
        # True while the sweep knows of runs that wait in a line.
        self.has_waiting_runs = False

    async def start(self, migrate: bool = False) -> None:
        try:
            if migrate:
                await self.database.with_sqlalchemy(schema.migrate)
            elif await self.database.with_sqlalchemy(schema.is_behind):
                raise ConfigError("The database's schema is not up to date. Run `fullstop migrate`.")
            self.link_secret = await self.database.write(shared_secrets.get_or_make, shared_secrets.LINKS)
            self.queue.installation = await self.database.read(shared_secrets.installation_id)
        except ConfigError:
            raise
        except Exception as error:
            reason = Unavailable.reason_of(error)
            raise ConfigError(f"DATABASE_URL: the database cannot be used: {reason}") from None
        await self.rules.learn_reasoners()

    async def close(self) -> None:
        await self.queue.close()
        await self.database.close()


async def once(settings: Settings, work: Callable[[Runtime], Awaitable[T]], migrate: bool = False) -> T:
    """Do one piece of work against the database, with no server around it."""
    runtime = Runtime(settings)
    try:
        await runtime.start(migrate)
        return await work(runtime)
    finally:
        await runtime.close()
