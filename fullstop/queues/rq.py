"""The hand-over through RQ on Redis. Everything that knows RQ's internals is in this module.

RQ's own calls spend several round trips and most of a job's CPU budget on each job. Three scripts write the
same records for many jobs at once, so `rq info` and a stock `rq worker` see an ordinary queue.
"""

import asyncio
import json
import logging
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import orjson
import redis
import redis.asyncio
import rq
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from rq.results import Result
from rq.serializers import JSONSerializer
from rq.worker import BaseWorker, WorkerStatus

from fullstop.common import clock
from fullstop.common.group_commit import GroupCommit
from fullstop.queues import Job, TakenJob

log = logging.getLogger(__name__)
QUEUE_NAME = "fullstop"
JOB_FUNCTION = "fullstop.worker.generate"
FAILED_JOBS_KEPT = 1000
_FAILURE_TTL = 7 * 86_400
_HEARTBEAT_SECONDS = 5
_STARTED_TTL = 90
_TROUBLE = (redis.RedisError, OSError)

_PRELUDE = """
local queue, queues, started, failed, worker = unpack(KEYS)
local job_prefix, results_prefix, given = ARGV[1], ARGV[2], cjson.decode(ARGV[3])
"""
# A finished or failed job still holds its id, so its record goes first. No timeout, no retry, no result.
_ENQUEUE = f"""{_PRELUDE}
redis.call('SADD', queues, queue)
for _, job in ipairs(given) do
  local id, data, at = unpack(job)
  redis.call('DEL', job_prefix .. id, results_prefix .. id)
  redis.call('ZREM', failed, id)
  redis.call('HSET', job_prefix .. id, 'data', data, 'description', id, 'origin', '{QUEUE_NAME}',
    'status', 'queued', 'created_at', at, 'enqueued_at', at,
    'timeout', -1, 'result_ttl', 0, 'failure_ttl', {_FAILURE_TTL})
  redis.call('RPUSH', queue, id)
end
"""
_TAKE = f"""{_PRELUDE}
local taken = {{}}
for i, id in ipairs(given.ids or redis.call('LPOP', queue, given.count) or {{}}) do
  local token, status = given.token .. i, redis.call('HGET', job_prefix .. id, 'status')
  if status == 'queued' then
    redis.call('HSET', job_prefix .. id, 'status', 'started', 'token', token, 'worker_name', given.worker,
      'started_at', given.at, 'last_heartbeat', given.at)
    redis.call('ZADD', started, given.expires, id .. ':' .. token)
  end
  taken[i] = id .. ':' .. token
end
return table.concat(taken, ' ')
"""
# The marker clears before this runs, so the id may already belong to a newer job. The token tells.
_FINISH = f"""{_PRELUDE}
local failures = 0
for _, job in ipairs(given.jobs) do
  local id, token, result = unpack(job)
  redis.call('ZREM', started, id .. ':' .. token)
  if result then failures = failures + 1 end
  if redis.call('HGET', job_prefix .. id, 'token') == token then
    if result then
      redis.call('HSET', job_prefix .. id, 'status', 'failed', 'ended_at', given.at)
      redis.call('XADD', results_prefix .. id, 'MAXLEN', 1, '*', unpack(result))
      redis.call('EXPIRE', job_prefix .. id, {_FAILURE_TTL})
      redis.call('EXPIRE', results_prefix .. id, {_FAILURE_TTL})
      redis.call('ZADD', failed, given.expires, id)
    else
      redis.call('DEL', job_prefix .. id)
    end
  end
end
for _, id in ipairs(redis.call('ZRANGE', failed, 0, -{FAILED_JOBS_KEPT + 1})) do
  redis.call('ZREM', failed, id)
  if redis.call('HGET', job_prefix .. id, 'status') == 'failed' then
    redis.call('DEL', job_prefix .. id, results_prefix .. id)
  end
end
if redis.call('EXISTS', worker) == 1 then
  redis.call('HINCRBY', worker, 'successful_job_count', #given.jobs - failures)
  redis.call('HINCRBY', worker, 'failed_job_count', failures)
end
redis.call('PUBLISH', given.channel, given.runs)
"""


