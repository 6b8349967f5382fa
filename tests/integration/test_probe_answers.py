"""Comparing models with a probe."""

import json

import httpx

from tests.harness.replies import PNG, answer, cut_off, picture
from tests.harness.stack import step


def test_a_probe_shows_each_arms_answer_beside_its_cost(app, provider):
    arms = [
        provider.script(reply)
        for reply in (answer("Short.", output=5), cut_off(), answer("A long one.", output=50))
    ]
    rule = app.rule(step(*arms))
    printed = app.cli("probe", rule, "--yes", check=False).stdout
    assert f"caption, {arms[0].model}, $0.0015:\nShort.\n" in printed
    assert f"caption, {arms[2].model}, $0.006:\nA long one.\n" in printed

    found = json.loads(app.cli("probe", rule, "--yes", "--json", check=False).stdout)
    assert [call["answer"] for call in found["items"]] == ["Short.", None, "A long one."]
    assert app.get(f"/runs/{found['run_id']}")["outputs"] == {"caption": "Short."}


def test_each_arms_picture_has_a_link(app, provider):
    arms = [{"model": provider.script(picture()).model, "price": {"image": 0.01}} for _ in range(2)]
    found = json.loads(app.cli("probe", app.rule(step(*arms, kind="image")), "--yes", "--json").stdout)
    assert [httpx.get(call["answer"][0]["url"], trust_env=False).content for call in found["items"]] == [
        PNG,
        PNG,
    ]
