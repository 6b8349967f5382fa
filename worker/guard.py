"""The guard: one pure function judges every Completion. Nothing else parses a model's output."""

import json
import re
from dataclasses import dataclass
from typing import Any

import jsonschema_rs

from fullstop.common import jsontext, sizes
from fullstop.rules.plan import ArmPlan, StepPlan
from fullstop.rules.prompts import Prompt

from .completion import Completion

# Only these words mean a whole answer. A word that is in none of the lists is an error.
_WHOLE = {"stop", "end_turn", "stop_sequence", "completed", "eos", "eos_token"}
_CUT_OFF = {
    *("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"),
    "continuation",
}
_REFUSED = {
    *("content_filter", "refusal", "safety", "prohibited_content", "blocklist", "spii", "recitation"),
    *("language", "model_armor", "escalation", "pup_limited_disabled", "jailbreak"),
    *("image_safety", "image_prohibited_content", "image_recitation"),
}
_JUDGED_ON_THE_LOOP = 50_000
_NO_IMAGE = "no_image"
_OUT_OF_CREDIT = re.compile(
    r"insufficient_quota|billing_(error|hard_limit)|spend_limit|credit_balance|insufficient_balance|perday"
)
_OUT_OF_CREDIT_MESSAGE = re.compile(r"credit balance is too low|reached your specified .*usage limits")
_RATE_LIMITED = re.compile(r"rate_?limit|resource_exhausted|too_many_requests")
_VISIBLE = re.compile(r"[^\s\x00-\x1f\u200b-\u200f\u2060\ufeff]")
_FENCE = re.compile(r"^[ \t]*```[\w-]*[ \t]*\r?$", re.MULTILINE)


@dataclass(slots=True)
class Verdict:
    outcome: str
    reason: str = ""
    output: Any = None
    # The provider surely charged nothing.
    unbilled: bool = False
    # It surely did no work, and asking again may help.
    may_repeat: bool = False
    retry_after: float | None = None
    out_of_credit: bool = False


def is_slow(completion: Completion) -> bool:
    """True if judging it could hold the event loop, so that it belongs on a thread."""
    return bool(completion.images) or len(completion.text) > _JUDGED_ON_THE_LOOP


def judge(completion: Completion, step: StepPlan, arm: ArmPlan, prompt: Prompt, cap: int | None) -> Verdict:
    """The first outcome that applies, in the order of the table in docs/usage.md."""
    if verdict := _failure(completion):
        return verdict
    finish = (completion.finish_reason or "").lower()
    native = (completion.native_finish_reason or "").lower()
    known = not finish or finish in _WHOLE or finish in _CUT_OFF or finish in _REFUSED or finish == _NO_IMAGE
    if not known and not completion.refused and native not in _CUT_OFF:
        return Verdict(
            "error", f"it stopped for {completion.finish_reason!r}, which does not mean a whole answer"
        )
    if completion.refused or finish in _REFUSED or native in _REFUSED:
        return Verdict("refused", completion.explanation or "")
    output_tokens = completion.total_usage().output_tokens or 0
    if finish in _CUT_OFF or native in _CUT_OFF or (not finish and cap and output_tokens >= cap):
        return Verdict("truncated")
    if step.spec.kind == "image":
        return Verdict("ok", output=completion.images) if completion.images else Verdict("empty", "no image")
    text = _without_thinking(completion.text)
    if not _VISIBLE.search(text):
        return Verdict("empty", "no text")
    validator = step.validator if prompt.schema is not None else None
    return _parsed(text, validator) if validator else Verdict("ok", output=text)


def _failure(completion: Completion) -> Verdict | None:
    """The outcomes of a call that brought no finished answer to judge."""
    status, fault = completion.status or 0, completion.fault
    if completion.broken == "unsent":
        return Verdict("error", completion.cause, unbilled=True, may_repeat=True)
    if completion.broken and status < 300:
        outcome = {"lost": "unknown", "timeout": "timeout", "too_large": "error"}[completion.broken]
        return Verdict(outcome, completion.cause)
    if fault is None and status < 300:
        return Verdict("error", completion.malformed) if completion.malformed else None

    words, message = (fault.words, fault.message) if fault else ("", completion.malformed or "")
    inside = status < 300
    if inside and fault:
        status = fault.status or (429 if _RATE_LIMITED.search(words) else status)
    wait = completion.retry_after if not fault or fault.retry_after is None else fault.retry_after
    usage = completion.total_usage()
    worked = bool(completion.blocks or usage.output_tokens or completion.cost or "failed_generation" in words)
    idle = not worked and not usage.input_tokens
    broke = _OUT_OF_CREDIT.search(words) or _OUT_OF_CREDIT_MESSAGE.search(message.lower())
    if broke or (status == 402 and wait is None):
        return Verdict("error", message, unbilled=idle, out_of_credit=True)
    # No wait makes one request fit a limit that it exceeds alone.
    if status == 429 and not message.startswith("Request too large"):
        return Verdict("rate_limited", message, unbilled=idle, may_repeat=idle, retry_after=wait)
    says_overloaded = "overloaded" in words or (status == 503 and "overloaded" in message.lower())
    if fault and (says_overloaded or status == 529 or (status == 503 and "unavailable" in words.split())):
        return Verdict("error", message, unbilled=idle, may_repeat=idle, retry_after=wait)
    # A 5xx or a timeout can come from a gateway while the model works on.
    return Verdict(
        "error", message, unbilled=idle and not inside and status < 500 and status not in (408, 499)
    )


def _without_thinking(text: str) -> str:
    """A leading <think> section is not the answer. One that never closes leaves nothing."""
    return text.partition("</think>")[2].lstrip() if text.lstrip().startswith("<think>") else text


def _parsed(text: str, validator: jsonschema_rs.Validator) -> Verdict:
    try:
        value = json.loads(_unfenced(text))
        if "\\ud" in text or "\\uD" in text:
            value = json.loads(jsontext.whole_characters(jsontext.dumps(value)))
        sizes.check_shape(value)
    except (ValueError, RecursionError) as error:
        why = error.msg if isinstance(error, json.JSONDecodeError) else str(error)[:100]
        return Verdict("invalid", f"the text is not JSON ({why}). It starts: {text[:120]!r}")
    try:
        validator.validate(value)
    except jsonschema_rs.ValidationError as error:
        path = "$" + "".join(
            f"[{part}]" if isinstance(part, int) else f".{part}" for part in error.instance_path
        )
        detail = (
            error.message if len(error.message) < 300 else f"{error.message[:100]} … {error.message[-150:]}"
        )
        return Verdict("invalid", f"the JSON breaks the schema at {path[:200]}: {detail}")
    return Verdict("ok", output=value)


def _unfenced(text: str) -> str:
    """The inside of the text's one Markdown fence, if it has exactly one."""
    text = text.strip().removeprefix("\ufeff")
    if "```" not in text:
        return text
    if len(parts := _FENCE.split(text, maxsplit=3)) == 3:
        return parts[1]
    if text.startswith("```") and text.endswith("```"):
        return re.sub(r"^json", "", text[3:-3], flags=re.IGNORECASE)
    return text
