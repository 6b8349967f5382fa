"""Batches, their brake, and the catalogue command."""

import csv
import json
import signal
import threading

import pytest

from tests.conftest import serve_only
from tests.harness import until
from tests.harness.replies import answer, cut_off, echo, failure
from tests.harness.stack import BIN, step


def send(app, rule, count, first=0, **body):
    items = [{"key": f"sku-{i}", "inputs": {"n": i}} for i in range(first, first + count)]
    return app.post(f"/rules/{rule}/generate-batch", {"items": items} | body)


def settled(app, batch_id):
    def look():
        batch = app.get(f"/batches/{batch_id}")
        return batch["status"] != "running" and not batch["counts"]["running"] and batch

    return until(look, 60)


def test_each_item_gets_a_run_or_a_problem_in_order(app, provider):
    model = provider.script(echo)
    rule = app.rule(step(model, prompt="{{ inputs.n }}"), daily_cap=3)
    items = [{"key": k, "inputs": {"n": k}} for k in "ab"] + [
        {"key": "c"},
        {"key": 5},
        {"key": "a", "inputs": {"n": "z"}},
    ]
    found = app.post(f"/rules/{rule}/generate-batch", {"items": items}, idempotency_key="once")
    assert [item.get("code") for item in found["items"]] == [
        None,
        None,
        "missing_input",
        "invalid",
        "idempotency_key_reused",
    ]
    more = send(app, rule, 2, batch_id=found["batch_id"])
    assert [item.get("code") for item in more["items"]] == [None, None]
    batch = settled(app, found["batch_id"])
    assert (batch["status"], batch["total"], batch["counts"]["succeeded"], batch["cost_usd"]) == (
        "paused",
        4,
        3,
        "0.009",
    )
    again = app.post(f"/rules/{rule}/generate-batch", {"items": items}, idempotency_key="once")
    assert (again["batch_id"], again["items"][0]["outputs"], model.count) == (
        batch["id"],
        {"caption": "a"},
        3,
    )
    assert len(app.get("/runs", batch=batch["id"])["items"]) == 4
    assert app.http.post(f"/rules/{rule}/generate-batch", json={"items": [{}] * 1001}).status_code == 422


def test_a_rule_that_always_truncates_costs_about_twenty_calls_and_resumes_once_fixed(app, provider):
    model = provider.script(lambda seen: cut_off() if seen.body["max_completion_tokens"] == 5 else answer())
    rule = app.rule(step(model, max_tokens=5))
    batch_id = send(app, rule, 300)["batch_id"]
    until(
        lambda: (
            not app.sql(f"SELECT 1 FROM markers WHERE batch_id = '{batch_id}' AND state <> 'held'")
            and app.get(f"/batches/{batch_id}")["status"] == "paused"
        )
    )
    assert "runs failed, the latest as truncated" in settled(app, batch_id)["paused_reason"]
    assert 16 <= (wasted := model.count) <= 20

    app.rule(step(model, max_tokens=500), id=rule)
    app.post(f"/batches/{batch_id}/resume")
    batch = settled(app, batch_id)
    assert (batch["counts"]["succeeded"], batch["counts"]["failed"], batch["total"]) == (300, 0, 300)
    assert model.count == wasted + 300


def test_scattered_failures_do_not_pause_a_batch(app, provider):
    model = provider.script(lambda seen: cut_off() if int(seen.prompt) % 5 == 0 else answer())
    batch = settled(app, send(app, app.rule(step(model, prompt="{{ inputs.n }}")), 300)["batch_id"])
    assert (batch["status"], batch["counts"]["failed"]) == ("finished", 60)


@pytest.mark.parametrize(
    ("reply", "limits", "words"),
    [(failure(402), {}, "out of credit"), (answer(), {"daily_budget_usd": "0.03"}, "daily_budget_usd")],
)
def test_a_batch_pauses_when_credit_or_budget_runs_out(app, provider, reply, limits, words):
    model = provider.script(reply)
    batch = settled(app, send(app, app.rule(step(model, max_tokens=100), **limits), 200)["batch_id"])
    assert (batch["status"], words in batch["paused_reason"]) == ("paused", True)
    assert model.count <= 8


def test_a_batch_starts_narrow_and_a_single_run_does_not_wait_behind_it(start, provider):
    app = start(concurrency=20)
    first, rest = threading.Event(), threading.Event()
    model = provider.script(*[answer(hold=first)] * 40, answer(hold=rest))
    rule = app.rule(step(model))
    batch_id = send(app, rule, 1000)["batch_id"]
    until(lambda: model.count == 4)
    assert app.get(f"/batches/{batch_id}")["counts"]["queued"] == 996
    first.set()
    until(lambda: model.count == 58)
    assert app.run(app.rule(step(provider.script(answer()))))["status"] == "succeeded"
    assert (model.in_flight, app.metric("fullstop_queue_depth")) == (18, 0)

    other = provider.script(answer(wire="gemini"))
    assert (
        settled(app, send(app, app.rule(step(f"gemini/{other.name}")), 10)["batch_id"])["counts"]["succeeded"]
        == 10
    )
    app.generate(rule, key="sku-999", inputs={"n": 999})
    until(lambda: model.count == 59)

    counts = app.post(f"/batches/{batch_id}/cancel")["counts"]
    assert counts == {"queued": 0, "running": 0, "succeeded": 40, "failed": 0, "cancelled": 960}
    assert model.count == 59


