"""The dashboard, in real Chromium."""

import os
import re
import shutil
import threading

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.conftest import serve_only
from tests.harness import until
from tests.harness.replies import answer, cut_off, picture
from tests.harness.stack import KEY, step

from .test_batches import send, settled

pytestmark = serve_only
CHROMIUM = os.environ.get("CHROMIUM") or next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
expect.set_options(timeout=20_000)


@pytest.fixture
def page(app):
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(base_url=app.url)
        requested, complaints = [], []
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: complaints.append(error))
        page.on(
            "console",
            lambda message: "Content Security Policy" in message.text and complaints.append(message.text),
        )
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto("/")
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("not this server's API key")
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name="Overview")).to_be_visible()
        yield page
    assert all(url.startswith(app.url) for url in requested)
    assert complaints == []


def test_from_a_new_rule_through_one_success_and_one_truncation(app, provider, page):
    model = provider.script(
        answer(HOSTILE, hold=(go := threading.Event())),
        answer(HOSTILE, finish="cut", output=400),
        answer("Mended."),
    )
    page.get_by_role("link", name="Rules", exact=True).click()
    page.get_by_role("link", name="New rule").click()
    page.get_by_label("Id", exact=True).fill("from-the-form")
    page.get_by_label("Models").fill("nowhere/model")
    page.get_by_label("Prompt", exact=True).fill("Write about\n{{ inputs.product }}.")
    page.get_by_label("Max tokens").fill("400")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Models")).to_have_accessible_description(
        re.compile("unknown provider 'nowhere'")
    )
    expect(page.get_by_label("Models")).to_be_focused()
    page.get_by_label("Models").fill(model.model)
    page.get_by_role("button", name="Save").click()

    page.get_by_role("button", name="Generate now").click()
    expect(page.get_by_label("product")).to_have_accessible_description(re.compile("needs it"))
    page.get_by_label("product").fill("ถ้วยทอง")
    page.get_by_role("button", name="Generate now").click()
    expect(page.get_by_role("status")).to_contain_text("Generating")
    go.set()
    expect(page.locator("#result pre")).to_have_text(HOSTILE)
    expect(page.get_by_role("status")).to_have_count(0)
    assert model.seen[0].prompt == "Write about\nถ้วยทอง."

    page.get_by_role("button", name="Generate now").click()
    expect(page.locator("#result")).to_contain_text("Raise max_tokens")
    page.get_by_role("link", name="Calls and cost").click()
    expect(page.locator("main")).to_contain_text("400 of 400 output tokens")
    expect(page.locator("details pre")).to_have_text(HOSTILE)
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("main")).to_contain_text("Mended.")

    page.get_by_role("link", name="Usage").click()
    expect(page.locator("main")).to_contain_text("text:truncated")
    with page.expect_download() as download:
        page.get_by_role("link", name="Calls CSV").click()
    assert "text:truncated" in download.value.path().read_text()
    page.get_by_role("button", name="Sign out").click()
    page.goto("/ui/runs")
    expect(page.get_by_label("API key")).to_be_visible()


def test_pictures_show_runs_cancel_and_no_page_overflows_a_phone(app, provider, page):
    painter = provider.script(picture(b'<svg xmlns="http://www.w3.org/2000/svg" width="900" height="9"/>'))
    painter.replies[0].body["output_format"] = "svg"
    slow = provider.script(answer(hold=threading.Event()))
    rule = app.rule(step(painter, name="picture", kind="image"), step(slow))
    run = app.generate(rule, key="k" * 200)
    until(lambda: slow.count)
    page.goto(f"/ui/runs/{run['id']}")
    expect(page.locator(".pictures img")).to_have_js_property("naturalWidth", 900)
    page.get_by_role("button", name="Cancel run").click()
    expect(page.locator("h1")).to_contain_text("cancelled")

    batch_id = send(app, app.rule(step(provider.script(cut_off()))), 50)["batch_id"]
    settled(app, batch_id)
    page.set_viewport_size({"width": 360, "height": 700})
    for path in (
        "rules",
        f"rules/{rule}",
        f"rules/{rule}/edit",
        "runs",
        f"runs/{run['id']}",
        "batches",
        "usage",
        "../",
    ):
        assert page.goto(f"/ui/{path}").ok
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
    expect(page.locator("main")).to_contain_text("all billed, and none was usable")
    page.goto(f"/ui/batches/{batch_id}")
    expect(page.locator("main")).to_contain_text("paused itself")
    page.get_by_role("button", name="Cancel batch").click()
    expect(page.locator("h1")).to_contain_text("finished")


def test_saving_the_editor_untouched_changes_nothing(app, page):
    arm = {
        "model": "openai/x",
        "effort": "low",
        "price": {"input": "1.5", "output": "2"},
        "params": {"stop": ["\n"]},
    }
    first = step(
        arm,
        "openai/y",
        prompt="\n  Two\nlines ",
        system="s",
        schema={},
        fallback_on=[],
        max_tokens={"items": "inputs.n"},
    )
    rule = app.rule(
        first,
        step("openai/z", name="p", kind="image", images=["{{ inputs.photo }}"]),
        step("openai/z", name="chat", prompt=None, messages="{{ inputs.chat }}", files=["{{ inputs.pdf }}"]),
        step("openai/z", name="shots", messages=[{"role": "user", "content": "A #1 {{ inputs.s }}\n"}]),
        inputs={"n": 2, "s": "007"},
        daily_cap=0,
    )
    before = app.get(f"/rules/{rule}")
    page.goto(f"/ui/rules/{rule}/edit")
    page.get_by_role("button", name="Add a step").click()
    page.get_by_role("button", name="Remove").last.click()
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("heading", name="Inputs")).to_be_visible()
    assert app.get(f"/rules/{rule}") | {"updated_at": None} == before | {"updated_at": None}


def test_a_request_from_another_site_does_nothing(app, provider):
    rule = app.rule(step(provider.script(answer())))
    with httpx.Client(base_url=app.url, trust_env=False) as browser:
        assert browser.post(f"/ui/rules/{rule}/generate").headers["location"] == "/ui/sign-in"
        cookie = browser.post("/ui/sign-in", data={"key": KEY}).headers["set-cookie"]
        assert ("HttpOnly" in cookie, "SameSite=lax" in cookie, KEY in cookie) == (True, True, False)
        token = {"csrf": re.search(r'name="csrf" value="(.+?)"', browser.get("/").text)[1]}
        for data, headers in (
            ({}, {}),
            (token, {"sec-fetch-site": "same-site"}),
            (token, {"origin": "https://other.example"}),
        ):
            assert browser.post(f"/ui/rules/{rule}/generate", data=data, headers=headers).status_code == 403
        assert browser.post(f"/rules/{rule}/generate").status_code == 401
        assert app.get("/runs", rule=rule)["items"] == []
        assert browser.post(f"/ui/rules/{rule}/generate", data=token).status_code == 303
