"""What the chat and Responses wires ask for in the same way."""

from fullstop.plan import ArmPlan, Prompt

from . import schemas
from .reading import Json


def effort(arm: ArmPlan) -> str | None:
    if arm.spec.effort != "none":
        return arm.spec.effort
    # A model that is known not to reason would reject the parameter.
    if arm.family.output_limit and not arm.family.reasons and not arm.spec.reasoning_model:
        return None
    return arm.family.least_effort


def output_format(arm: ArmPlan, prompt: Prompt) -> Json | None:
    """Both formats demand an object at the root."""
    schema, mode = prompt.schema, arm.provider.structured_output
    if schema is None or schema.get("type") != "object" or mode == "none" or not arm.family.takes_schema:
        return None
    if mode == "json_object":
        return {"type": "json_object"}
    # A router hands the schema on, and Anthropic rejects most keywords.
    if "claude" in arm.name and (schema := schemas.skeleton(schema)) is None:
        return None
    strict = "anyOf" not in schema and schemas.is_plain(schema, closed=True)
    return {"type": "json_schema", "name": "output", "schema": schema, "strict": strict}


def system(prompt: Prompt, output: Json | None) -> str | None:
    return schemas.system_for(prompt, output.get("schema") if output else None)
