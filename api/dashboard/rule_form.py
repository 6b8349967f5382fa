"""A rule as the fields of a form, and back. A field's name is its path in the rule, as errors give it."""

import json
from typing import Any

from fullstop.common import files
from fullstop.errors import Problem

_RULE_TEXT = ("daily_budget_usd", "timezone", "schedule", "webhook")
_RULE_DATA = ("inputs", "daily_cap", "reuse_seconds", "history")
_STEP_TEXT = ("name", "kind", "system", "prompt")
_STEP_DATA = ("max_tokens", "timeout_seconds", "schema", "fallback_on", "messages")
_STEP_LINES = ("models", "images", "files")
Json = dict[str, Any]
Fields = dict[str, str]


def to_fields(rule: Json) -> Fields:
    def data(value: Any, name: str) -> str:
        if name == "messages" and isinstance(value, str):
            return value
        indent = 2 if name in ("inputs", "schema", "messages") else None
        return (
            ""
            if value is None or (name == "inputs" and not value)
            else json.dumps(value, ensure_ascii=False, indent=indent)
        )

    fields = {name: str(rule.get(name, "")) for name in _RULE_TEXT} | {
        "paused": "on" * rule.get("paused", False)
    }
    fields |= {name: data(rule.get(name), name) for name in _RULE_DATA}
    for i, step in enumerate(rule["steps"]):
        fields |= {f"steps.{i}.{name}": step.get(name) or "" for name in _STEP_TEXT}
        fields |= {f"steps.{i}.{name}": data(step.get(name), name) for name in _STEP_DATA}
        for name in _STEP_LINES:
            lines = (line if isinstance(line, str) else data(line, name) for line in step.get(name) or ())
            fields[f"steps.{i}.{name}"] = "\n".join(lines)
    return fields


def step_count(fields: Fields) -> int:
    return next(i for i in range(len(fields) + 1) if f"steps.{i}.name" not in fields)


def without_step(fields: Fields, removed: int) -> Fields:
    kept = {name: value for name, value in fields.items() if not name.startswith("steps.")}
    for new, old in enumerate(i for i in range(step_count(fields)) if i != removed):
        names = (*_STEP_TEXT, *_STEP_DATA, *_STEP_LINES)
        kept |= {f"steps.{new}.{name}": fields.get(f"steps.{old}.{name}", "") for name in names}
    return kept


def to_rule(fields: Fields) -> Json:
    errors: list[Json] = []

    def parsed(field: str, text: str) -> Any:
        if field.endswith(".messages") and text.lstrip().startswith(("{{", "{%")):
            return text
        try:
            return files.parse(text, ".yaml")
        except ValueError as error:
            errors.append({"field": field, "message": f"this is neither JSON nor YAML: {error}"})

    def section(prefix: str, texts: tuple[str, ...], data: tuple[str, ...]) -> Json:
        given = {name: text for name in (*texts, *data) if (text := fields.get(prefix + name, "")).strip()}
        return {
            name: parsed(prefix + name, text)
            if name in data
            else text
            if name in ("system", "prompt")
            else text.strip()
            for name, text in given.items()
        }

    rule: Json = section("", _RULE_TEXT, _RULE_DATA) | {"paused": bool(fields.get("paused")), "steps": []}
    for i in range(step_count(fields)):
        models, images, pdfs = (
            [line.strip() for line in fields.get(f"steps.{i}.{name}", "").split("\n") if line.strip()]
            for name in _STEP_LINES
        )
        arms = [parsed(f"steps.{i}.models", line) if line.startswith("{") else line for line in models]
        rule["steps"].append(
            section(f"steps.{i}.", _STEP_TEXT, _STEP_DATA)
            | {"models": arms, "images": images, "files": pdfs or None}
        )
    if errors:
        raise Problem(422, "invalid", "", errors=errors)
    return rule


def errors_by_field(problem: Problem, fields: Fields) -> Fields:
    """Each error goes to the field whose name its path starts with. The rest go under the empty name."""
    found: Fields = {}
    for error in problem.extra.get("errors") or [{"field": "", "message": problem.detail}]:
        path = error["field"]
        field = next((name for name in fields if f"{path}.".startswith(f"{name}.")), "")
        rest = path.removeprefix(field).lstrip(".0123456789")
        found.setdefault(field, f"{rest}: {error['message']}" if rest else error["message"])
    return found
