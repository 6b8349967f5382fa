"""Sending webhooks, signed per Standard Webhooks. A delivery only reads its run, so it cannot repeat one."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import NamedTuple

import httpx
import orjson
from httpx_aiohttp import HttpxAiohttpClient
from sqlalchemy import bindparam, func, select
from sqlmodel import col
from standardwebhooks import Webhook

from fullstop.common import clock
from fullstop.common.background import attempt
from fullstop.common.group_commit import GroupCommit
from fullstop.runs import reading, views
from fullstop.runs.reading import RunRecord
from fullstop.runtime import Runtime
from fullstop.store.rows import columns_of
from fullstop.store.sql import LIMIT
from fullstop.store.tables.runs import Deliveries, Delivery
from fullstop.store.tx import Tx

log = logging.getLogger(__name__)
# Seconds between tries: a little over three days in all.
BACKOFF = (2, 5, 15, 60, 300, 1800, 7200, 18_000, 36_000, 72_000, 72_000, 72_000)
_TIMEOUT_SECONDS = 15
_AT_ONCE = 100
NEXT_DUE = select(func.min(col(Deliveries.due_at))).scalar_subquery()
_DUE = (
    select(*columns_of(Delivery))
    .where(col(Deliveries.due_at) <= bindparam("now"))
    .order_by(col(Deliveries.due_at))
    .limit(LIMIT)
    .with_for_update(skip_locked=True)
)


class _Try(NamedTuple):
    run_id: str
    attempts: int
    again_at: int | None  # None if it was accepted, or is given up.


class Webhooks:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._sending: set[asyncio.Task[None]] = set()
        self._record = GroupCommit[_Try, None](lambda results: runtime.database.write(_record, results))

    @cached_property
    def _client(self) -> httpx.AsyncClient:
        return HttpxAiohttpClient(timeout=None, follow_redirects=False)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            if self._sending:
                await asyncio.wait(self._sending, timeout=2)
            if "_client" in vars(self):
                await self._client.aclose()

    async def send_due(self) -> None:
        if (secret := self._runtime.settings.webhook_secret) is None:
            return  # Left for a process that has the secret.
        signer = Webhook(secret.get_secret_value())
        # Hidden from other senders for this long, and due again if this process dies.
        hold = int((_TIMEOUT_SECONDS + 1) * clock.SECOND)
        while taken := await self._runtime.database.write(_take, _AT_ONCE - len(self._sending), hold):
            for delivery, record in taken:
                task = asyncio.create_task(attempt(partial(self._send, delivery, record, signer)))
                self._sending.add(task)
                task.add_done_callback(self._sending.discard)
            if len(self._sending) >= _AT_ONCE:
                await asyncio.wait(self._sending, return_when=asyncio.FIRST_COMPLETED)

    async def _send(self, delivery: Delivery, record: RunRecord, signer: Webhook) -> None:
        runtime, run = self._runtime, record.run
        data = await views.run(record, runtime.blobs, views.Links(runtime.settings.url, runtime.link_secret))
        body = orjson.dumps({"type": f"run.{run.status}", "timestamp": data["finished_at"], "data": data})
        message_id, now = f"msg_{run.id}", datetime.now(UTC)
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": signer.sign(message_id, now, body.decode()),
        }
        failure = await self._post(run.webhook or "", body, headers)
        due_at = None
        if failure:
            if delivery.attempts < len(BACKOFF):
                due_at = clock.now() + BACKOFF[delivery.attempts] * clock.SECOND
            fields = {"run_id": run.id, "reason": failure, "next_try_at": clock.rfc3339(due_at)}
            log.warning("webhook_failed", extra={"fields": fields})
        await self._record(_Try(run.id, delivery.attempts + 1, due_at))

    async def _post(self, address: str, body: bytes, headers: dict[str, str]) -> str | None:
        """Gives the reason if it was not accepted."""
        try:
            # aiohttp refuses a URL that holds the same credentials as the header made from them.
            url = httpx.URL(address)
            auth = (url.username, url.password) if url.userinfo else None
            request = self._client.stream(
                "POST", url.copy_with(userinfo=b""), content=body, headers=headers, auth=auth
            )
            async with asyncio.timeout(_TIMEOUT_SECONDS), request as response:
                return None if response.is_success else f"HTTP {response.status_code}"
        except Exception as error:
            return type(error).__name__  # Its message could hold a token from the URL.


def _take(tx: Tx, count: int, hold: int) -> list[tuple[Delivery, RunRecord]]:
    now = clock.now()
    deliveries = tx.load(Delivery, _DUE, now=now, limit=count)
    for delivery in deliveries:
        delivery.due_at = now + hold
    tx.update(deliveries)
    records = reading.by_id(tx, [delivery.run_id for delivery in deliveries])
    return [(delivery, records[delivery.run_id]) for delivery in deliveries]


def _record(tx: Tx, tries: list[_Try]) -> list[None]:
    tx.update(Delivery(run_id=t.run_id, attempts=t.attempts, due_at=t.again_at) for t in tries if t.again_at)
    tx.delete(Delivery, (t.run_id for t in tries if not t.again_at))
    return [None] * len(tries)
