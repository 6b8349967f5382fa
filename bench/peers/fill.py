"""Makes the peers' tables and fills a queue: `python -m bench.peers.fill PEER COUNT`."""

import asyncio
import os
import sys
import time
from importlib import import_module

from sqlalchemy import insert

from . import job, mix


async def main(peer, count):
    job.Table.metadata.create_all(job.engine())
    run = {
        "rule_id": "bench",
        "inputs": {"product": "a gold cup"},
        "status": "queued",
        "generating_at": time.time(),
    }
    with job.engine().begin() as connection:
        connection.execute(insert(job.Rule), {"id": "bench", "prompt": "Write a caption for {product}."})
        if os.environ.get("MIX"):
            for i in range(count):
                rule, inputs = mix.job(i)
                connection.execute(
                    insert(job.Run), run | {"key": f"sku-{i}", "rule_id": rule, "inputs": inputs}
                )
        elif count:
            connection.execute(insert(job.Run), [run | {"key": f"sku-{i}"} for i in range(count)])
    enqueue = import_module(f".on_{peer}", __package__).enqueue
    for run_id in range(1, count + 1):
        await enqueue(run_id)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2])))
