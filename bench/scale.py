"""Does size matter? A long history, a million usage rows, and a long-lived worker."""

import random
import time

import psutil

from fullstop import sweep
from fullstop.common import clock
from fullstop.ledger.fold import fold_all
from fullstop.runs.claim import claim
from fullstop.store.deltas import Deltas
from fullstop.store.tables.ledger import Call
from tests.harness import ledger, until

from .rig import INPUTS, STEP, fill_queue, heading, milliseconds, peak_megabytes, row, stop

MILLION = 1_000_000


def _copies(app, table, count, where, **changes):
    """Insert copies of one row, with `n` from 1 to `count` for the expressions in `changes`."""
    (sample,) = app.sql(f"SELECT * FROM {table} WHERE {where} LIMIT 1")
    values = ", ".join(changes.get(name, f"sample.{name}") for name in sample)
    source = (
        f"generate_series(1::bigint, {count}) AS n, (SELECT * FROM {table} WHERE {where} LIMIT 1) AS sample"
    )
    app.sql(f"INSERT INTO {table} ({', '.join(sample)}) SELECT {values} FROM {source}")


def _timings(app, tag):
    keys = (f"{tag}-{i}" for i in range(10**6))
    path, jobs = "/rules/bench/generate", []
    found = {
        "admit": milliseconds(lambda: jobs.append(app.post(path, {"key": next(keys), "inputs": INPUTS})), 200)
    }

    async def inside(runtime):
        async def timed(work):
            times = []
            for job in jobs[:100]:
                began = time.perf_counter()
                await work(job["job_id"])
                times.append((time.perf_counter() - began) * 1000)
            return sorted(times)[50]

        checker = sweep.Sweep(runtime)

        async def look(_):
            await checker.check()
            await runtime.queue.oldest()

        return {
            "claim": await timed(lambda job: runtime.database.write(claim, [(job, "t")], "w")),
            "sweep": await timed(look),
        }

    found |= ledger.with_runtime(app, inside)
    for job in jobs:
        app.post(f"/runs/{job['id']}/cancel")
    for name, url in {
        "status": f"/rules/bench/status?key={tag}-1",
        "list runs": "/runs?limit=20",
        "list a rule's runs": "/runs?rule=bench&limit=20",
        "list cancelled runs": "/runs?status=cancelled&limit=20",
        "list calls": "/usage/calls?limit=20",
        "list rules": "/rules?limit=1",
    }.items():
        found[name] = milliseconds(lambda url=url: app.http.get(url).raise_for_status(), 100)
    return found


def history(rig):
    heading(
        "1 million past runs, 100,000 queued, 10,000 scheduled rules",
        "operation",
        "empty, ms",
        "full, ms",
        "ratio",
    )
    with rig.stack(env={"FULLSTOP_LEASE_SECONDS": 600}) as app:
        app.start().rule(STEP, id="bench", inputs=INPUTS, schedule="0 9 1 7 *")
        for i in range(20):
            app.run("bench", key=f"seed-{i}")
        stop(app.workers[0])
        empty = _timings(app, "a")
        old_id = "lpad(to_hex(1700000000000000 + n * 1000000), 14, '0') || '000000000000'"
        _copies(
            app,
            "runs",
            MILLION,
            "status = 'succeeded'",
            id=old_id,
            key="'old-' || n",
            job_id="'keyed-' || md5(n::text)",
        )
        _copies(app, "steps", MILLION, "TRUE", run_id=old_id, fingerprint="md5(n::text)")
        _copies(app, "calls", MILLION, "TRUE", id=old_id, run_id=old_id)
        _copies(app, "rules", 10_000, "TRUE", id="'rule-' || n", position=old_id)
        fill_queue(app, "bench", 100_000)
        app.sql("VACUUM ANALYZE")
        app.sql("CHECKPOINT")
        for name, full in _timings(app, "b").items():
            row(name, f"{empty[name]:.2f}", f"{full:.2f}", f"{full / empty[name]:.2f}x")


def _usage(count, seed):
    """30 days of calls: 10 rules of 2 steps and 2 models, 4 outcomes, and 1,000 customers."""
    dice, start = random.Random(seed), clock.now() - 30 * clock.DAY
    outcomes = ["ok"] * 17 + ["truncated", "empty", "unknown"]
    for i in range(count):
        rule = dice.randrange(10)
        arm = (f"rule-{rule}", dice.choice(["caption", "title"]), f"model-{(rule + dice.randrange(2)) % 5}")
        yield ledger.call(
            dice,
            start + i * 30 * clock.DAY // count,
            *arm,
            dice.choice(outcomes),
            {"customer": f"c{dice.randrange(1000)}"},
        )


