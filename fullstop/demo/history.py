"""Sample history for the demo, labelled `source=sample`. It goes through the books like any other."""

import random
from collections.abc import Mapping

from fullstop.common import clock, jsontext
from fullstop.providers.prices import Usage
from fullstop.rules.plan import Plan
from fullstop.store import days
from fullstop.store.admit import Request, new_run
from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx
from fullstop.store.unit_of_work import UnitOfWork

_DAYS = 14
# Runs a day, the range of their output tokens, and the chance of an empty answer.
_SHAPES = {
    "daily-post": (34, (300, 1100), 0.06),
    "product-copy": (70, (380, 760), 0.03),
    "tight-cap": (22, (400, 400), 0),
}
_NOTE = "Sample history: this call was never made."


def write(tx: Tx, plans: Mapping[str, Plan]) -> None:
    if tx.text_value("SELECT min(id) FROM runs"):
        return
    dice, work, now = random.Random(7), UnitOfWork(tx), clock.now()
    for days_ago in range(_DAYS):
        midnight = now - now % clock.DAY - days_ago * clock.DAY
        busy = dice.uniform(0.7, 1.15) * (1 - days_ago / 28)
        for rule_id, (runs, _, _) in _SHAPES.items():
            for _ in range(round(runs * busy * (1.8 if rule_id == "tight-cap" and days_ago < 3 else 1))):
                if (moment := midnight + dice.randrange(clock.DAY)) < now - 60 * clock.SECOND:
                    _run(work, dice, plans[rule_id], moment)
    work.close()


def _id(dice: random.Random, moment: int) -> str:
    return clock.first_id_at(moment) + dice.randbytes(6).hex()


def _run(work: UnitOfWork, dice: random.Random, plan: Plan, moment: int) -> None:
    labels = {"source": "sample", "customer": dice.choice(["acme", "acme", "globex", "initech"])}
    request = Request(plan, {}, f"sku-{dice.randrange(1000, 9999)}", labels, run_id=_id(dice, moment))
    zone = "Asia/Bangkok" if plan.rule_id == "daily-post" else "UTC"
    run = new_run(request, days.rule_day(plan.rule_id, zone, moment))
    outputs, error = {}, None
    for step in plan.steps:
        call = _call(dice, run, plan, step.name, moment := moment + clock.SECOND)
        work.open_call(call)
        run["cost"] += call["cost"]
        run["billed_calls"] += 1
        if call["outcome"] != "ok":
            error = jsontext.dumps({"code": call["outcome"], "step": step.name, "message": _NOTE})
            break
        outputs[step.name] = _NOTE
    ending = {
        "status": "failed" if error else "succeeded",
        "error": error,
        "outputs": jsontext.dumps(outputs),
    }
    work.add_run(run | ending | {"started_at": run["created_at"], "finished_at": moment})


def _call(dice: random.Random, run: Row, plan: Plan, step_name: str, moment: int) -> Row:
    arm = next(step.arms[0] for step in plan.steps if step.name == step_name)
    _, lengths, chance_empty = _SHAPES[plan.rule_id]
    cap = arm.cap(2, ())
    usage = (
        Usage(dice.randrange(400, 900), dice.randint(*lengths), 0, 380 * (arm.name == "thinker"))
        if cap
        else Usage()
    )
    outcome = (
        "ok"
        if not cap
        else "truncated"
        if usage.output_tokens == cap
        else "empty"
        if dice.random() < chance_empty
        else "ok"
    )
    return {
        "id": _id(dice, moment),
        "run_id": run["id"],
        **{name: run[name] for name in ("rule_id", "key", "labels", "day")},
        **{name: getattr(usage, name) for name in ("input_tokens", "output_tokens", "reasoning_tokens")},
        "step": step_name,
        "outcome": outcome,
        "provider": arm.provider.name,
        "model": arm.name,
        "finish_reason": "length" if outcome == "truncated" else "stop",
        "max_tokens": cap,
        "items": 2,
        "cost": arm.tariff.cost([usage], arm.images_asked),
        "reserved": 0,
        "latency_ms": dice.randrange(4000, 19_000),
        "gated": False,
        "settled": True,
        "created_at": moment,
        "message": None if outcome == "ok" else _NOTE,
    }
