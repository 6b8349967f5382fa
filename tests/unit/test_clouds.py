"""Each cloud is sent what its maker's SDK sends. Both are pointed at the same server on loopback."""

import anthropic
import httpx
import openai
import pytest
from fullstop.worker import wires
from google import genai
from google.oauth2.credentials import Credentials

from tests.harness.provider import Provider
from tests.harness.replies import failure

from .calls import prepared, settings_with

KEY = "a-key-for-the-test"
ENVIRONMENT = {
    "AZURE_OPENAI_ENDPOINT": "https://shop.openai.azure.com/",
    "AWS_REGION": "eu-west-1",
    "ANTHROPIC_FOUNDRY_RESOURCE": "shop",
    "GOOGLE_CLOUD_PROJECT": "shop",
    "GOOGLE_CLOUD_LOCATION": "eu",
} | dict.fromkeys(["AZURE_OPENAI_API_KEY", "AWS_BEARER_TOKEN_BEDROCK", "ANTHROPIC_FOUNDRY_API_KEY"], KEY)


def azure(**where):
    """Azure's v1 API is called with the plain client."""
    return openai.OpenAI(api_key=KEY, **(where or {"base_url": "https://shop.openai.azure.com/openai/v1"}))


def bedrock(**where):
    return openai.BedrockOpenAI(api_key=KEY, aws_region="eu-west-1", **where)


CLIENTS = {
    "azure": azure,
    "azure-responses": azure,
    "bedrock": bedrock,
    "bedrock-responses": bedrock,
    "bedrock-anthropic": lambda **where: anthropic.AnthropicBedrockMantle(
        api_key=KEY, aws_region="eu-west-1", **where
    ),
    "vertex-anthropic": lambda **where: anthropic.AnthropicVertex(
        access_token=KEY, project_id="shop", region="eu", **where
    ),
    "foundry-anthropic": lambda **where: anthropic.AnthropicFoundry(
        api_key=KEY, **(where or {"resource": "shop"})
    ),
}


@pytest.fixture(scope="module")
def server():
    return Provider()


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("name", CLIENTS)
def test_a_cloud_is_sent_what_its_sdk_sends(server, tmp_path, name, stream):
    script, settings = server.script(failure(400)), settings_with(tmp_path, **ENVIRONMENT)
    _, arm, prompt, cap = prepared({"model": f"{name}/{script.name}", "stream": stream}, settings=settings)
    path, body, headers = wires.request(arm, prompt, cap)
    url, theirs = arm.provider.url(path), CLIENTS[name]().base_url
    assert (url.scheme, url.host) == (theirs.scheme, theirs.host)

    headers |= arm.provider.request_headers(KEY if arm.provider.auth == "google" else None)
    httpx.post(server.url + url.path, json=body, headers=headers, trust_env=False)
    client = CLIENTS[name](base_url=server.url + theirs.path)
    asked = {"model": script.name, **({"stream": True} if stream else {})}
    turns = [{"role": "user", "content": prompt.text}]
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)):
        if arm.wire == "anthropic":
            client.messages.create(**asked, messages=turns, max_tokens=cap)
        elif arm.wire == "responses":
            client.responses.create(**asked, input=body["input"], max_output_tokens=cap, store=False)
        else:
            usage = {"stream_options": {"include_usage": True}} if stream else {}
            client.chat.completions.create(**asked, **usage, messages=turns, max_completion_tokens=cap)

    ours, sdk = script.seen
    assert ours.path == sdk.path.partition("?")[0]
    # The SDK has moved to a version that refuses `temperature`.
    pinned = {"anthropic_version": "vertex-2023-10-16"} if "anthropic_version" in sdk.body else {}
    assert ours.body == sdk.body | pinned
    (credential,) = [(header, value) for header, value in ours.headers.items() if KEY in value]
    assert credential in sdk.headers.items()


@pytest.mark.parametrize("place", ["global", "us", "eu", "asia-southeast1"])
def test_vertex_has_the_host_that_its_sdk_uses(tmp_path, place):
    sdk = genai.Client(vertexai=True, project="shop", location=place, credentials=Credentials(KEY))
    ours = settings_with(tmp_path, **ENVIRONMENT | {"GOOGLE_CLOUD_LOCATION": place}).providers["vertex"]
    assert ours.base_url == f"{sdk._api_client._http_options.base_url}v1/projects/shop/locations/{place}"


def test_a_cloud_that_is_not_set_up_names_the_variable(tmp_path):
    assert settings_with(tmp_path).providers["bedrock"].missing_setting() == "AWS_REGION"
    bedrock = settings_with(tmp_path, AWS_REGION="eu-west-1").providers["bedrock-anthropic"]
    assert bedrock.missing_setting() == "AWS_BEARER_TOKEN_BEDROCK"
