"""Conversations, PDFs and counted lists, through the API and the command line."""

import base64
import json
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from tests.harness import until
from tests.harness.replies import PNG_URL, answer, pdf
from tests.harness.stack import step
from tests.unit.test_guard import node, tree

CHAT = [{"role": "user", "content": "Hi {{ inputs.n }}"}, {"role": "assistant", "content": "Hello."}]
POINTS = {"type": "array", "minItems": "{{ inputs.n }}"}
ASKED = {"messages": "{{ inputs.chat }}", "files": ["{{ inputs.report }}"], "schema": POINTS}


def test_a_short_list_falls_back_and_both_arms_get_the_turns_and_the_pdf(app, provider):
    short, whole = provider.script(answer("[1]")), provider.script(answer("[1, 2]"))
    run = app.run(app.rule(step(short, whole, **ASKED)), inputs={"chat": CHAT, "report": pdf(2), "n": 2})
    assert run["outputs"] == {"caption": [1, 2]}
    assert [call["outcome"] for call in app.calls(run)] == ["invalid", "ok"]
    for seen in (*short.seen, *whole.seen):
        assert seen.body["messages"][1:3] == CHAT
        assert seen.prompt[0]["file"]["file_data"] == pdf(2)


def test_a_file_that_is_no_pdf_is_refused_before_an_earlier_step_is_paid_for(app, provider):
    model = provider.script(answer())
    rule = app.rule(step(model), step(model, name="later", prompt="{{ steps.caption }}", **ASKED))
    inputs = {"chat": CHAT, "report": PNG_URL, "n": 2}
    refusal = app.http.post(f"/rules/{rule}/generate", json={"inputs": inputs})
    assert refusal.status_code == 422
    assert "Step later, files.0: the file is not a PDF" in refusal.json()["detail"]
    assert model.count == 0


def test_the_command_line_takes_inputs_from_files(app, provider, tmp_path):
    (tmp_path / "Q3 report.PDF").write_bytes(base64.b64decode(pdf(1).partition(",")[2]))
    (tmp_path / "chat.json").write_text(json.dumps(CHAT), encoding="utf-8-sig")
    model = provider.script(answer("[1]"))
    files = ["--file", f"report={tmp_path}/Q3 report.PDF", "--file", f"chat={tmp_path}/chat.json"]
    rule = app.rule(step(model, **ASKED))
    app.cli("probe", rule, *files, "-i", "n=1", "--yes")
    app.cli("generate", rule, *files, "-i", "n=1", "--wait")
    assert [seen.body["messages"][1:3] for seen in model.seen] == [CHAT] * 2
    assert [seen.prompt[0]["file"]["file_data"] for seen in model.seen] == [pdf(1)] * 2


def test_history_holds_this_keys_last_successes_newest_first(app, provider):
    model = provider.script(*map(answer, ["one", "other key", "", "two", "three", "four"]))
    rule = app.rule(step(model, prompt="Not {{ history }}"), history=2, reuse_seconds=3600)
    for key in ("a", "b", "a", "a", "a", "a"):
        app.run(rule, key=key)
    seen = [[run["caption"] for run in json.loads(seen.prompt.removeprefix("Not "))] for seen in model.seen]
    assert seen == [[], [], ["one"], ["one"], ["two", "one"], ["three", "two"]]


def test_a_resume_keeps_history_and_today_and_so_its_paid_step(app, provider):
    first = provider.script(*map(answer, ["one", "two", "three"]))
    second = provider.script(answer(), answer(""), answer())
    asked = "{{ today }} {% for run in history %}{{ run.caption }}{% endfor %}"
    steps = [step(first, prompt=asked), step(second, name="later", prompt=asked)]
    # These two zones are never on the same date.
    rule = app.rule(*steps, history=1, timezone="Pacific/Kiritimati")
    app.run(rule)
    failed = app.run(rule)
    app.rule(*steps, id=rule, history=1, timezone="Pacific/Pago_Pago")
    newer = app.run(rule)
    resumed = app.ended(app.post(f"/runs/{failed['id']}/resume"))

    def day(run, zone):
        return datetime.fromisoformat(run["created_at"]).astimezone(ZoneInfo(zone)).date()

    kept = f"{day(failed, 'Pacific/Kiritimati')} one"
    assert [seen.prompt for seen in second.seen[1:]] == [kept, f"{day(newer, 'Pacific/Pago_Pago')} one", kept]
    assert (resumed["outputs"]["caption"], first.count) == ("two", 3)


def test_a_scheduled_rule_sees_what_it_wrote_before(app, provider):
    model = provider.script(answer("one"), answer("two"))
    prompt = "{{ history[0].caption if history else 'nothing' }}"
    rule = app.rule(step(model, prompt=prompt), history=1, schedule="* * * * * *")
    until(lambda: model.count >= 2)
    app.http.delete(f"/rules/{rule}")
    assert [seen.prompt for seen in model.seen[:2]] == ["nothing", "one"]


def test_a_result_that_depends_on_today_is_reused_today(app, provider):
    model = provider.script(answer())
    # A zone in which it is about noon.
    zone = f"Etc/GMT{datetime.now(UTC).hour - 12:+d}"
    rule = app.rule(step(model, prompt="For {{ today }}"), reuse_seconds=3600, timezone=zone)
    assert (app.run(rule)["id"], model.count) == (app.run(rule)["id"], 1)


@pytest.mark.parametrize(
    ("prompt", "words"), [("Not {{ history }}", "how many earlier runs"), ("For {n}", "Write {{ inputs.n }}")]
)
def test_a_prompt_that_would_be_misread_is_refused_on_saving(app, prompt, words):
    refusal = app.http.put(
        "/rules/misread", json={"inputs": {"n": 1}, "steps": [step("openai/m", prompt=prompt)]}
    )
    assert (refusal.status_code, words in refusal.json()["detail"]) == (422, True)


def test_a_stored_rule_shows_what_each_arm_will_be_sent(app):
    models = ["gemini/gemini-3.7-flash", "anthropic/claude-opus-5", "deepseek/deepseek-v4-pro"]
    schema = {"type": "array", "minItems": 2, "items": {"type": "string"}}
    rule = app.rule(step(*({"model": model, "effort": "none"} for model in models), schema=schema))
    shown = [(arm["effort"], arm["schema"]) for arm in app.get(f"/rules/{rule}")["arms"]]
    assert shown == [("low", "enforced"), ("none", "shape"), ("none", "prompt")]


def test_a_recursive_union_with_one_wrong_leaf_is_invalid_and_disturbs_no_other_call(app, provider):
    schema = {"$defs": {"node": {"anyOf": [node(kind) for kind in "abcdef"]}}, "$ref": "#/$defs/node"}
    beside = app.generate(app.rule(step(provider.script(answer(delay=0.5)))))
    run = app.run(app.rule(step(provider.script(answer(json.dumps(tree("z", 12)))), schema=schema)))
    assert (run["error"]["code"], app.ended(beside)["status"]) == ("invalid", "succeeded")
