"""What each model is sent. The table is held against pydantic-ai's profiles, which record live checks."""

import pytest
from pydantic_ai.models import known_model_names
from pydantic_ai.profiles.anthropic import anthropic_model_profile
from pydantic_ai.profiles.google import google_model_profile
from pydantic_ai.profiles.grok import grok_model_profile
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.providers.openrouter import OpenRouterProvider

from fullstop.errors import ConfigError
from fullstop.providers.models import family_of
from tests.harness.replies import answer

from .calls import judged, plan_of, sent, settings_with

GRADED = {"low", "medium", "high"}


def openai_efforts(name):
    profile = OpenAIProvider.model_profile(name)
    if not profile.get("openai_supports_reasoning"):
        return set()
    flags = {
        "none": "openai_supports_reasoning_effort_none",
        "minimal": "openai_supports_minimal_reasoning_effort",
        "max": "openai_responses_supports_max_reasoning_effort",
    }
    flagged = {effort for effort, flag in flags.items() if profile.get(flag)}
    return set(profile.get("openai_reasoning_efforts") or GRADED | {"xhigh"} | flagged)


def anthropic_efforts(name):
    profile = anthropic_model_profile(name)
    if not profile["anthropic_supports_effort"]:
        return GRADED | {"none", "minimal", "xhigh", "max"}  # Each is a budget.
    flagged = {effort for effort in ("xhigh", "max") if profile[f"anthropic_supports_{effort}_effort"]}
    return GRADED | flagged | (set() if profile["thinking_always_enabled"] else {"none"})


def gemini_efforts(name):
    profile = google_model_profile(name)
    if not profile["supports_thinking"]:
        return set()
    if not profile["google_supports_thinking_level"]:
        return GRADED | {"minimal"} | (set() if profile["thinking_always_enabled"] else {"none"})
    return {level.lower() for level in profile.get("google_thinking_levels", GRADED | {"minimal"})}


THEIR_EFFORTS = {
    "openai": openai_efforts,
    "anthropic": anthropic_efforts,
    "gemini": gemini_efforts,
    "xai": lambda name: set(grok_model_profile(name)["grok_reasoning_efforts"]),
}
# Models that their list no longer names, and that rules still do.
OLDER = {
    "openai": "gpt-4o gpt-4.1 o3 o4-mini gpt-5 gpt-5-mini gpt-5-pro gpt-5-chat-latest gpt-5.1 gpt-5.2"
    " gpt-5.2-chat-latest gpt-5.3-codex gpt-5.4-mini gpt-5.4-pro gpt-5.5 gpt-6-sol",
    "anthropic": "claude-sonnet-4-5 claude-opus-4-5 claude-opus-4-6 claude-opus-4-7 claude-opus-5 claude-sonnet-5",
    "gemini": "gemini-2.0-flash gemini-2.5-pro gemini-2.5-flash gemini-2.5-flash-lite gemini-2.5-flash-image"
    " gemini-3-pro-preview gemini-3-flash-preview gemini-3.5-flash gemini-3.7-flash gemma-3-27b-it gemma-4-31b-it",
    "xai": "grok-4.20 grok-4.20-0309-non-reasoning grok-4.5 grok-latest",
}
KNOWN = [name.replace("google:", "gemini:").split(":", 1) for name in known_model_names() if ":" in name]
MODELS = sorted(
    {(provider, name) for provider, name in KNOWN if provider in THEIR_EFFORTS}
    | {(provider, name) for provider, names in OLDER.items() for name in names.split()}
)
# The efforts that only one of the two tables has, and why.
DIFFERENCES = {
    "gpt-5.1": ({"xhigh"}, "their profile pins no set, and xhigh came with later models"),
    "gpt-5.3-codex": ({"none"}, "the other Codex models always reason, and low is never a 400"),
    "gemini-2.5-flash": ({"none"}, "it is rerouted; they correct this outside the profile"),
    "gemini-3-pro-image": ({"minimal", "medium"}, "their profile pins no set; we use Gemini 3 Pro's"),
    "gemini-3.1-flash-image": ({"low", "medium"}, "the Gemini API rejects them; they correct this elsewhere"),
    "gemini-nano-banana-2.1": ({"low"}, "the Gemini API rejects it; they correct this elsewhere"),
    "grok-4.7": ({"xhigh"}, "their profile notes that it is taken, and does not map it yet"),
}


@pytest.mark.parametrize(("provider", "name"), MODELS)
def test_the_efforts_agree_with_an_independent_source(provider, name):
    ours = set(family_of(provider, name).efforts)
    assert ours ^ THEIR_EFFORTS[provider](name) == DIFFERENCES.get(name, [set()])[0]


