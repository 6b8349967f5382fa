from taskiq_redis import ListQueueBroker

from . import REDIS_URL, job

broker = ListQueueBroker(REDIS_URL)


@broker.task
async def generate(run_id: int):
    await job.generate_async(run_id)


async def enqueue(run_id):
    await generate.kiq(run_id)
