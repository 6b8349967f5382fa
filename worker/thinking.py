"""Telling the answer from the reasoning that some servers leave in its text."""

import re
from collections.abc import Sequence
from itertools import islice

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
_OPENING = re.compile(rf"[\s\ufeff\u200b]*({'|'.join(map(re.escape, _TAGS))})", re.IGNORECASE | re.ASCII)
_CLOSING = {tag: re.compile(re.escape(end), re.IGNORECASE) for tag, end in _TAGS.items()}
_OPENING_OF = {end: tag for tag, end in _TAGS.items() if tag not in _ASKED_FOR}
_ANY_CLOSING = re.compile("|".join(map(re.escape, _OPENING_OF)).replace(r"\[/think\]", r"\[/THINK\]"))
_ANSWER_TAGS = re.compile(r"<\|(?:(?:begin|end)_of_solution|(?:START|END)_RESPONSE)\|>")
_ENDS_A_SENTENCE = re.compile(r"[.!?…。！？][\"'”’)*]* ?\Z")  # noqa: RUF001
_REST_OF_LINE = re.compile(r"[ \t]*(?:[\r\n]|\Z)")
_SENTENCE_GOES_ON = re.compile(r" [a-z(]|[.,;:)'`]")
_MOST_TAGS = 50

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
        if not (first := _CLOSING[tag].search(text, opening.end())):
            return ""
        # Reasoning can itself mention the tag.
        closings = islice(_CLOSING[tag].finditer(text, first.start()), _MOST_TAGS)
        start = next((found for found in closings if not _is_inline_mention(found)), first).end()
    for closing in islice(_ANY_CLOSING.finditer(text, start), _MOST_TAGS):
        # Some chat templates write the opening tag themselves, so the text has only the closing one.
        if _ends_unopened_reasoning(closing, text[start : closing.start()]):
            start = closing.end()
    return _ANSWER_TAGS.sub("", text[start:]).lstrip() if start else text


def is_in(text: str) -> bool:
    return answer_in(text) != text


def _is_asked_for(tag: str, prompts: Sequence[str]) -> bool:
    return tag in _ASKED_FOR and any(tag in prompt for prompt in prompts)


def _is_inline_mention(tag: re.Match[str]) -> bool:
    before, after = tag.string[max(tag.start() - 10, 0) : tag.start()], tag.string[tag.end() : tag.end() + 2]
    is_quoted = before[-1] in "`'\"" and after.startswith(before[-1])
    return is_quoted or (before[-1] == " " and bool(_SENTENCE_GOES_ON.match(after)))


def _ends_unopened_reasoning(tag: re.Match[str], before: str) -> bool:
    """False where prose, a code block or a JSON string only mentions the tag."""
    text, line = tag.string, before.rpartition("\n")[2]
    in_a_fence = before.count("```") % 2 and text.find("```", tag.end()) > 0
    in_quotes = re.sub(r"\\.", "", line).count('"') % 2 and text.find('"', tag.end()) > 0
    opening = _OPENING_OF[tag[0].lower()]
    in_an_example = opening in line.lower() or f"\n{opening}" in before.lower()
    if in_a_fence or in_quotes or in_an_example or before.rstrip().endswith(":"):
        return False
    starts_line, ends_sentence = not line.strip(), bool(_ENDS_A_SENTENCE.search(line[-10:]))
    if _REST_OF_LINE.match(text, tag.end()):
        return starts_line or ends_sentence or line[-1] not in " (=>"
    goes_on = _SENTENCE_GOES_ON.match(text, tag.end())
    return not goes_on and (starts_line or (ends_sentence and line[-1] != " "))
