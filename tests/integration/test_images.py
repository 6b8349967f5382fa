"""Image steps, reference images and signed URLs."""

import httpx
import pytest

from fullstop.common import signing
from tests.harness.provider import Reply
from tests.harness.replies import PNG, PNG_URL, answer, body, picture
from tests.harness.stack import step

BASE64 = PNG_URL.partition(",")[2]
OPENROUTER = body("chat", ["Here."])
OPENROUTER["choices"][0]["message"]["images"] = [{"type": "image_url", "image_url": {"url": PNG_URL}}]
GEMINI = body("gemini", ["Here."])
GEMINI["candidates"][0]["content"]["parts"].append({"inlineData": {"mimeType": "image/png", "data": BASE64}})


def fetch(url):
    return httpx.get(url, trust_env=False)


@pytest.mark.parametrize(
    ("name", "reply", "asked"),
    [
        ("openai", picture(), b'"images"'),
        ("openrouter", Reply(OPENROUTER), b'"modalities"'),
        ("gemini", Reply(GEMINI), b'"IMAGE"'),
    ],
)
def test_a_picture_of_the_users_product_is_served_without_a_key(app, provider, name, reply, asked):
    script = provider.script(reply)
    arm = {"model": f"{name}/{script.name}", "price": {"image": "0.04"}}
    run = app.run(
        app.rule(step(arm, name="picture", kind="image", images=["{{ inputs.photo }}"])),
        inputs={"photo": PNG_URL},
    )
    assert asked in script.seen[0].raw
    assert BASE64.encode() in script.seen[0].raw
    (image,) = run["outputs"]["picture"]
    response = fetch(image["url"])
    assert (response.content, response.headers["content-type"], image["media_type"]) == (
        PNG,
        "image/png",
        "image/png",
    )
    assert run["cost_usd"] == "0.04"


def test_an_image_url_works_only_as_signed_and_until_it_expires(app, provider):
    url = app.run(app.rule(step(provider.script(picture()), kind="image")))["outputs"]["caption"][0]["url"]
    path = url.partition("?")[0]
    secret = app.sql("SELECT value FROM secrets")[0]["value"]
    signed = [
        f"{path}?token={signing.sign(secret, path.rpartition('/')[2], expires)}" for expires in (2**33, 1)
    ]
    assert fetch(signed[0]).status_code == 200
    for wrong in (path, url[:-1], url.replace(".0?", ".1?"), signed[1]):
        assert fetch(wrong).status_code == 403


def test_a_failed_picture_keeps_the_caption_and_resume_pays_only_for_the_picture(app, provider):
    caption = provider.script(answer("A gold cup."))
    painter = provider.script(
        Reply({"data": [], "usage": {"input_tokens": 50, "output_tokens": 10}}), picture()
    )
    failed = app.run(
        app.rule(step(caption), step(painter, name="picture", kind="image", prompt="{{ steps.caption }}"))
    )
    assert failed["outputs"] == {"caption": "A gold cup."}
    assert [(call["tag"], call["cost_usd"]) for call in app.calls(failed)][1] == ("picture:empty", "0.0015")
    resumed = app.ended(app.post(f"/runs/{failed['id']}/resume"))
    assert fetch(resumed["outputs"]["picture"][0]["url"]).content == PNG
    assert (caption.count, painter.count, painter.seen[1].body["prompt"]) == (1, 2, "A gold cup.")


@pytest.mark.parametrize("reference", ["picture", "steps.picture", "{{ steps.picture }}"])
def test_a_later_step_sees_an_earlier_picture_even_after_a_resume(app, provider, reference):
    painter, critic = provider.script(picture()), provider.script(answer(""), answer())
    failed = app.run(app.rule(step(painter, name="picture", kind="image"), step(critic, images=[reference])))
    assert app.ended(app.post(f"/runs/{failed['id']}/resume"))["status"] == "succeeded"
    assert [seen.prompt[1]["image_url"]["url"] for seen in critic.seen] == [PNG_URL] * 2
    assert painter.count == 1


def test_a_url_goes_to_the_provider_and_is_never_fetched(app, provider):
    shop, model = provider.script(Reply(PNG)), provider.script(answer())
    url = f"{provider.url}/{shop.name}.png"
    app.run(app.rule(step(model, images=[url])))
    assert (model.seen[0].prompt[1]["image_url"]["url"], shop.count) == (url, 0)
