"""The same one-call job on other queues, written as their users would write it.

Each module has `enqueue(run_id)` and says how its worker starts. They keep no results in Redis and run on
uvloop where they can, since both are faster than their defaults.
"""

import os

REDIS_URL = os.environ.get("REDIS_URL", "redis://127.0.0.1")
CONCURRENCY = int(os.environ.get("CONCURRENCY", 1))
# The worker's command, and the concurrencies to try with an instant provider and with a slow one.
PEERS = {
    "arq": ("python -m bench.peers.on_arq", (20, 100, 400), (1000, 2000)),
    "saq": ("python -m bench.peers.on_saq", (10, 30, 100), (1000, 2000)),
    "taskiq": (
        "taskiq worker bench.peers.on_taskiq:broker --workers 1 --max-async-tasks {n} --log-level WARNING",
        (10, 30, 100),
        (1000, 2000),
    ),
    "celery": (
        "celery -A bench.peers.on_celery worker -P threads -c {n} "
        "--without-gossip --without-mingle --without-heartbeat",
        (2, 8, 32),
        (500, 2000),
    ),
    "rq": ("rq worker -w rq.worker.SimpleWorker --quiet --url {redis}", (1,), (1,)),
}
