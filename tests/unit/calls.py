"""One call without a server: the request that a rule makes, and the verdict on a reply."""

import json
from types import SimpleNamespace

from fullstop.worker import guard, remedies, response, wires
from fullstop.worker.completion import Completion
from fullstop.worker.cost import call_cost
from fullstop.worker.wires.streams import Events

from fullstop.common.money import usd
from fullstop.rules.plan import Plan
from fullstop.rules.schema import Rule
from fullstop.settings import load_settings

SETTINGS = load_settings({})


def plan_of(model="openai/m", settings=SETTINGS, rule=None, **step):
    step = {"name": "s", "models": [model], "prompt": "Sell a cup."} | step
    return Plan("r", Rule.model_validate({"steps": [step]} | (rule or {})), settings)


def prepared(model, inputs=None, **fields):
    step = plan_of(model, **fields).steps[0]
    prompt = step.render(inputs or {}, {}, {})
    return step, step.arms[0], prompt, step.arms[0].cap(prompt.items, ())


def sent(model, **fields):
    """The body of the request."""
    return wires.request(*prepared(model, **fields)[1:])[1]


def judged(reply, model="openai/m", chunk=10**9, **fields):
    """A stream is fed in pieces of `chunk` bytes."""
    step, arm, prompt, cap = prepared(model, **fields)
    completion, content = Completion(status=reply.status), reply.content()
    if content.startswith(b"data:"):
        events = Events(wires.named(arm.wire).Stream(arm.provider))
        for start in range(0, len(content), chunk):
            events.feed(content[start : start + chunk])
        response.read_events(events, arm, completion)
    else:
        response.read_bytes(content, arm, completion)
    verdict = guard.judge(completion, step, arm, prompt, cap)
    facts = dict.fromkeys(["finish_reason", "output_tokens", "reasoning_tokens"])
    facts |= {"step": "s", "max_tokens": cap, "blocks": completion.blocks, "category": completion.category}
    return SimpleNamespace(
        outcome=verdict.outcome,
        output=verdict.output,
        verdict=verdict,
        completion=completion,
        cost=usd(call_cost(arm, completion, verdict)),
        message="" if verdict.outcome == "ok" else remedies.explain(verdict, arm, facts, reply.status),
    )


def settings_with(tmp_path, config="", **environment):
    (path := tmp_path / "fullstop.toml").write_text(config)
    return load_settings({"FULLSTOP_CONFIG": str(path)} | environment)


def as_json(value):
    return json.dumps(value, ensure_ascii=False)
