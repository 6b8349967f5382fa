"""The Python client, and the commands built on it."""

import asyncio
import json
import subprocess
import sys
import threading
from datetime import datetime
from decimal import Decimal

import httpx
import pytest

import fullstop
from fullstop import AsyncClient, Client
from tests.conftest import serve_only
from tests.harness import free_port
from tests.harness.replies import answer, cut_off, echo
from tests.harness.stack import KEY, step


@serve_only
def test_results_and_errors_are_typed(app, provider):
    rule = app.rule(
        step(provider.script(echo, cut_off(output=400)), prompt="{{ inputs.product }}", max_tokens=400)
    )
    with Client(app.url, KEY) as client:
        run = client.generate(rule, {"product": "A cup"}, key="a/b", labels={"customer": "acme"}, wait=True)
        assert (run.outputs, run.cost_usd, run.created) == ({"caption": "A cup"}, Decimal("0.003"), True)
        assert isinstance(run.finished_at, datetime)
        assert client.status(rule, "a/b").run.id == run.id
        with pytest.raises(fullstop.TruncatedError) as raised:
            client.wait(client.generate(rule, {"product": "A cup"}))
        assert (raised.value.max_tokens, raised.value.finish_reason, raised.value.provider) == (
            400,
            "length",
            "openai",
        )
        assert client.run(raised.value.run_id).error.code == "truncated"
        usage = client.usage("label.customer", rule=rule, since=run.created_at)
        assert [item.labels for item in usage.items] == [{"customer": None}, {"customer": "acme"}]
        assert usage.total.wasted_cost_usd == Decimal("0.041")
        assert [call.tag for call in client.calls(rule=rule).items] == ["caption:truncated", "caption"]
        assert (client.headroom(rule=rule)[0].verdict, len(client.runs(rule=rule).items)) == ("truncating", 2)
        with pytest.raises(fullstop.Problem) as refused:
            client.generate("absent")
        assert (refused.value.status, refused.value.code) == (404, "unknown_rule")


@serve_only
def test_the_async_client_does_the_same(app, provider):
    model = provider.script(answer(hold=(go := threading.Event())))

    async def main():
        async with AsyncClient(app.url, KEY) as client:
            rule = await client.put_rule("async", {"steps": [step(model)]})
            runs = await asyncio.gather(*(client.generate(rule.id, key=str(i)) for i in range(150)))
            with pytest.raises(fullstop.WaitTimeoutError):
                await client.wait(runs[0], timeout=0.1)
            go.set()
            admitted = await client.generate_batch(rule.id, [{"key": "a"}, {"key": ""}])
            assert (admitted.items[0].key, admitted.items[1].code) == ("a", "invalid")
            return await asyncio.gather(*map(client.wait, runs))

    assert {run.status for run in asyncio.run(main())} == {"succeeded"}


@serve_only
def test_a_retry_after_a_lost_answer_pays_once(app, provider):
    model = provider.script(answer())
    rule, lost = app.rule(step(model)), []

    def lose_the_first_answer(response):
        if not lost:
            lost.append(app.ended(json.loads(response.read())))
            raise httpx.ReadError("lost")

    with Client(app.url, KEY) as client:
        client.http.event_hooks["response"].append(lose_the_first_answer)
        assert client.generate(rule).id == lost[0]["id"]
    assert model.count == 1


def test_no_server_is_a_clear_error():
    with (
        Client(f"http://127.0.0.1:{free_port()}", KEY, retries=1) as client,
        pytest.raises(fullstop.UnreachableError),
    ):
        client.status("rule")


def test_importing_the_client_or_the_commands_loads_no_server_code():
    code = "import sys, fullstop.cli; from fullstop import Client, AsyncClient; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"fastapi", "sqlalchemy", "rq", "redis", "pydantic", "aiohttp", "fullstop.store"}


@serve_only
def test_the_commands_generate_list_and_sum(app, provider):
    model = provider.script(echo, cut_off(), answer("\x1b[2JWiped"))
    rule = app.rule(step(model, prompt="{{ inputs.n + 1 }} {{ inputs.code }} {{ inputs.price }}"))
    given = ("-i", "n=2", "--input", "code=007", "-i", "price=1.10")
    assert json.loads(app.cli("generate", rule, *given, "--wait", "--json").stdout)["outputs"] == {
        "caption": "3 007 1.10"
    }
    failed = app.cli("generate", rule, *given, "--wait", check=False)
    assert (failed.returncode, "Raise max_tokens" in failed.stdout) == (1, True)
    newest = json.loads(app.cli("runs", "--rule", rule, "--json").stdout)["items"][0]
    assert "\\x1b[2JWiped" in app.cli("resume", newest["id"], "--wait").stdout
    assert app.cli("runs", "--rule", rule).stdout.count("succeeded") == 2
    assert "caption:truncated" in app.cli("usage", "--rule", rule).stdout
    assert "inputs.n" in app.cli("generate", rule, check=False).stderr
