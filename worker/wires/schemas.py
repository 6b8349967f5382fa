"""Fitting a step's schema to what a provider accepts. The guard always validates the schema as written."""

from typing import Any

from fullstop.common import jsontext
from fullstop.rules.prompts import Prompt

_STRICT_WORDS = {
    *(
        "type",
        "properties",
        "required",
        "additionalProperties",
        "items",
        "enum",
        "anyOf",
        "description",
        "title",
    ),
    *("minItems", "maxItems", "minimum", "maximum"),
}
_SHAPING_WORDS = {
    "$ref",
    "allOf",
    "oneOf",
    "not",
    "if",
    "patternProperties",
    "prefixItems",
    "dependentSchemas",
}


def _parts(schema: dict[str, Any]) -> list[Any]:
    return [
        *schema.get("properties", {}).values(),
        *schema.get("anyOf", ()),
        *([schema["items"]] if "items" in schema else []),
    ]


def is_plain(schema: Any, closed: bool) -> bool:
    """Uses only keywords that OpenAI's strict mode and Gemini both know. Strict mode also needs it closed."""
    if (
        not isinstance(schema, dict)
        or not schema.keys() <= _STRICT_WORDS
        or not {"type", "anyOf"} & schema.keys()
    ):
        return False
    kinds = _types(schema)
    if closed and "object" in kinds:
        every = set(schema.get("required", ())) == schema.get("properties", {}).keys()
        if schema.get("additionalProperties") is not False or not every or "properties" not in schema:
            return False
    if "array" in kinds and "items" not in schema:
        return False
    return all(is_plain(part, closed) for part in _parts(schema))


def skeleton(schema: Any) -> dict[str, Any] | None:
    """The shape alone, with objects closed: the subset every provider takes. None if the shape needs more."""
    if not isinstance(schema, dict) or schema.keys() & _SHAPING_WORDS:
        return None
    kept = {name: schema[name] for name in ("type", "description", "enum") if name in schema}
    if any(isinstance(choice, dict | list) for choice in kept.get("enum", ())):
        return None
    kinds = _types(schema)
    if "anyOf" in schema:
        kept["anyOf"] = [skeleton(part) for part in schema["anyOf"]]
        return None if kinds or None in kept["anyOf"] else kept
    if "array" in kinds:
        kept["items"] = skeleton(schema.get("items"))
    if "object" in kinds:
        properties, required = schema.get("properties"), schema.get("required", [])
        if not properties or schema.get("additionalProperties") or not set(required) <= properties.keys():
            return None
        kept["properties"] = {name: skeleton(part) for name, part in properties.items()}
        kept |= {"required": required, "additionalProperties": False}
    return kept if kinds and None not in _parts(kept) else None


def _types(schema: dict[str, Any]) -> list[str]:
    kinds = schema.get("type", [])
    return kinds if isinstance(kinds, list) else [kinds]


def system_for(prompt: Prompt, sent: dict[str, Any] | None) -> str | None:
    """Whatever of the schema the provider is not given, the model is told in words."""
    if prompt.schema is None or sent == prompt.schema:
        return prompt.system
    told = f"Answer with JSON only. It must match this JSON Schema: {jsontext.dumps(prompt.schema)}"
    return f"{prompt.system}\n\n{told}" if prompt.system else told
