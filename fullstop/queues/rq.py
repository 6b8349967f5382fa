"""The hand-over through RQ on Redis. Everything that knows RQ's internals is here or in `rq_names`.

RQ's own calls spend several round trips and most of a job's CPU budget on each job. Three scripts write the
same records for many jobs at once, so `rq info` and a stock `rq worker` see an ordinary queue.
"""

import asyncio
import json
import logging
import math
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
from fullstop.queues.rq_names import CLAIM, OWNER_KEY, OWNER_SECONDS, Names

log = logging.getLogger(__name__)
JOB_FUNCTION = "fullstop.worker.generate"
FAILED_JOBS_KEPT = 1000
_FAILURE_TTL = 7 * 86_400
_HEARTBEAT_SECONDS = 5
_STARTED_TTL = 90
_CLAIM_SECONDS = 2
_TROUBLE = (redis.RedisError, OSError)
_CLUSTER_ERRORS = (
    redis.exceptions.ClusterCrossSlotError,
    redis.exceptions.ClusterError,
    redis.exceptions.AskError,
)

_PRELUDE = """
local queue, queues, started, failed, worker = unpack(KEYS)
local job_prefix, results_prefix, given = ARGV[1], ARGV[2], cjson.decode(ARGV[3])
"""
# A finished or failed job still holds its id, so its record goes first. No timeout, no retry, no result.
_ENQUEUE = f"""{_PRELUDE}
redis.call('SADD', queues, queue)
for _, job in ipairs(given.jobs) do
  local id, data, at = unpack(job)
  redis.call('DEL', job_prefix .. id, results_prefix .. id)
  redis.call('ZREM', failed, id)
  redis.call('HSET', job_prefix .. id, 'data', data, 'description', id, 'origin', given.queue,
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
        self._blocking = redis.Redis.from_url(url, **options)
        self._name = f"fullstop-{clock.new_id()}"
        self.installation = ""
        self._names = self._names_with("")
        self._claimed_at = -math.inf
        # All installations share it, since run ids do not collide.
        self._channel = f"{self._names.queue.key}:ended"
        self._scripts = {
            source: self._redis.register_script(source) for source in (CLAIM, _ENQUEUE, _TAKE, _FINISH)
        }
        self._executions: set[str] = set()
        self._finish = GroupCommit(self._record_ends)
        self._down_since: float | None = None

    def _names_with(self, suffix: str) -> Names:
        return Names.of(self._blocking, suffix, BaseWorker.redis_worker_namespace_prefix + self._name)

    async def _current_names(self) -> Names:
        """When they change, the sweep enqueues again what was left under the old ones."""
        if self.installation and time.monotonic() - self._claimed_at > _CLAIM_SECONDS:
            is_owner = await self._run(CLAIM, [OWNER_KEY], [self.installation, OWNER_SECONDS])
            self._claimed_at = time.monotonic()
            if (suffix := "" if is_owner else f"-{self.installation}") != self._names.job_suffix:
                self._names = self._names_with(suffix)
                log.info("queue_chosen", extra={"fields": {"queue": self._names.queue.name}})
        return self._names

    async def _script(self, source: str, names: Names, given: Any) -> Any:
        args = [rq.job.Job.key_for(""), Result.get_key(""), orjson.dumps(given)]  # type: ignore[no-untyped-call]
        result = await self._run(source, names.keys, args)
        self._down_since = None
        return result

    async def _run(self, source: str, keys: list[Any], args: list[Any]) -> Any:
        try:
            return await self._scripts[source](keys, args)
        except redis.ReadOnlyError:
            # After a failover the address leads to the new primary, and only a new connection gets there.
            await self._redis.connection_pool.disconnect(inuse_connections=False)
            raise

    def _note(self, error: BaseException) -> None:
        if self._down_since is None:
            fields = {"reason": _explain(error), "effect": "queued runs will wait"}
            log.warning("redis_unavailable", extra={"fields": fields})
        self._down_since = time.monotonic()

    async def enqueue(self, jobs: Sequence[Job]) -> None:
        if not jobs or (self._down_since and time.monotonic() - self._down_since < 1):
            return
        try:
            async with asyncio.timeout(1):
                await self._enqueue(jobs)
        except _TROUBLE as error:
            self._note(error)

    async def _enqueue(self, jobs: Sequence[Job]) -> None:
        names = await self._current_names()
        listed = [[job.id + names.job_suffix, _data(job), clock.rfc3339(job.enqueued_at)] for job in jobs]
        await self._script(_ENQUEUE, names, {"jobs": listed, "queue": names.queue.name})

    async def oldest(self) -> int | None:
        try:
            async with asyncio.timeout(2), self._redis.pipeline(transaction=False) as pipeline:
                await self._enqueue([])  # A server that only answers reads would seem to have lost every job.
                # Several, since an id that was enqueued twice carries its later time.
                for job_id in await self._redis.lrange(self._names.queue.key, 0, 9):
                    pipeline.hget(rq.job.Job.key_for(_text(job_id)), "enqueued_at")
                found = await pipeline.execute()
        except _TROUBLE as error:
            self._note(error)
            return None
        times = [clock.from_datetime(rq.utils.utcparse(_text(text))) for text in found if text]
        # Entries of jobs that were taken out of turn have no record, and say nothing of what is behind them.
        return min(times, default=None if found else clock.now())

    async def take(self, count: int) -> list[TakenJob]:
        try:
            if not (jobs := await self._take(count, None)):
                # Moving the head to the head takes nothing, and blocks until there is one.
                await self._redis.blmove(key := self._names.queue.key, key, 5, "LEFT", "LEFT")
        except _TROUBLE as error:
            self._note(error)
            await asyncio.sleep(0.5)
            return []
        return jobs

    async def take_these(self, job_ids: list[str]) -> list[TakenJob]:
        try:
            return await self._take(len(job_ids), job_ids)
        except _TROUBLE as error:
            self._note(error)
            return []

    async def _take(self, count: int, job_ids: list[str] | None) -> list[TakenJob]:
        names = await self._current_names()
        given = {"count": count, "token": clock.new_id(), "worker": self._name} | _times(_STARTED_TTL)
        if job_ids is not None:
            given["ids"] = [job_id + names.job_suffix for job_id in job_ids]
        executions = (await self._script(_TAKE, names, given)).decode().split()
        self._executions.update(executions)
        pairs = (execution.rsplit(":", 1) for execution in executions)
        return [TakenJob(job_id.removesuffix(names.job_suffix), token) for job_id, token in pairs]

    def finish(self, job: TakenJob) -> None:
        self._executions.discard(f"{job.job_id}{self._names.job_suffix}:{job.token}")
        self._finish(job)

    async def _record_ends(self, ended: list[TakenJob]) -> list[None]:
        names = self._names
        jobs = [
            [
                job.job_id + names.job_suffix,
                job.token,
                *([self._failure(job.job_id, job.error)] if job.error else []),
            ]
            for job in ended
        ]
        given = {
            "jobs": jobs,
            "runs": " ".join(job.run_id for job in ended if job.run_id),
            "channel": self._channel,
        }
        while True:
            try:
                await self._script(_FINISH, names, given | _times(_FAILURE_TTL))
                return [None] * len(ended)
            except _TROUBLE as error:
                self._note(error)
                await asyncio.sleep(0.5)

    def _failure(self, job_id: str, error: BaseException) -> list[str]:
        text = "".join(traceback.format_exception(error))
        result = Result(job_id, Result.Type.FAILED, self._blocking, exc_string=text, worker_name=self._name)
        return [str(part) for pair in result.serialize().items() for part in pair]

    async def forget(self, job_ids: list[str]) -> str | None:
        """A job that is still running loses its token with its record, so its end writes no new one."""
        try:
            async with asyncio.timeout(10), self._redis.pipeline() as pipeline:
                names = await self._current_names()
                for job_id in (job_id + names.job_suffix for job_id in job_ids):
                    pipeline.delete(rq.job.Job.key_for(job_id), Result.get_key(job_id))  # type: ignore[no-untyped-call]
                    pipeline.zrem(names.queue.failed_job_registry.key, job_id)
                await pipeline.execute()
        except _TROUBLE as error:
            return _explain(error)
        return None

    async def attend(self) -> None:
        worker: ConcurrentWorker | None = None
        try:
            while True:
                try:
                    if worker and worker.queues != [(await self._current_names()).queue]:
                        await asyncio.to_thread(worker.register_death)
                        await self._redis.delete(worker.key)
                        worker = None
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
        return ConcurrentWorker(
            [self._names.queue], self._name, serializer=JSONSerializer, maintenance_interval=60
        )

    async def listen(self, on_end: Callable[[str], None]) -> None:
        while True:
            try:
                async with self._redis.pubsub(ignore_subscribe_messages=True) as channel:
                    await channel.subscribe(self._channel)
                    while True:
                        await self._current_names()  # An idle API keeps its queue's name too.
                        if message := await channel.get_message(timeout=5):
                            for run_id in message["data"].decode().split():
                                on_end(run_id)
            except _TROUBLE as error:
                self._note(error)
                await asyncio.sleep(1)

    async def trouble(self) -> str | None:
        """Enqueuing no jobs meets every refusal that a job would."""
        try:
            async with asyncio.timeout(2):
                await self._enqueue([])
        except _TROUBLE as error:
            self._note(error)
            return _explain(error)
        return None

    async def close(self) -> None:
        with suppress(*_TROUBLE):
            async with asyncio.timeout(2):
                await self._finish.idle()
                await self._redis.aclose()


def _explain(error: BaseException) -> str:
    if isinstance(error, redis.ReadOnlyError):
        return "it is a read-only replica; give REDIS_URL the address of the primary"
    # Older versions of redis-py leave these errors untyped.
    is_cluster = str(error).startswith(("CROSSSLOT", "MOVED", "CLUSTERDOWN")) or "cluster mode" in str(error)
    if is_cluster or isinstance(error, _CLUSTER_ERRORS):
        return "it is a Redis Cluster, which RQ cannot use; give REDIS_URL a server with cluster mode off"
    if isinstance(error, redis.OutOfMemoryError):
        return "it is out of memory; raise its maxmemory"
    return f"{str(error).rstrip('.') or 'it does not answer'}; check REDIS_URL"


def _data(job: Job) -> str:
    """What RQ's JSON serializer makes of a call. RQ reads it compressed or not."""
    return json.dumps([JOB_FUNCTION, None, [job.rule_id, job.key or None], {}])


def _times(ttl: int) -> dict[str, Any]:
    return {"at": clock.rfc3339(clock.now()), "expires": int(time.time()) + ttl}


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value
