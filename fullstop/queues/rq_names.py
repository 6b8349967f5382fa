"""Which RQ queue an installation uses, so that several can share one Redis.

The first to come gets the plain name, which the documented `rq worker` command serves, and keeps it while any
of its processes lives. Any other puts its own id in the names of its queue and its jobs.
"""

from typing import Any, NamedTuple

import redis
import rq
from rq.serializers import JSONSerializer

QUEUE_NAME = "fullstop"
OWNER_KEY = f"{QUEUE_NAME}:owner"
OWNER_SECONDS = 20
# Gives 1 if the plain name is this installation's.
CLAIM = """
local owner = redis.call('GET', KEYS[1])
if owner and owner ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])
return 1
"""


class Names(NamedTuple):
    queue: rq.Queue
    job_suffix: str
    keys: list[Any]  # The queue, the set of queues, the started jobs, the failed jobs and the worker.

    @classmethod
    def of(cls, connection: redis.Redis, suffix: str, worker_key: str) -> "Names":
        queue = rq.Queue(QUEUE_NAME + suffix, connection, serializer=JSONSerializer)
        registries = (queue.started_job_registry.key, queue.failed_job_registry.key)
        return cls(queue, suffix, [queue.key, queue.redis_queues_keys, *registries, worker_key])
