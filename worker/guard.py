"""The guard: one pure function judges every Completion. Nothing else parses a model's output."""

import re
from dataclasses import dataclass
from itertools import islice
from typing import Any

from fullstop.rules.plan import ArmPlan, StepPlan
from fullstop.rules.prompts import Prompt
from fullstop.rules.validation import Validator

from . import json_answer, pictures, thinking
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
_NO_IMAGE = "no_image"
_BROKE_THE_SCHEMA = "schema_enforcement_failed"
_KNOWN = {"", _NO_IMAGE, _BROKE_THE_SCHEMA, *_WHOLE, *_CUT_OFF, *_REFUSED}

_OUT_OF_CREDIT = re.compile(
    r"insufficient_(quota|balance|credit)|billing_(error|hard_limit|not_active)|(spend|usage)_limit"
    r"|credit_balance|exceeded_current_quota|perday"
)
_OUT_OF_CREDIT_MESSAGE = re.compile(
    r"credit balance is too low|reached your specified .{0,20}usage limits|credits (are|is) depleted"
    r"|used all available credits|(monthly|project) spend(ing)? (limit|cap)|doesn't have any credits"
    r"|insufficient (balance|credits)"
)
_FILTERED = re.compile(
    r"content_?filter|content_policy|moderation|responsibleaipolicy|data_inspection_failed"
)
_FILTERED_MESSAGE = re.compile(
    r"(input|prompt) was flagged|blocked by content filtering|by content moderation"
)
_NOT_THE_SCHEMA = re.compile(f"json_validate_failed|{_BROKE_THE_SCHEMA}")
_RATE_LIMITED = re.compile(r"rate_?limit|resource_exhausted|too_many_requests")
# Anything but white space, controls, the blank Braille cell and Unicode's default-ignorable characters.
_VISIBLE = re.compile(
    r"[^\s\x00-\x1f\x7f-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e"
    r"\u2060-\u206f\u2800\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufffb\U0001bca0-\U0001bca3"
    r"\U0001d173-\U0001d17a\U000e0000-\U000e0fff]"
)
# A word, or a stretch of a script without spaces. Tokenizers spend a token or more on each.
_WORD = re.compile(r"[A-Za-z0-9][!-~]{0,15}|[^\W\x00-\x7f]\S{0,7}")
# Ollama keeps half of a context window, and its smallest default is 2,048 tokens.
_LEAST_CUT_PROMPT = 1000
_JUDGED_ON_THE_LOOP = 50_000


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
    # Set where the outcome's usual remedy would mislead.
    remedy: str = ""


def is_slow(completion: Completion, step: StepPlan) -> bool:
    """True if judging it could hold the event loop, so that it belongs on a thread."""
    size = len(completion.text)
    slow_schema = step.validator and not step.validator.is_quick(size)
    return bool(completion.images or slow_schema) or size > _JUDGED_ON_THE_LOOP


def judge(completion: Completion, step: StepPlan, arm: ArmPlan, prompt: Prompt, cap: int | None) -> Verdict:
    """The first outcome that applies, in the order of the table in docs/usage.md."""
    if (
        verdict := failure(completion)
        or _unfinished(completion, cap)
        or _cut_silently(completion, arm, prompt)
    ):
        return verdict
    if step.spec.kind == "image":
        return _judge_images(completion)
    validator = step.validator_for(prompt)
    text = thinking.answer_in(completion.text, () if validator else prompt.texts())
    if not _VISIBLE.search(text):
        return Verdict("empty", "no text")
    return _judge_json(text, validator, arm, prompt) if validator else Verdict("ok", output=text)


