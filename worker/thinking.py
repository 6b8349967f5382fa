"""Telling the answer from the reasoning that some servers leave in its text."""

import re
from collections.abc import Sequence

_TAGS = {
    **{f"<{name}>": f"</{name}>" for name in ("think", "thinking", "seed:think", "mm:think")},
    **{f"<{name}>": f"</{name}>" for name in ("thought", "reasoning")},
    "[think]": "[/think]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|start_thinking|>": "<|end_thinking|>",
    "<|channel>thought": "<channel|>",
}
# Prompts also ask for these, as a part of the answer.
_ASKED_FOR = ("<thought>", "<reasoning>")
_OPENING = re.compile(rf"[\s\ufeff]*({'|'.join(map(re.escape, _TAGS))})", re.IGNORECASE | re.ASCII)
_CLOSING = {tag: re.compile(re.escape(end), re.IGNORECASE) for tag, end in _TAGS.items()}
_OPENING_OF = {end: tag for tag, end in _TAGS.items() if tag not in _ASKED_FOR}
_ANY_CLOSING = re.compile("|".join(map(re.escape, _OPENING_OF)).replace(r"\[/think\]", r"\[/THINK\]"))
_ANSWER_TAGS = re.compile(r"<\|(?:(?:begin|end)_of_solution|(?:START|END)_RESPONSE)\|>")
_ENDS_A_SENTENCE = re.compile(r"[.!?…。！？][\"'”’)*]* ?\Z")  # noqa: RUF001
_REST_OF_LINE = re.compile(r"[ \t]*(?:[\r\n]|\Z)")
_MOST_MENTIONS = 50

# OpenAI's Harmony format. A server that drops special tokens leaves only the channels' names.
_HARMONY = re.compile(r"\s*(?:<\|start\|>assistant)?<\|channel\|>")
_NEXT_MESSAGE = "<|end|><|start|>assistant<|channel|>"
_FINAL = re.compile(r"<\|channel\|>final[^<]{0,20}(?:<\|constrain\|>\w{1,20})?<\|message\|>")
_END_OF_MESSAGE = re.compile(r"<\|(?:return|end)\|>")


def answer_in(text: str, prompts: Sequence[str] = ()) -> str:
    """The text without its leading reasoning. Reasoning that never ends leaves nothing."""
    if _HARMONY.match(text) or (_NEXT_MESSAGE in text and "`" not in text.partition(_NEXT_MESSAGE)[0][-200:]):
        final = _FINAL.search(text)
        return _END_OF_MESSAGE.split(text[final.end() :], maxsplit=1)[0] if final else ""
    if text.startswith("analysis") and "assistantfinal" in text:
        return text.partition("assistantfinal")[2]
    start = 0
    while (opening := _OPENING.match(text, start)) and not _is_asked_for(tag := opening[1].lower(), prompts):
        if not (closing := _CLOSING[tag].search(text, opening.end())):
            return ""
        start = closing.end()
    start = start or _end_of_unopened_reasoning(text)
    return _ANSWER_TAGS.sub("", text[start:]).lstrip() if start else text


def is_in(text: str) -> bool:
    return answer_in(text) != text


def _is_asked_for(tag: str, prompts: Sequence[str]) -> bool:
    return tag in _ASKED_FOR and any(tag in prompt for prompt in prompts)


def _end_of_unopened_reasoning(text: str) -> int:
    """Some chat templates write the opening tag themselves, so the text has only the closing one."""
    for _, closing in zip(range(_MOST_MENTIONS), _ANY_CLOSING.finditer(text), strict=False):
        before = text[: closing.start()]
        if _OPENING_OF[closing[0].lower()] in before.lower():
            break
        if _ends_reasoning(before, text, closing.end()):
            return closing.end()
    return 0


def _ends_reasoning(before: str, text: str, end: int) -> bool:
    """False where prose, a code block or a JSON string only mentions the tag."""
    if before.count("```") % 2 or before.rstrip().endswith(":"):
        return False
    starts_line = not before or before.endswith("\n")
    if _REST_OF_LINE.match(text, end):
        return starts_line or before[-1].isalnum() or bool(_ENDS_A_SENTENCE.search(before[-10:]))
    if re.sub(r"\\.", "", before.rpartition("\n")[2]).count('"') % 2:
        return False
    starts_answer = text[end].isalnum() or text[end] in '{["#*`'
    return starts_answer and (starts_line or bool(_ENDS_A_SENTENCE.search(before[-10:].replace(" ", "_"))))
