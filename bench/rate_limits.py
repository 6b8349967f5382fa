"""A catalogue against a rate limit that Fullstop was not told of."""

import random

from tests.harness import load
from tests.harness.limiters import Bucket, Limited, Window
from tests.harness.provider import Provider
from tests.harness.stack import PRICE, step

from .rig import heading, row

# The kind of limit, its unit, its size, the seconds that it covers, and whose headers it sends.
CASES = (
    (Bucket, "requests", 1500, 60, "openai"),
    (Bucket, "requests", 1500, 60, "anthropic"),
    (Bucket, "requests", 1500, 60, None),
    (Bucket, "tokens", 900_000, 60, "openai"),
    (Bucket, "tokens", 750_000, 60, "anthropic"),
    (Bucket, "tokens", 900_000, 60, None),
    (Bucket, "requests", 25, 1, "openai"),
    (Window, "requests", 25, 1, None),
    (Window, "requests", 25, 1, "retry-after"),
)


def one_case(rig, provider, kind, unit, limit, seconds, style, rows=1500):
    """Each allows about 25 calls a second. A call takes half a second and gives 50 to 950 tokens."""
    rng = random.Random(1)
    limited = Limited(kind(limit, seconds), unit, style, lambda: rng.randint(50, 950), delay=0.5)
    model = provider.script(limited)
    with rig.stack(env={"OPENAI_BASE_URL": f"{provider.url}/v1", "ANTHROPIC_BASE_URL": provider.url}) as app:
        app.start(workers=2)
        maker = "anthropic" if style == "anthropic" else "openai"
        rule = app.rule(step({"model": f"{maker}/{model.name}", "price": PRICE}))
        batch = {}
        for first in range(0, rows, 1000):
            items = [{"key": str(n)} for n in range(first, min(first + 1000, rows))]
            sent = app.post(f"/rules/{rule}/generate-batch?brief=true", {"items": items} | batch)
            batch = {"batch_id": sent["batch_id"]}
        failed = rows - load.endings(app, rule, 600)["ok"]
    name = f"{limit:,} {unit} in {seconds} s, {'refilled evenly' if kind is Bucket else 'sliding window'}"
    row(name, style or "none", f"{limited.share_used():.1%}", model.count - len(limited.accepted), failed)


def rate_limits(rig):
    provider = Provider()
    heading(
        "1,500 rows on two workers, at a limit not configured",
        "limit",
        "headers",
        "used",
        "429s",
        "failed rows",
    )
    for case in CASES:
        one_case(rig, provider, *case)
