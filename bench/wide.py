"""Large and unusual jobs, and what they do to a small job beside them."""

import statistics
import threading
import time

from tests.harness.stack import BIN

from .rig import INPUTS, STEP, heading, milliseconds, peak_megabytes, row

CASES = {
    "a small job": (STEP, INPUTS),
    "a five-arm chain, four cut off": (STEP | {"models": [*["cut/model"] * 4, "openai/gpt-4o-mini"]}, INPUTS),
    "a 200 KB prompt": (STEP, {"product": "ถ้วย gold " * 11_000}),
    "a 5 MB photo as input": (
        STEP | {"images": ["{{ inputs.photo }}"]},
        INPUTS | {"photo": "data:image/png;base64," + "QUJD" * 1_750_000},
    ),
    "a 5 MB image as output": (STEP | {"models": ["image/model"], "kind": "image"}, INPUTS),
    "a stream of 30,000 tokens, sent at once": (
        STEP | {"models": [{"model": "stream/model", "stream": True}]},
        INPUTS,
    ),
}


def payloads(rig):
    config = "\n".join(
        f'providers.{kind} = {{base_url = "{rig.provider_url(kind=kind)}/v1", images = "images"}}'
        for kind in ("cut", "image", "stream")
    )
    for sqlite in (False, True):
        columns = ("job", "POST to result, ms", "a small job beside it, median ms", "its worst, ms")
        heading(f"Large jobs on {'SQLite' if sqlite else 'PostgreSQL'}", *columns)
        with rig.stack(config=config, sqlite=sqlite) as app:
            app.start().rule(STEP, id="small")

            def run(rule, inputs):
                began = time.perf_counter()
                assert (
                    app.post(f"/rules/{rule}/generate", {"inputs": inputs}, prefer="wait=60")["status"]
                    == "succeeded"
                )
                return (time.perf_counter() - began) * 1000

            for name, (step, inputs) in CASES.items():
                rule = app.rule(step)
                alone, beside = milliseconds(lambda r=rule, i=inputs: run(r, i)), []
                large = threading.Thread(target=milliseconds, args=(lambda r=rule, i=inputs: run(r, i), 10))
                large.start()
                while large.is_alive():
                    beside.append(run("small", INPUTS))
                row(name, f"{alone:.0f}", f"{statistics.median(beside):.0f}", f"{max(beside):.0f}")


def catalogue(rig):
    heading(
        "A catalogue through the command line",
        "rows",
        "first run, s",
        "run again, s",
        "command's peak MB",
        "a single run meanwhile, ms",
    )
    for rows in (1000, 100_000):
        with rig.stack() as app:
            app.start().rule(STEP, id="bench")
            (app.folder / "in.csv").write_text(
                "sku,product\n" + "".join(f"sku-{i},Cup {i}\n" for i in range(rows))
            )
            seconds, singles, memory = [], [], 0
            for _ in range(2):
                began = time.perf_counter()
                command = app.spawn(
                    BIN / "fullstop",
                    "generate",
                    "bench",
                    "--from",
                    "in.csv",
                    "--key-column",
                    "sku",
                    "--out",
                    "out.csv",
                )
                while command.poll() is None:
                    memory = max(memory, peak_megabytes(command.pid))
                    if not seconds:
                        singles.append(milliseconds(lambda: app.run("bench", inputs=INPUTS), 1))
                    time.sleep(0.25)
                assert command.returncode == 0, app.logs()[-2000:]
                seconds.append(time.perf_counter() - began)
            assert app.get("/usage/rollups")["total"]["calls"] == rows + 2 * len(singles)
            row(
                f"{rows:,}",
                f"{seconds[0]:.1f}",
                f"{seconds[1]:.1f}",
                f"{memory:.0f}",
                f"{statistics.median(singles):.0f}",
            )
