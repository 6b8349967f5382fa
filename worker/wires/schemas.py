"""Telling the model the part of a schema that its provider is not given."""

from fullstop.common import jsontext
from fullstop.rules.plan import ArmPlan
from fullstop.rules.prompts import Prompt


def system_for(arm: ArmPlan, prompt: Prompt) -> str | None:
    fitted = arm.fitted(prompt.schema)
    if prompt.schema is None or (fitted and fitted.complete):
        return prompt.system
    told = f"Answer with JSON only. It must match this JSON Schema: {jsontext.dumps(prompt.schema)}"
    return f"{prompt.system}\n\n{told}" if prompt.system else told
