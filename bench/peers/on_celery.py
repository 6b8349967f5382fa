from celery import Celery

from . import REDIS_URL, job

app = Celery(broker=REDIS_URL)
app.conf.update(task_ignore_result=True, worker_prefetch_multiplier=0)


@app.task
def generate(run_id):
    job.generate(run_id)


async def enqueue(run_id):
    generate.delay(run_id)
