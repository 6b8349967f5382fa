"""The clouds' addresses and keys, from the variables that their makers' SDKs read."""

from collections.abc import Mapping
from typing import Any

_KEY_VARIABLES = {
    "azure": "AZURE_OPENAI_API_KEY",
    "bedrock": "AWS_BEARER_TOKEN_BEDROCK",
    "foundry": "ANTHROPIC_FOUNDRY_API_KEY",
}


def settings(provider: str, environment: Mapping[str, str]) -> dict[str, Any]:
    """What the environment adds to a preset."""
    cloud, _, wire = provider.partition("-")
    found: dict[str, Any] = {}
    if url := _base_url(cloud, wire, environment):
        found["base_url"] = url
    own_key = environment.get(f"{cloud.upper()}_{'ANTHROPIC_' * (wire == 'anthropic')}API_KEY")
    if cloud in _KEY_VARIABLES and not own_key:
        found["api_key_env"] = _KEY_VARIABLES[cloud]
    if provider == "vertex-anthropic" and _location(wire, environment) != "global":
        found["price_factor"] = "1.1"  # The list has the global endpoint's prices.
    return found


def address_variable(provider: str) -> str | None:
    """The variable from which a cloud's address is made."""
    return {
        "azure": "AZURE_OPENAI_ENDPOINT",
        "bedrock": "AWS_REGION",
        "foundry": "ANTHROPIC_FOUNDRY_RESOURCE",
        "vertex": "GOOGLE_CLOUD_PROJECT",
    }.get(provider.partition("-")[0])


def _base_url(cloud: str, wire: str, environment: Mapping[str, str]) -> str | None:
    given = environment.get(address_variable(cloud) or "")
    if cloud == "bedrock":
        given = given or environment.get("AWS_DEFAULT_REGION")
    elif cloud == "vertex" and wire == "anthropic":
        given = environment.get("ANTHROPIC_VERTEX_PROJECT_ID") or given
    if not given:
        return None
    match cloud:
        case "azure":
            given = given if "://" in given else f"https://{given}"
            return f"{given.rstrip('/').removesuffix('/v1').removesuffix('/openai')}/openai/v1"
        case "bedrock":
            return f"https://bedrock-mantle.{given}.api.aws/{'anthropic' if wire == 'anthropic' else 'openai/v1'}"
        case "foundry":
            return f"https://{given}.services.ai.azure.com/anthropic"
    place = _location(wire, environment)
    hosts = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}
    return f"https://{hosts.get(place, f'{place}-aiplatform')}.googleapis.com/v1/projects/{given}/locations/{place}"


def _location(wire: str, environment: Mapping[str, str]) -> str:
    own = environment.get("CLOUD_ML_REGION") if wire == "anthropic" else None
    return own or environment.get("GOOGLE_CLOUD_LOCATION") or "global"
