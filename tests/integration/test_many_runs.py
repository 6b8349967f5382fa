"""Cancelling and resuming every run that matches a filter, by command and by client."""

import json
import threading

import pytest

from fullstop import Client
from fullstop.errors import Problem
from tests.conftest import serve_only
from tests.harness import load, until
from tests.harness.replies import answer, cut_off
from tests.harness.stack import KEY, step


def failed_runs(app, model, shops):
    rule = app.rule(step(model))
    for n, shop in enumerate(shops):
        assert app.run(rule, key=str(n), labels={"shop": shop})["status"] == "failed"
    return rule


@serve_only
def test_the_command_resumes_what_matches_and_a_dry_run_only_counts(app, provider):
    model = provider.script(cut_off(), cut_off(), cut_off(), answer())
    rule = failed_runs(app, model, "aab")
    filters = ("--rule", rule, "--label", "shop=a", "--since", "1h")
    assert app.cli("resume", *filters, "--dry-run").stdout == "Would resume 2 runs.\n"
    assert len(app.everything("/runs", rule=rule)) == 3
    assert app.cli("resume", *filters).stdout == "Resumed 2 of 2 runs.\n"
    assert load.endings(app, rule) == {"truncated": 3, "ok": 2}
    assert json.loads(app.cli("resume", *filters, "--json").stdout)["matched"] == 0
    assert model.count == 5


@serve_only
def test_cancelling_what_matches_and_never_more(app, provider):
    model = provider.script(answer(hold=threading.Event()))
    rule = app.rule(step(model))
    runs = [app.generate(rule, key=str(n)) for n in range(4)]
    until(lambda: model.count == 4)
    assert "Say what to cancel" in app.cli("cancel", check=False).stderr
    assert "with a value" in app.cli("cancel", "--rule", "", "--since", "1h", check=False).stderr
    assert app.cli("cancel", runs[0]["id"], "--dry-run").stdout == "Would cancel 1 run.\n"
    assert app.cli("cancel", "--rule", rule, "--key", "0").stdout == "Cancelled 1 of 1 run.\n"
    with Client(app.url, KEY) as client:
        for wrong in (
            {},
            {"rule": None, "since": "1h"},
            {"rul": rule, "since": "1h"},
            {"ids": [], "since": "1h"},
        ):
            with pytest.raises(Problem):
                client.cancel_runs(**wrong)
        assert client.cancel_runs(rule=rule, dry_run=True).matched == 3
        assert client.cancel_runs(ids=[run["id"] for run in runs[:2]]).done == 1
        assert client.cancel_runs(rule=rule).done == 2
    assert {app.ended(run)["status"] for run in runs} == {"cancelled"}


def test_a_retried_resume_does_not_pay_for_runs_that_failed_since(app, provider):
    model = provider.script(cut_off())
    rule = failed_runs(app, model, "ab")

    class LosesFirstAnswer(Client):
        """The answer goes missing for as long as the resumed runs take to fail again."""

        lost = False

        def _do(self, request):
            reply = super()._do(request)
            if not self.lost:
                self.lost = True
                assert load.endings(app, rule) == {"truncated": 4}
                return ConnectionError()
            return reply

    with LosesFirstAnswer(app.url, KEY) as client:
        client.resume_runs(rule=rule)
        assert load.endings(app, rule) == {"truncated": 4} and model.count == 4
        assert client.resume_runs(rule=rule).done == 2
    assert load.endings(app, rule) == {"truncated": 6}
