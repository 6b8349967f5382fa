"""Responses that real providers sent, replayed through a running worker. Their labels are model-labelled."""

import json
import re
from pathlib import Path

import pytest

from tests.conftest import serve_only
from tests.harness.provider import Reply
from tests.harness.replies import PNG_URL
from tests.harness.stack import step

RECORDINGS = Path(__file__).parents[3] / "shared" / "responses"
_PROVIDERS = {"openai-chat": "openai", "openai-responses": "openai-responses", "images": "openai"}


@serve_only
@pytest.mark.skipif(not RECORDINGS.is_dir(), reason="the recordings are kept outside the repository")
@pytest.mark.parametrize(
    "path", sorted(RECORDINGS.glob("*/*.json")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_a_recording_gets_its_expected_outcome_text_and_tokens(app, provider, path):
    recorded, folder = json.loads(path.read_text()), path.parent.name
    content = recorded.get("stream") or recorded.get("body_prefix", "") + json.dumps(recorded["body"])
    # The recordings keep only the start of each picture.
    content = re.sub(r'(?<="b64_json": ")[^"]+', PNG_URL.partition(",")[2], content)
    script = provider.script(Reply(content, recorded["status"], recorded.get("headers", {})))
    arm = {"model": f"{_PROVIDERS.get(folder, folder)}/{script.name}", "stream": "stream" in recorded}
    run = app.run(
        app.rule(
            step(arm, "openai/unreached", fallback_on=[], kind="image" if folder == "images" else "text")
        )
    )
    (row,) = app.calls(run)

    expected = recorded.get("expect") or {"outcome": ["ok" if "b64_json" in content else "empty"]}
    assert row["outcome"] in expected["outcome"], run["error"]
    for name in expected.keys() & {"input_tokens", "output_tokens"}:
        assert row[name] == expected[name]
    if "text" in expected:
        assert run["outputs"]["caption"].strip() == expected["text"]
