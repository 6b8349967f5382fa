"""One worker as it is really hosted: with its database across a network, and with photos and pictures."""

import statistics
import subprocess
import sys
import time
from contextlib import contextmanager

from fullstop.runs.request import RunRequest
from fullstop.runs.service import RunService
from tests.harness import free_port, ledger, servers, until

from .peers import PEERS, mix
from .rig import ROOT, STEP, family, fill_queue, heading, peak_megabytes, row, spread, stop
from .workers import _measure, peer_worker

# Celery and a stock RQ worker are far behind these in `instant` and `slow`.
FAST_PEERS = ("arq", "saq", "taskiq")
MIX_STEPS = {
    "text": STEP,
    "photo": STEP | {"images": ["{{ inputs.photo }}"]},
    "picture": STEP | {"kind": "image", "models": ["openai/gpt-image-1"]},
}


@contextmanager
def far_away(rig, app, round_trip):
    """Processes that start inside the block reach PostgreSQL through a proxy that delays each packet."""
    port, direct = free_port(), app.env["DATABASE_URL"]
    command = [
        sys.executable,
        "-m",
        "tests.harness.delay",
        str(port),
        str(rig.postgres.port),
        str(round_trip),
    ]
    proxy = subprocess.Popen(command, cwd=ROOT)
    try:
        until(lambda: servers.listens(port))
        app.env["DATABASE_URL"] = direct.replace(f":{rig.postgres.port}/", f":{port}/")
        yield
    finally:
        app.env["DATABASE_URL"] = direct
        stop(proxy)


def distant_sample(rig, name, concurrency, round_trip=0.002):
    with rig.stack() as app:
        if name in PEERS:
            with far_away(rig, app, round_trip), peer_worker(app, name, concurrency, jobs := 4500) as worker:
                sample = _measure(rig, app, [worker.pid], "run", 1, 0, concurrency, jobs)
        else:
            app.start(workers=0)
            app.rule(STEP, id="bench")
            stop(app.api)
            fill_queue(app, "bench", jobs := 25_000)
            with far_away(rig, app, round_trip):
                worker = app.start_worker(concurrency, wait=False)
                sample = _measure(rig, app, [worker.pid], "runs", 1e6, 0, concurrency, jobs)
    return sample.rate, sample.megabytes


def mixed_sample(rig, name, concurrency, jobs=1000, delay=2):
    with rig.stack(delay, "mix") as app:
        if name in PEERS:
            app.env["MIX"] = "1"
            if name == "saq":  # Once the queue is empty, each of its idle tasks blocks on a connection.
                app.env["REDIS_URL"] += f"?max_connections={2 * concurrency}"
            with peer_worker(app, name, concurrency, jobs) as worker:
                return _time_all(app, worker, "run", 1, jobs, delay)
        app.start(workers=0)
        for rule, step in MIX_STEPS.items():
            app.rule(step, id=rule)
        stop(app.api)
        ledger.with_runtime(app, lambda runtime: _fill_mix(runtime, jobs))
        return _time_all(app, app.start_worker(concurrency, wait=False), "runs", 1e6, jobs, delay)


async def _fill_mix(runtime, jobs):
    service = RunService(runtime)
    for number in range(jobs):
        rule_id, inputs = mix.job(number)
        request = RunRequest(*await runtime.rules.current(rule_id), f"sku-{number}")
        await service.admit_together([await service.preparer.prepare(request, inputs)])


def _time_all(app, worker, table, per_second, jobs, delay):
    """From the first call to the last job's end. A window would count the quick kinds and miss the slow."""
    ended = f"SELECT finished_at, status FROM {table} WHERE finished_at IS NOT NULL ORDER BY 1"

    def all_ended():
        # saq's first sweep can abort a few jobs that it has only just taken, and those never end.
        rows = app.sql(ended)
        gave_up = table == "run" and rows and time.time() - rows[-1]["finished_at"] > 30
        return (len(rows) == jobs or gave_up) and rows

    rows = until(all_ended, 900, every=0.5)
    assert {found["status"] for found in rows} == {"succeeded"}
    seconds = (rows[-1]["finished_at"] - rows[0]["finished_at"]) / per_second + delay
    return len(rows) / seconds, max(peak_megabytes(process.pid) for process in family(worker.pid))


def _compare(rig, title, sample, ours, theirs):
    """Each peer is tried at each concurrency, and the fastest of all is then run in turn with Fullstop."""
    tried = {(name, n): sample(rig, name, n) for name in FAST_PEERS for n in theirs}
    best = max(tried, key=lambda contender: tried[contender][0])
    samples = {("Fullstop", n): [] for n in ours} | {best: []}
    for _ in range(rig.repeats):
        for contender, found in samples.items():
            found.append(sample(rig, *contender))
    best_rate = statistics.median(rate for rate, _ in samples[best])
    heading(title, "worker", "jobs at once", "jobs/s", "of best peer", "peak MB")
    for (name, concurrency), found in samples.items():
        rates, megabytes = zip(*found, strict=True)
        ratio = statistics.median(rates) / best_rate
        row(name, f"{concurrency:,}", spread(rates), f"{ratio:.2f}x", f"{statistics.median(megabytes):.0f}")


def distant(rig):
    _compare(rig, "One worker, PostgreSQL 2 ms away, instant provider", distant_sample, (200,), (30, 100))


def mixed(rig):
    title = "One worker, 70% text, 20% photo input, 10% picture output, 2 s calls"
    _compare(rig, title, mixed_sample, (200, 1000), (200, 1000))
