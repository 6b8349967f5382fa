"""The turns of a conversation. Those of a request are data: never templates, and never a system turn."""

import json
from typing import Any, Literal, NamedTuple

from fullstop.common import jsontext
from fullstop.errors import TemplateError


class Turn(NamedTuple):
    role: Literal["user", "assistant"]
    content: str


def parse(text: str) -> list[Turn]:
    """What a `messages` template gave. A turn's other fields, such as an id or a time, are left out."""
    try:
        given = json.loads(text) if text.strip() else None
    except (ValueError, RecursionError):
        given = text
    if not isinstance(given, list | None):
        raise TemplateError(f"it must be a list of turns, each with role and content, not {text[:40]!r}")
    return [_turn(turn, number) for number, turn in enumerate(given or (), 1)]


def _turn(given: Any, number: int) -> Turn:
    if not isinstance(given, dict) or given.get("role") not in ("user", "assistant"):
        raise TemplateError(
            f"turn {number} must have the role user or assistant; only the rule can set a system prompt"
        )
    content = given.get("content")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str) or not content.strip():
        raise TemplateError(f"turn {number} must have text as its content")
    return Turn(given["role"], jsontext.whole_characters(content))


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
