"""Opt-in: a real model behind an OpenAI-compatible server on loopback. CONTRIBUTING.md says how to start one."""

import datetime
import os
import time
from typing import Literal

import pytest
from pydantic import BaseModel, Field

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


REASONING_URL = os.environ.get("REASONING_MODEL_URL")
reasoning = pytest.mark.skipif(not REASONING_URL, reason="REASONING_MODEL_URL is not set")
QUESTION = "What is the capital of France? Think briefly, then answer in one word."
# llama.cpp takes the reasoning out of the text, unless it is told to leave the tags in.
both_places = pytest.mark.parametrize("where", ["deepseek", "none"], ids=["apart", "in-the-text"])


@pytest.fixture
def ask(start):
    app = start(config=f'providers.local.base_url = "{REASONING_URL}"')

    def ask(params, stream=False, **fields):
        arm = {"model": "local/reasoner", "stream": stream, "params": params | {"temperature": 0}}
        started = app.post(f"/rules/{app.rule(step(arm, system='Be brief.', **fields))}/generate")
        while (run := app.get(f"/runs/{started['id']}"))["status"] in ("queued", "running"):
            time.sleep(1)
        return run, app.calls(run)[0]

    return ask


@reasoning
@both_places
def test_a_real_models_reasoning_is_not_in_its_answer(ask, where):
    run, call = ask({"reasoning_format": where}, stream=where == "none", prompt=QUESTION, max_tokens=600)
    assert run["outputs"].get("caption", "").strip(" \n.*") == "Paris", run
    assert call["blocks"] == ["reasoning", "text"]


@reasoning
@both_places
def test_a_cap_that_real_reasoning_eats_is_truncated(ask, where):
    run, _ = ask({"reasoning_format": where}, prompt=QUESTION, max_tokens=12)
    assert (run["error"]["code"], run["outputs"]) == ("truncated", {})
    assert "Reasoning counts against the cap" in run["error"]["message"]


class Prize(BaseModel):
    metal: Literal["gold", "silver"]
    note: str | None = None


class Contest(BaseModel):
    held_on: datetime.date
    prizes: list[Prize] = Field(min_length=2, max_length=2)


@reasoning
def test_a_real_server_enforces_a_nested_schema(ask):
    params = {"chat_template_kwargs": {"enable_thinking": False}}
    prompt = "Describe a contest on 8 January 2027 with a gold and a silver prize, as compact JSON."
    run, _ = ask(params, prompt=prompt, schema=Contest.model_json_schema(), max_tokens=300)
    assert run["status"] == "succeeded", run["error"]
    assert Contest.model_validate(run["outputs"]["caption"]).held_on == datetime.date(2027, 1, 8)
