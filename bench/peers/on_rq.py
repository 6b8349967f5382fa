import redis
import rq

from . import REDIS_URL, job

queue = rq.Queue(connection=redis.Redis.from_url(REDIS_URL))


def put(run_id):
    queue.enqueue(job.generate, run_id, result_ttl=0)


async def enqueue(run_id):
    put(run_id)
