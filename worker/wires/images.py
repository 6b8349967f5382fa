"""OpenAI's images endpoints, which xAI copies."""

from fullstop.rules.plan import ArmPlan
from fullstop.rules.prompts import Prompt

from ..completion import Completion
from . import openai_style, reading
from .reading import Json, children, text
from .streams import Stream

__all__ = ["Stream", "build", "read"]


def build(arm: ArmPlan, prompt: Prompt, cap: int | None) -> tuple[str, Json, dict[str, str]]:
    body: Json = {
        "model": arm.name,
        "prompt": f"{prompt.system}\n\n{prompt.text}" if prompt.system else prompt.text,
    }
    grok = arm.name.startswith("grok")
    # These send a link unless told otherwise. GPT image models reject the parameter.
    if grok or arm.name.startswith("dall-e"):
        body["response_format"] = "b64_json"
    if not prompt.images:
        return "/images/generations", body, {}
    body["images"] = [
        {"type": "image_url", "url": url} if grok else {"image_url": url} for url in prompt.images
    ]
    return "/images/edits", body, {}


def read(body: Json, completion: Completion) -> None:
    openai_style.read_usage(body, completion)
    for usage in completion.usage:
        if not any(reading.dig(body, "usage", f"{side}_tokens_details") for side in ("output", "completion")):
            usage.output_image_tokens = usage.output_tokens or 0
    if not body.keys() & {"data", "usage", "created", "error"}:
        raise reading.Malformed("it has no data")
    for item in children(body, "data"):
        if encoded := text(item, "b64_json"):
            # The guard takes the media type from the bytes.
            reading.add_image(completion, "image/png", encoded.rpartition(",")[2])
        elif found := reading.split_data_url(text(item, "url")):
            reading.add_image(completion, *found)
        elif url := text(item, "url"):
            reading.note_block(completion, "image_url")
            completion.text = url  # Kept on the usage row, so that the paid picture can still be had.