class ConcurrentWorker(BaseWorker):
    """RQ's record of a worker whose job bodies run as asyncio tasks."""

    def beat(self, executions: list[str]) -> None:
        if not self.connection.hexists(self.key, "birth"):  # At start, and after Redis lost its data.
            self.connection.delete(self.key)
            self.register_birth()  # type: ignore[no-untyped-call]
        with self.connection.pipeline() as pipeline:
            self.set_state(WorkerStatus.BUSY if executions else WorkerStatus.IDLE, pipeline)
            self.heartbeat(_STARTED_TTL, pipeline)
            if executions:
                expiry = dict.fromkeys(executions, int(time.time()) + _STARTED_TTL)
                pipeline.zadd(self.queues[0].started_job_registry.key, expiry, xx=True)
            pipeline.execute()
        if self.should_run_maintenance_tasks:
            self.clean_registries()  # type: ignore[no-untyped-call]


class RedisQueue:
    def __init__(self, url: str) -> None:
        # No retries: a repeated `take` would lose jobs until the next sweep.
        options: dict[str, Any] = {
            "socket_connect_timeout": 2,
            "socket_timeout": 10,
            "socket_keepalive": True,
        }
        self._redis = redis.asyncio.Redis.from_url(url, retry=Retry(NoBackoff(), 0), **options)
        self._queue = rq.Queue(QUEUE_NAME, redis.Redis.from_url(url, **options), serializer=JSONSerializer)
        self._name = f"fullstop-{clock.new_id()}"
        self._keys = [
            self._queue.key,
            self._queue.redis_queues_keys,
            self._queue.started_job_registry.key,
            self._queue.failed_job_registry.key,
            BaseWorker.redis_worker_namespace_prefix + self._name,
        ]
        self._channel = f"{self._queue.key}:ended"
        self._scripts = {source: self._redis.register_script(source) for source in (_ENQUEUE, _TAKE, _FINISH)}
        self._executions: set[str] = set()
        self._finish = GroupCommit(self._record_ends)
        self._down_since: float | None = None

    async def _script(self, source: str, given: Any) -> Any:
        args = [rq.job.Job.key_for(""), Result.get_key(""), orjson.dumps(given)]  # type: ignore[no-untyped-call]
        result = await self._scripts[source](self._keys, args)
        self._down_since = None
        return result

    def _note(self, error: BaseException) -> None:
        if self._down_since is None:
            fields = {
                "reason": str(error) or type(error).__name__,
                "fix": "check REDIS_URL; queued runs will wait",
            }
            log.warning("redis_unavailable", extra={"fields": fields})
        self._down_since = time.monotonic()

    async def enqueue(self, jobs: Sequence[Job]) -> None:
        if not jobs or (self._down_since and time.monotonic() - self._down_since < 1):
            return
        given = [[job.id, _data(job), clock.rfc3339(job.enqueued_at)] for job in jobs]
        try:
            async with asyncio.timeout(1):
                await self._script(_ENQUEUE, given)
        except _TROUBLE as error:
            self._note(error)

    async def oldest(self) -> int | None:
        try:
            async with asyncio.timeout(2), self._redis.pipeline(transaction=False) as pipeline:
                # Several, since an id that was enqueued twice carries its later time.
                for job_id in await self._redis.lrange(self._queue.key, 0, 9):
                    pipeline.hget(rq.job.Job.key_for(_text(job_id)), "enqueued_at")
                found = await pipeline.execute()
        except _TROUBLE as error:
            self._note(error)
            return None
        self._down_since = None
        times = [clock.from_datetime(rq.utils.utcparse(_text(text))) for text in found if text]
        # Entries of jobs that were taken out of turn have no record, and say nothing of what is behind them.
        return min(times, default=None if found else clock.now())

    async def take(self, count: int) -> list[TakenJob]:
        try:
            if not (jobs := await self._take({"count": count})):
                # Moving the head to the head takes nothing, and blocks until there is one.
                await self._redis.blmove(self._queue.key, self._queue.key, 5, "LEFT", "LEFT")
        except _TROUBLE as error:
            self._note(error)
            await asyncio.sleep(0.5)
            return []
        return jobs

    async def take_these(self, job_ids: list[str]) -> list[TakenJob]:
        try:
            return await self._take({"ids": job_ids})
        except _TROUBLE as error:
            self._note(error)
            return []

    async def _take(self, wanted: dict[str, Any]) -> list[TakenJob]:
        given = wanted | {"token": clock.new_id(), "worker": self._name} | _times(_STARTED_TTL)
        executions = (await self._script(_TAKE, given)).decode().split()
        self._executions.update(executions)
        return [TakenJob(*execution.rsplit(":", 1)) for execution in executions]

    def finish(self, job: TakenJob) -> None:
        self._executions.discard(f"{job.job_id}:{job.token}")
        self._finish(job)

    async def _record_ends(self, ended: list[TakenJob]) -> list[None]:
        jobs = [[d.job_id, d.token, *([self._failure(d.job_id, d.error)] if d.error else [])] for d in ended]
        runs = " ".join(job.run_id for job in ended if job.run_id)
        while True:
            try:
                await self._script(
                    _FINISH, {"jobs": jobs, "runs": runs, "channel": self._channel} | _times(_FAILURE_TTL)
                )
                return [None] * len(ended)
            except _TROUBLE as error:
                self._note(error)
                await asyncio.sleep(0.5)

    def _failure(self, job_id: str, error: BaseException) -> list[str]:
        text = "".join(traceback.format_exception(error))
        result = Result(
            job_id, Result.Type.FAILED, self._queue.connection, exc_string=text, worker_name=self._name
        )
        return [str(part) for pair in result.serialize().items() for part in pair]

    async def attend(self) -> None:
        worker: ConcurrentWorker | None = None
        try:
            while True:
                try:
                    worker = worker or await asyncio.to_thread(self._rq_worker)
                    await asyncio.to_thread(worker.beat, list(self._executions))
                except _TROUBLE as error:
                    self._note(error)
                await asyncio.sleep(_HEARTBEAT_SECONDS)
        finally:
            if worker and self._down_since is None:
                with suppress(*_TROUBLE):
                    await asyncio.to_thread(worker.register_death)

    def _rq_worker(self) -> ConcurrentWorker:
        return ConcurrentWorker([self._queue], self._name, serializer=JSONSerializer, maintenance_interval=60)

    async def listen(self, on_end: Callable[[str], None]) -> None:
        while True:
            try:
                async with self._redis.pubsub(ignore_subscribe_messages=True) as channel:
                    await channel.subscribe(self._channel)
                    while True:
                        if message := await channel.get_message(timeout=5):
                            for run_id in message["data"].decode().split():
                                on_end(run_id)
            except _TROUBLE as error:
                self._note(error)
                await asyncio.sleep(1)

    async def is_up(self) -> bool:
        await self.oldest()
        return self._down_since is None

    async def close(self) -> None:
        with suppress(*_TROUBLE):
            async with asyncio.timeout(2):
                await self._finish.idle()
                await self._redis.aclose()


def _data(job: Job) -> str:
    """What RQ's JSON serializer makes of a call. RQ reads it compressed or not."""
    return json.dumps([JOB_FUNCTION, None, [job.rule_id, job.key or None], {}])


def _times(ttl: int) -> dict[str, Any]:
    return {"at": clock.rfc3339(clock.now()), "expires": int(time.time()) + ttl}


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value
