"""What is known about model families. The first pattern that matches a model's name wins."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    output_limit: int | None = None
    reasons: bool = False
    # The effort sent for `none` where thinking cannot be turned off.
    least_effort: str = "none"
    # Thinking is sized in tokens, and a named effort is rejected.
    thinking_budget: bool = False
    takes_schema: bool = True
    # The most input tokens one image is taken to cost, for budgets.
    image_tokens: int = 8000


_FAMILIES = {
    r"gpt-(3\.5|4$|4-)": Family(4096, takes_schema=False),
    r"gpt-4o-2024-05": Family(4096, takes_schema=False),
    r"gpt-4o-mini": Family(16_384, image_tokens=50_000),
    r"gpt-4o|chatgpt-4o|gpt-5.*-chat": Family(16_384),
    r"gpt-4\.1": Family(32_768),
    r"o[134]($|-)": Family(100_000, True, "low"),
    r"gpt-5($|-mini|-nano|-\d)": Family(128_000, True, "minimal"),
    r"gpt-5.*-pro": Family(128_000, True, "high"),
    r"gpt-5\.\d+($|-\d|-mini|-nano|-sol|-terra|-luna)|gpt-6-(sol|luna)|gpt-6\.1-terra": Family(128_000, True),
    r"gpt-[5-9]": Family(128_000, True, "low"),
    r"gpt-oss": Family(65_536, True, "low"),
    r"claude-3-(haiku|sonnet|opus)": Family(4096, takes_schema=False),
    r"claude-3[.-]5": Family(8192, takes_schema=False),
    r"claude-opus-4($|[.-][01]($|-)|-\d{8})": Family(32_000, True, thinking_budget=True, takes_schema=False),
    r"claude-(3[.-]7|sonnet-4($|-0|-\d{8}))": Family(64_000, True, thinking_budget=True, takes_schema=False),
    r"claude-(haiku|sonnet)-4[.-]5": Family(64_000, True, thinking_budget=True),
    r"claude-opus-4[.-]5": Family(64_000, True),
    r"claude-(fable|mythos|(opus|sonnet)-5[.-][5-9])": Family(128_000, True, "low"),
    r"claude-": Family(128_000, True),
    r"gemini-.*lite-image": Family(4096),
    r"gemini-.*(image|banana)": Family(32_768),
    r"gemini-(1\.|2\.0)": Family(8192),
    r"gemini-2\.5-pro": Family(65_536, True, "minimal", thinking_budget=True),
    r"gemini-2\.5": Family(65_536, True, thinking_budget=True),
    r"gemini-.*pro": Family(65_536, True, "low"),
    r"gemini-": Family(65_536, True),
    r"deepseek-(chat|v3$)": Family(8192),
    r"deepseek-(reasoner|r1|v4|flash)": Family(65_536, True),
    r"grok-(2|3$|.*non-reasoning|imagine)": Family(),
    r"grok-": Family(None, True, "low"),
    r"qwen3\.\d-27b": Family(16_384, True),
    r"magistral|qwq|qwen3(?!.*(coder|instruct))": Family(None, True),
}


def family_of(model: str) -> Family:
    """`model` may carry a router's prefix, as in `anthropic/claude-opus-5`, or be a fine-tune."""
    name = model.lower().rpartition("/")[2].removeprefix("ft:").partition(":")[0]
    return next((family for pattern, family in _FAMILIES.items() if re.match(pattern, name)), Family())
