import saq
import uvloop

from . import CONCURRENCY, REDIS_URL, job

queue = saq.Queue.from_url(REDIS_URL)


async def generate(_, *, run_id):
    await job.generate_async(run_id)


async def enqueue(run_id):
    await queue.enqueue("generate", run_id=run_id, timeout=600, ttl=-1)


async def main():
    await saq.Worker(queue, [generate], concurrency=CONCURRENCY).start()


if __name__ == "__main__":
    uvloop.run(main())