@pytest.mark.parametrize("name", [name for provider, name in MODELS if provider == "anthropic"])
def test_claudes_limits_and_switches_agree_with_it_too(name):
    ours, theirs = family_of("anthropic", name), anthropic_model_profile(name)
    assert ours.output_limit == theirs["anthropic_max_output_tokens"]
    assert (ours.thinking == "adaptive") == theirs["anthropic_supports_adaptive_thinking"]
    assert (ours.thinking_off == "between_tools") == theirs["anthropic_disables_thinking_with_between_tools"]
    assert (ours.schemas == "anthropic") == theirs["supports_json_schema_output"]


@pytest.mark.parametrize(
    "name",
    [
        *("google/gemini-3.5-flash", "google/gemini-4-argon", "mistralai/mistral-large-4-0", "z-ai/glm-5.3"),
        *(
            "anthropic/claude-sonnet-5.5",
            "x-ai/grok-latest",
            "moonshotai/kimi-k2-thinking",
            "openai/gpt-oss-120b",
        ),
    ],
)
def test_a_route_that_must_reason_gets_low_for_none(name):
    assert OpenRouterProvider.model_profile(name)["thinking_always_enabled"]
    assert sent({"model": f"openrouter/{name}", "effort": "none"})["reasoning"] == {"effort": "low"}


ADAPTIVE = {"thinking": {"type": "adaptive"}}


@pytest.mark.parametrize(
    ("model", "effort", "expected"),
    [
        ("gemini/gemini-3.7-flash", "none", {"thinkingConfig": {"thinkingLevel": "LOW"}}),
        ("gemini/gemini-3-flash-preview", "none", {"thinkingConfig": {"thinkingLevel": "MINIMAL"}}),
        ("gemini/gemma-4-31b-it", "none", {"thinkingConfig": {"thinkingLevel": "MINIMAL"}}),
        ("gemini/gemini-3.1-pro-preview", "max", {"thinkingConfig": {"thinkingLevel": "HIGH"}}),
        ("gemini/gemini-2.5-flash", "none", {"thinkingConfig": {"thinkingBudget": 512}}),
        ("vertex/gemini-2.5-flash", "none", {"thinkingConfig": {"thinkingBudget": 0}}),
        ("gemini/gemini-2.0-flash", "high", {"thinkingConfig": None}),
        ("mistral/mistral-large-latest", "none", {"reasoning_effort": "low"}),
        ("mistral/mistral-small-latest", "low", {"reasoning_effort": "high", "max_tokens": 32_768}),
        ("xai/grok-4.20", "high", {"reasoning_effort": None}),
        ("openai/gpt-4o", "high", {"reasoning_effort": None}),
        ("openai/gpt-5.4", "minimal", {"reasoning_effort": "low"}),
        ("openai/gpt-6-sol", "max", {"reasoning_effort": "xhigh"}),
        ("openai-responses/gpt-6-sol", "max", {"reasoning": {"effort": "max"}}),
        ("bedrock-responses/openai.gpt-5.4", "minimal", {"reasoning": {"effort": "low"}}),
        ("anthropic/claude-sonnet-4-6", "xhigh", ADAPTIVE | {"output_config": {"effort": "max"}}),
        ("vertex-anthropic/claude-opus-4-8@default", "low", ADAPTIVE | {"output_config": {"effort": "low"}}),
        ("anthropic/claude-sonnet-5-5", "none", {"thinking": {"type": "between_tools"}}),
        ("anthropic/claude-opus-5-6", "none", ADAPTIVE | {"output_config": {"effort": "low"}}),
        ("ollama/a-new-model", "xhigh", {"reasoning_effort": "xhigh"}),
    ],
)
def test_an_effort_goes_to_the_nearest_that_the_model_takes(model, effort, expected):
    body = sent({"model": model, "effort": effort})
    assert {name: body.get("generationConfig", body).get(name) for name in expected} == expected


def test_the_config_file_adds_and_overrides_models(tmp_path):
    config = """
        [models."openai/gpt-7*"]
        output_limit = 20000
        efforts = ["medium", "high"]
        schemas = "none"
        [models."azure/shop-prod"]
        like = "gpt-5.4"
    """
    settings = settings_with(tmp_path, config)
    body = sent(
        {"model": "openai/gpt-7-mini", "effort": "none"}, settings=settings, schema={"type": "object"}
    )
    assert (body["reasoning_effort"], body["max_completion_tokens"]) == ("medium", 20_000)
    assert "response_format" not in body
    deployment = {"model": "azure/shop-prod", "effort": "minimal"}
    assert plan_of(deployment, settings).arms[0].effort == "low"
    assert judged(answer(), deployment, settings=settings).cost == "0.00055"


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ('[models."nowhere/m"]', "no provider named 'nowhere'"),
        ('models."openai/m".efforts = ["huge"]', "efforts"),
    ],
)
def test_a_wrong_model_entry_is_named(tmp_path, config, words):
    with pytest.raises(ConfigError, match=words):
        settings_with(tmp_path, config)