def _write_usage(app, calls, with_rows=True):
    """Without rows, only the sums are kept: enough for the questions that read no row."""

    async def write(runtime):
        while chunk := [call for _, call in zip(range(20_000), calls, strict=False)]:
            await runtime.database.write(ledger.write_calls if with_rows else tally, chunk)
            await fold_all(runtime.database)

    def tally(tx, chunk):
        deltas = Deltas()
        for call in chunk:
            deltas.count(Call.model_construct(**call | {"labels": "{}"}), 1)
        deltas.append(tx)

    ledger.with_runtime(app, write)


QUESTIONS = (
    "by=tag,model",
    "by=day&tz=Asia/Kolkata",
    "by=hour&tz=Asia/Kolkata",
    "by=rule,step,outcome,provider,model&since=20d",
    "by=day,model&tz=Asia/Kathmandu",
    "by=day,rule,model&tz=Asia/Kolkata",
    "by=hour,model",
    "by=day,rule,tag,model",
    "by=day,rule,tag,model&tz=Asia/Kolkata",
    "by=hour,rule,tag,model",
    "by=label.customer",
    "by=label.customer&since=20d&tz=Asia/Kolkata",
    "by=label.customer&rule=rule-1",
    "by=label.customer,day&tz=Asia/Kolkata",
    "by=label.customer,model",
)
PAGES = ("/", "/ui/usage", "/ui/rules", "/ui/runs", "/metrics", "/usage/headroom", "/usage/ranking")


def _ask(app, questions):
    urls = {
        question: question if question in PAGES else f"/usage/rollups?{question}" for question in questions
    }
    return {
        question: milliseconds(lambda url=url: app.http.get(url).raise_for_status(), 5)
        for question, url in urls.items()
    }


def rollups(rig):
    for sqlite in (False, True):
        with rig.stack(sqlite=sqlite) as app:
            app.start(workers=0).http.post("/ui/sign-in", data={"key": app.env["FULLSTOP_API_KEY"]})
            _write_usage(app, _usage(MILLION, 1))
            if not sqlite:
                app.sql("VACUUM ANALYZE")
            one = _ask(app, QUESTIONS + PAGES)
            items = {q: len(app.http.get(f"/usage/rollups?{q}").json()["items"]) for q in QUESTIONS}
            began, before = time.perf_counter(), peak_megabytes(app.api.pid)
            with app.http.stream("GET", "/usage/calls?format=csv") as response:
                lines = sum(chunk.count(b"\n") for chunk in response.iter_bytes())
            seconds, rise = time.perf_counter() - began, peak_megabytes(app.api.pid) - before
            export = f"{lines - 1:,} rows exported in {seconds:.0f} s; peak memory rose by {rise:.0f} MB."
            _write_usage(app, _usage(9 * MILLION, 2), with_rows=False)
            if not sqlite:
                app.sql("VACUUM ANALYZE")
            ten = _ask(
                app,
                [question for question in QUESTIONS if "label" not in question and "since" not in question],
            )
            heading(
                f"Usage over 30 days on {'SQLite' if sqlite else 'PostgreSQL'}",
                "question",
                "items",
                "1 million calls, ms",
                "10 million, ms",
            )
            for question, ms in one.items():
                row(
                    f"`{question}`",
                    f"{items[question]:,}" if question in items else "",
                    f"{ms:,.0f}",
                    f"{ten[question]:,.0f}" if question in ten else "",
                )
            print(f"\n{export}")


def soak(rig):
    heading("200,000 jobs through one worker, one in twenty failing", "jobs", "worker MB", "keys in Redis")
    config = f'providers.cut.base_url = "{rig.provider_url(kind="cut")}/v1"'
    with rig.stack(config=config) as app:
        app.start().rule(STEP, id="bench")
        app.rule(STEP | {"models": ["cut/model"]}, id="failing")
        for done in range(40_000, 200_001, 40_000):
            fill_queue(app, "failing", 2000, prefix=done)
            fill_queue(app, "bench", 38_000, prefix=done)
            until(lambda: not app.sql("SELECT 1 FROM markers LIMIT 1"), 300, every=1)
            row(
                f"{done:,}",
                f"{psutil.Process(app.workers[0].pid).memory_info().rss / 2**20:.0f}",
                f"{rig.redis.client.dbsize():,}",
            )
        assert app.get("/usage/rollups")["total"]["calls"] == 200_000