def catalogue(app, rule, source, out, *more, **options):
    return app.cli("generate", rule, "--from", source, "--key-column", "sku", "--out", out, *more, **options)


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_catalogue_run_again_pays_only_for_what_is_missing_or_changed(app, provider, tmp_path):
    go = threading.Event()
    model = provider.script(*[echo] * 10, lambda seen: answer(seen.prompt, hold=go))
    rule = app.rule(step(model, prompt="{{ inputs.name }}"))
    source, out = tmp_path / "products.csv", tmp_path / "results.csv"
    source.write_text("sku,name\n" + "".join(f"{i:03},Cup {i}\n" for i in range(60)))
    first = app.spawn(
        BIN / "fullstop", "generate", rule, "--from", source, "--key-column", "sku", "--out", out
    )
    until(lambda: model.count == 24)
    first.send_signal(signal.SIGINT)
    assert (first.wait(), out.exists()) == (130, False)

    threading.Timer(1, go.set).start()
    assert "60 of 60 rows done" in catalogue(app, rule, source, out).stdout
    assert [(row["sku"], row["caption"]) for row in read_csv(out)] == [
        (f"{i:03}", f"Cup {i}") for i in range(60)
    ]
    assert model.count == 60

    source.write_text(source.read_text().replace("Cup 7\n", '"=HYPERLINK(""x"")"\n'))
    summary = json.loads(catalogue(app, rule, source, out, "--json").stdout)
    assert (summary["reused"], summary["cost_usd"], model.count) == (59, "0.003", 61)
    assert read_csv(out)[7]["caption"] == '\'=HYPERLINK("x")'
    app.rule(step(model, prompt="New {{ inputs.name }}"), id=rule)
    catalogue(app, rule, source, out)
    assert model.count == 121


def test_a_paused_catalogue_says_why_and_goes_on_once_the_rule_is_fixed(app, provider, tmp_path):
    model = provider.script(
        lambda seen: cut_off() if seen.body["max_completion_tokens"] == 5 else answer('{"a": 1}')
    )
    rule = app.rule(step(model, max_tokens=5, schema={}))
    source, out = tmp_path / "products.jsonl", tmp_path / "results.jsonl"
    source.write_text("".join(json.dumps({"sku": i}) + "\n" for i in range(100)))
    paused = catalogue(app, rule, source, out, check=False)
    assert (paused.returncode, "paused itself" in paused.stderr) == (1, True)
    app.rule(step(model, schema={}), id=rule)
    catalogue(app, rule, source, out)
    assert [json.loads(line)["outputs"] for line in out.read_text().splitlines()] == [
        {"caption": {"a": 1}}
    ] * 100
    assert model.count <= 120


@serve_only
@pytest.mark.parametrize(
    "text",
    [
        '\ufeffsku,name,size\r\n007,"ถ้วย, gold",\r\n',
        "sep=;\nsku;name;size\n007;ถ้วย, gold;\n",
        "Products for January\t\t\n\n SKU \tName\t\n007\t ถ้วย, gold \t\n\t\t\n",
        'sku, name\n007, "ถ้วย, gold"\nsku,name\n007,"ถ้วย, gold"',
    ],
)
def test_a_catalogue_reads_the_same_however_it_was_saved(app, provider, tmp_path, text):
    rule = app.rule(
        step(provider.script(echo), prompt="{{ inputs.name }} {{ inputs.size }}"), inputs={"size": "M"}
    )
    (source := tmp_path / "products.csv").write_bytes(text.encode())
    catalogue(app, rule, source, out := tmp_path / "results.csv")
    assert [(row["sku"], row["caption"]) for row in read_csv(out)] == [("007", "ถ้วย, gold M")]


@serve_only
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"id,name\n1,a\n", "no header has a column named 'sku'"),
        (b"sku,name\n1,a\n1,b\n", "line 3: sku '1' is also on line 2"),
        (b"sku,name\n1,a\n,b\n", "line 3: it has no sku"),
        (b"sku,name\n1,a\n2,b,c\n", "line 3: it has more cells"),
        (b'sku,name\n1,"a\n2,b\n', "line 2: a quoted cell"),
        (b"sku,name,price\n1,a,5\nTotal,,5\n", "line 3: 'Total' looks like a footer"),
        (b"sku,name,name\n1,a,b\n", "two columns are named 'name'"),
        ("sku,name\n1,ถ้วย\n".encode("cp874"), "Save it as UTF-8"),
    ],
)
def test_a_wrong_catalogue_is_refused_by_line_before_anything_is_paid(
    app, provider, tmp_path, content, words
):
    rule = app.rule(step(provider.script(answer())))
    (source := tmp_path / "products.csv").write_bytes(content)
    assert words in catalogue(app, rule, source, tmp_path / "results.csv", check=False).stderr
    assert app.get("/runs", rule=rule)["items"] == []
