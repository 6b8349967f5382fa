"""Conversations, PDFs and counted lists, through the API and the command line."""

import base64
import json

from tests.harness.replies import PNG_URL, answer, pdf
from tests.harness.stack import step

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
    app.cli("probe", app.rule(step(model, **ASKED)), *files, "-i", "n=1", "--yes")
    assert model.seen[0].body["messages"][1:3] == CHAT
    assert model.seen[0].prompt[0]["file"]["file_data"] == pdf(1)
