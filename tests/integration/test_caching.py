"""Caching by default, judged by the simulated provider's own bill."""

from decimal import Decimal

import pytest

from tests.harness import until
from tests.harness.simulator import CALL, PRICE, check_books, rows
from tests.harness.stack import step

GUIDE = "Write plainly, and promise nothing that the shop cannot keep. " * 300
CLAUDE = "anthropic/claude-sonnet-4-6"


def rule_on(app, model, prompt="Describe {{ inputs.n }}.", arm=None, **fields):
    arm = {"model": model, "price": PRICE} | (arm or {})
    return app.rule(step(arm, prompt=prompt, max_tokens=500, **fields))


@pytest.mark.parametrize("model", [CLAUDE, "openai/gpt-5.6-sol", "openai-responses/gpt-5.6-sol"])
def test_one_call_warms_the_fixed_part_and_the_rest_read_it(simulated, simulator, model):
    app = simulated(workers=2)
    simulator.call_seconds = 0.3
    rule = rule_on(app, model, system=GUIDE)
    app.post(f"/rules/{rule}/generate-batch", {"items": rows(12)})
    until(lambda: len(app.everything("/runs", status="succeeded")) == 12)

    calls = check_books(app, simulator)
    assert simulator.models.cache_writes == 1
    assert sum(call["cached_tokens"] > 4000 for call in calls) == 11
    total = app.get("/usage/rollups")["total"]
    at_list = Decimal(total["input_tokens"] * 3 + total["output_tokens"] * 15) / 10**6
    assert (
        Decimal(total["cost_usd"]) + Decimal(total["cache_saving_usd"]) == at_list > 4 * simulator.models.bill
    )
    assert min(Decimal(call["cache_saving_usd"]) for call in calls) < 0


def test_a_write_is_paid_for_only_when_another_call_is_likely_to_read_it(simulated, simulator):
    app = simulated()
    for model in (CLAUDE, "openai/gpt-5.6-sol"):
        lone = rule_on(app, model, system=GUIDE)
        simulator.fault(CALL, "refuse", status=429)  # Asking again is still one run.
        assert app.run(lone, inputs={"n": 1})["status"] == "succeeded"
        varying = rule_on(app, model, prompt="{{ inputs.n }}" + GUIDE)
        for run in [app.generate(varying, **row) for row in rows(5)]:
            app.ended(run)
    assert simulator.models.cache_writes == 0

    # The prefix was sent within the cache's life, so now it is worth a write.
    second, third = (app.calls(app.run(lone, inputs={"n": n}))[0] for n in (2, 3))
    assert (simulator.models.cache_writes, second["cached_tokens"]) == (1, 0)
    assert third["cached_tokens"] > 4000
    check_books(app, simulator)


def test_an_input_that_all_rows_share_is_cached_and_a_failed_warm_up_holds_up_nobody(simulated, simulator):
    app = simulated()
    rule = rule_on(app, CLAUDE, prompt="Rules: {{ inputs.guide }}\nDescribe {{ inputs.n }}.")
    app.run(rule, inputs={"guide": GUIDE, "n": "first"})
    simulator.fault(CALL, "refuse", status=400)
    runs = [app.generate(rule, key=str(n), inputs={"guide": GUIDE, "n": n}) for n in range(6)]
    assert sorted(app.ended(run)["status"] for run in runs) == ["failed", *["succeeded"] * 5]
    assert simulator.models.cache_writes == 1
    assert sum((call["cached_tokens"] or 0) > 4000 for call in check_books(app, simulator)) == 4


def test_what_the_user_set_in_params_wins(simulated, simulator):
    app = simulated()
    rule = rule_on(
        app,
        "openai/gpt-5.6-sol",
        arm={"params": {"prompt_cache_options": {"mode": "implicit"}}},
        system=GUIDE,
    )
    app.run(rule, inputs={"n": 1})
    assert simulator.models.cache_writes == 1
    check_books(app, simulator)
