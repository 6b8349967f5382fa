"""Sending webhooks, signed per Standard Webhooks. A delivery only reads its run, so it cannot repeat one."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from functools import cached_property

import httpx
import orjson
from httpx_aiohttp import HttpxAiohttpClient
from standardwebhooks import Webhook

from fullstop import views
from fullstop.common import clock
from fullstop.common.background import attempt
from fullstop.common.group_commit import GroupCommit
from fullstop.runtime import Runtime
from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx

log = logging.getLogger(__name__)
# Seconds between tries: a little over three days in all.
BACKOFF = (2, 5, 15, 60, 300, 1800, 7200, 18_000, 36_000, 72_000, 72_000, 72_000)
_TIMEOUT_SECONDS = 15
_AT_ONCE = 100


class Webhooks:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._sending: set[asyncio.Task[None]] = set()
        self._record = GroupCommit[Row, None](lambda results: runtime.database.write(_record, results))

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
        while runs := await self._runtime.database.write(_take, _AT_ONCE - len(self._sending), hold):
            for run in runs:
                task = asyncio.create_task(attempt(lambda run=run: self._send(run, signer)))  # type: ignore[misc]
                self._sending.add(task)
                task.add_done_callback(self._sending.discard)
            if len(self._sending) >= _AT_ONCE:
                await asyncio.wait(self._sending, return_when=asyncio.FIRST_COMPLETED)

    async def _send(self, run: Row, signer: Webhook) -> None:
        data = views.run(run, views.Links(self._runtime.settings.url, self._runtime.image_secret))
        body = orjson.dumps({"type": f"run.{run['status']}", "timestamp": data["finished_at"], "data": data})
        message_id, now = f"msg_{run['id']}", datetime.now(UTC)
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": signer.sign(message_id, now, body.decode()),
        }
        try:
            # aiohttp refuses a URL that holds the same credentials as the header made from them.
            url = httpx.URL(run["webhook"])
            auth = (url.username, url.password) if url.userinfo else None
            url = url.copy_with(userinfo=b"")
            request = self._client.stream("POST", url, content=body, headers=headers, auth=auth)
            async with asyncio.timeout(_TIMEOUT_SECONDS), request as response:
                failure = None if response.is_success else f"HTTP {response.status_code}"
        except Exception as error:
            failure = type(error).__name__  # Its message could hold a token from the URL.
        result = {"run_id": run["id"], "attempts": run["attempts"] + 1, "due_at": None}
        if failure:
            if run["attempts"] < len(BACKOFF):
                result["due_at"] = clock.now() + BACKOFF[run["attempts"]] * clock.SECOND
            fields = {"run_id": run["id"], "reason": failure, "next_try_at": clock.rfc3339(result["due_at"])}
            log.warning("webhook_failed", extra={"fields": fields})
        await self._record(result)


def _take(tx: Tx, count: int, hold: int) -> list[Row]:
    now = clock.now()
    sql = "SELECT * FROM deliveries WHERE due_at <= :now ORDER BY due_at LIMIT :count FOR UPDATE SKIP LOCKED"
    deliveries = tx.text_rows(sql, now=now, count=count)
    tx.text_update("deliveries", (delivery | {"due_at": now + hold} for delivery in deliveries))
    runs = tx.text_fetch("runs", (delivery["run_id"] for delivery in deliveries))
    return [runs[delivery["run_id"]] | {"attempts": delivery["attempts"]} for delivery in deliveries]


def _record(tx: Tx, results: list[Row]) -> list[None]:
    tx.text_update("deliveries", (result for result in results if result["due_at"]))
    tx.text_delete("deliveries", ({"run_id": result["run_id"]} for result in results if not result["due_at"]))
    return [None] * len(results)