def _unfinished(completion: Completion, cap: int | None) -> Verdict | None:
    """The outcomes that the finish reason tells."""
    finish = (completion.finish_reason or "").lower()
    native = (completion.native_finish_reason or "").lower()
    if finish not in _KNOWN and not completion.refused and native not in _CUT_OFF:
        reason = f"it stopped for {completion.finish_reason!r}, which does not mean a whole answer"
        wants_a_tool = "tool" in finish or "function" in finish
        return Verdict(
            "error", reason, remedy="Fullstop runs no tools: remove them from `params`." * wants_a_tool
        )
    if completion.refused or finish in _REFUSED or native in _REFUSED:
        return Verdict("refused", completion.explanation or "")
    output_tokens = completion.total_usage().output_tokens or 0
    if finish in _CUT_OFF or native in _CUT_OFF or (not finish and cap and output_tokens >= cap):
        return Verdict("truncated")
    if _BROKE_THE_SCHEMA in (finish, native):
        return Verdict("invalid", "the provider could not hold the answer to the schema")
    return None


def _cut_silently(completion: Completion, arm: ArmPlan, prompt: Prompt) -> Verdict | None:
    """An answer or a prompt that the server cut without saying so. Only the counts show it."""
    usage, is_ollama = completion.total_usage(), completion.from_ollama or arm.provider.name == "ollama"
    uncounted = usage.output_tokens == 0 or (is_ollama and usage.output_tokens is None)
    if completion.text and not completion.finish_reason and uncounted:
        return Verdict(
            "truncated",
            "the server gave up on the answer, with no finish reason and no count",
            remedy="Ollama does so when a model keeps repeating a token. Reword the prompt, or change the model.",
        )
    # Ollama's count includes the tokens that it had cached, so a cached prompt does not look cut.
    counted = usage.input_tokens or 0
    if is_ollama and counted >= _LEAST_CUT_PROMPT:
        words = (word for text in prompt.texts() for word in _WORD.finditer(text))
        if next(islice(words, counted * 5 // 4, None), None):
            return Verdict(
                "truncated",
                f"the server cut the prompt to {counted:,} tokens",
                remedy="Raise OLLAMA_CONTEXT_LENGTH on the server, or num_ctx in the model's Modelfile.",
            )
    return None


def failure(completion: Completion) -> Verdict | None:
    """The outcomes of a call that brought no finished answer to judge."""
    status, fault = completion.status or 0, completion.fault
    if completion.broken == "unsent":
        return Verdict("error", completion.cause, unbilled=True, may_repeat=True)
    if completion.broken == "skipped":
        return Verdict("error", completion.cause, unbilled=True, may_repeat=True, remedy="It was not billed.")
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
    if _FILTERED.search(words) or _FILTERED_MESSAGE.search(message.lower()):
        # A filter on the output stops a request that has already been worked on.
        before_work = status in (400, 403) and not inside and "output" not in message.lower()
        return Verdict("refused", message, unbilled=idle and before_work)
    if _NOT_THE_SCHEMA.search(words):
        if completion.text.startswith("max completion tokens reached"):
            return Verdict("truncated")
        return Verdict("invalid", f"the provider could not hold the answer to the schema: {message}")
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


def _judge_images(completion: Completion) -> Verdict:
    if not completion.images:
        return Verdict("empty", "no image")
    try:
        return Verdict("ok", output=[pictures.whole(image) for image in completion.images])
    except ValueError as error:
        remedy = "Add a fallback model to the chain if this keeps happening."
        return Verdict("invalid", f"the bytes are not a whole image: {error}", remedy=remedy)


def _judge_json(text: str, validator: Validator, arm: ArmPlan, prompt: Prompt) -> Verdict:
    try:
        value = json_answer.parse(text)
    except ValueError as error:
        return Verdict("invalid", f"the text is not JSON ({str(error)[:100]}). It starts: {text[:120]!r}")
    if (fitted := arm.fitted(prompt.schema)) and fitted.stand_ins and "null" in text:
        value = fitted.without_stand_ins(value)
    problem = validator.problem(value, len(text))
    return Verdict("invalid", problem) if problem else Verdict("ok", output=value)
