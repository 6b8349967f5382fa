"""Opt-in: a real model behind an OpenAI-compatible server on loopback. CONTRIBUTING.md says how to start one."""

import os

import pytest

from tests.harness.stack import step

URL = os.environ.get("REAL_MODEL_URL")
MODEL = os.environ.get("REAL_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.skipif(not URL, reason="REAL_MODEL_URL is not set")
@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
def test_a_real_model_answers_and_is_cut_off_by_a_cap_of_five(start, stream):
    app = start(config=f'providers.local = {{base_url = "{URL}", stream_done = false}}')
    arm = {"model": f"local/{MODEL}", "stream": stream}
    whole = app.run(
        app.rule(step(arm, prompt="What is the capital of France? Answer in one sentence.", max_tokens=200))
    )
    assert "Paris" in whole["outputs"].get("caption", ""), whole["error"]
    cut = app.run(app.rule(step(arm, prompt="Tell a long story about a gold cup.", max_tokens=5)))
    assert (cut["error"]["code"], cut["error"]["output_tokens"], cut["outputs"]) == ("truncated", 5, {})
