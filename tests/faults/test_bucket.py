"""Blobs in a bucket, on a real S3 server that checks signatures."""

import json
import uuid
from contextlib import closing

import pytest

from tests.harness import load, s3, until
from tests.harness.replies import answer, noise, picture
from tests.harness.stack import step

from .test_hosting import failures

pytestmark = pytest.mark.skipif(not s3.is_installed(), reason="python3-swift is not installed")
PICTURE = noise(300)
PHOTO = load.photo(1, 100_000)


@pytest.fixture(scope="module")
def server():
    with closing(s3.S3()) as started:
        yield started


@pytest.fixture
def prefix():
    return uuid.uuid4().hex


def painting(app, model, **fields):
    return app.rule(step(model, name="picture", kind="image"), **fields)


def served(app, run):
    return app.http.get(run["outputs"]["picture"][0]["url"])


def test_a_value_is_stored_once_served_reused_and_pruned(build, provider, server, prefix):
    settings = server.settings(prefix)
    # The keys stay in the environment, so that nothing is ever looked for elsewhere.
    in_dotenv = {name: settings.pop(name) for name in ("FULLSTOP_BLOB_URL", "AWS_REGION")}
    app = build(env=settings)
    (app.folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in in_dotenv.items()))
    app.start()
    model = provider.script(picture(PICTURE))
    rule = painting(app, model, reuse_seconds=600)
    started = [app.generate(rule, key=shop, labels={"shop": shop}, inputs={"photo": PHOTO}) for shop in "ab"]
    first, second = map(app.ended, started)
    stored = sorted([len(PICTURE), len(json.dumps({"photo": PHOTO})) - 1])
    assert server.sizes(prefix) == stored
    assert load.count(app, "blobs", "place = 'bucket' AND length(data) = 0") == load.count(app, "blobs") == 2
    assert served(app, first).content == PICTURE
    assert app.http.get(first["inputs_url"]).json() == {"photo": PHOTO}
    assert served(app, app.run(rule, key="b", inputs={"photo": PHOTO})).content == PICTURE
    assert model.count == 2 and failures(app) == {}

    app.cli("prune", "--label", "shop=a")
    assert server.sizes(prefix) == stored and served(app, second).content == PICTURE
    app.cli("prune", "--older-than", "0s")
    assert server.sizes(prefix) == [] and load.count(app, "blobs") == 0


def test_a_bucket_that_is_down_loses_nothing(start, provider, server, prefix):
    app = start(env=server.settings(prefix), workers=1)
    model, writer = provider.script(picture(PICTURE), picture(noise(200))), provider.script(answer())
    rule = painting(app, model)
    before = app.run(rule, inputs={"photo": PHOTO})
    server.crash()
    try:
        during = app.run(rule, inputs={"photo": load.photo(2, 100_000)})
        assert served(app, during).content == noise(200)
        refused = served(app, before)
        assert (refused.status_code, refused.json()["code"]) == (503, "bucket_unavailable")
        assert "no answer" in failures(app)["bucket"]
        # Its photo is in the bucket, so the run waits for it.
        waits = app.generate(
            app.rule(step(writer, prompt="{{ inputs.photo | length }}")), inputs={"photo": PHOTO}
        )
        until(lambda: app.get(f"/runs/{waits['id']}")["status"] == "running")
        assert "next prune" in app.cli("prune", "--older-than", "0s", check=False).stderr
    finally:
        server.start()
    assert app.ended(waits)["status"] == "succeeded" and writer.seen[0].prompt == str(len(PHOTO))
    app.cli("prune", "--older-than", "0s")
    assert server.sizes(prefix) == [] and load.count(app, "blobs") == 0
    assert model.count == 2 and s3.SECRET not in app.logs()


def test_a_wrong_secret_is_named_and_never_shown(start, provider, server, prefix):
    wrong = "wr0ng5ecret9c2e7a4d1b"
    app = start(env=server.settings(prefix) | {"AWS_SECRET_ACCESS_KEY": wrong, "FULLSTOP_LOG_LEVEL": "debug"})
    run = app.run(painting(app, provider.script(picture(PICTURE))))
    assert served(app, run).content == PICTURE and server.sizes(prefix) == []
    said = failures(app)["bucket"]
    assert "SignatureDoesNotMatch" in said and "SignatureDoesNotMatch" in app.logs()
    assert not any(secret in app.logs() + said for secret in (wrong, s3.KEY, "Signature="))
