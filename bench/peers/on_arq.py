import asyncio

import arq
import uvloop
from arq.connections import RedisSettings

from . import CONCURRENCY, REDIS_URL, job

_pools = []


async def generate(_, run_id):
    await job.generate_async(run_id)


async def enqueue(run_id):
    if not _pools:
        _pools.append(await arq.create_pool(RedisSettings.from_dsn(REDIS_URL)))
    await _pools[0].enqueue_job("generate", run_id)


if __name__ == "__main__":
    asyncio.set_event_loop(uvloop.new_event_loop())
    redis = RedisSettings.from_dsn(REDIS_URL)
    arq.Worker([generate], redis_settings=redis, max_jobs=CONCURRENCY, poll_delay=0.005, keep_result=0).run()
