"""A rule version, compiled: templates, schemas, providers, caps and prices, ready for any number of runs."""

import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

from fullstop.common import jsontext, sizes
from fullstop.errors import Problem, TemplateError, invalid
from fullstop.providers import dialects
from fullstop.providers.models import Effort
from fullstop.providers.prices import Tariff
from fullstop.rules import fingerprint
from fullstop.rules.pdfs import Pdf
from fullstop.rules.prompts import Prompt, StepTemplates, text_sources
from fullstop.rules.schema import Arm, Rule, Step
from fullstop.rules.templates import Context, check_code_size
from fullstop.rules.validation import Validator
from fullstop.settings import Settings

DEFAULT_CAP = 8192
REASONING_FLOOR = 32_768
STREAM_ABOVE = 16_000
# Roles, separators and the wording around a schema.
_PROMPT_OVERHEAD_TOKENS = 100
_TURN_OVERHEAD_TOKENS = 10
_LARGEST_CONTEXT_WINDOW = 2_000_000
# What shapes a run. Caps, budgets and the schedule are always read from the rule as it is now.
_VERSIONED = ("steps", "inputs", "webhook")


# It takes real thought, so an arm whose reasoning eats its cap fails here, where "Reply OK" would pass.
HARD_PROMPT = Prompt(
    "Five jobs A to E take 3, 5, 2, 7 and 4 hours and run on two identical machines. C must follow A, and E"
    " must follow both B and C. D cannot run while B does. Find the shortest schedule, prove that none is"
    " shorter, and count the distinct schedules of that length with whole-hour starts. Answer in under 150 words.",
    system=None,
    images=[],
    items=1,
    schema=None,
)


class ArmPlan:
    def __init__(self, arm: Arm, step: Step, settings: Settings, field: str) -> None:
        provider, _, self.name = arm.model.partition("/")
        if provider not in settings.providers:
            known = ", ".join(settings.providers)
            raise invalid(
                field, f"unknown provider {provider!r}; use one of {known}, or add it to fullstop.toml"
            )
        self.field = field
        self.spec = arm
        self.fingerprint = fingerprint.of_arm(arm)
        self.model = arm.model
        self.provider = settings.providers[provider]
        priced_as, self.family = self.provider.known_as(self.name)
        self.tariff = Tariff(
            self.provider, priced_as, arm.price or settings.prices.get(arm.model), arm.params
        )
        self._step = step
        count = arm.params.get("n", 1)
        if type(count) is not int or not 1 <= count <= (10 if step.kind == "image" else 1):
            raise invalid(f"{field}.params.n", "only an image step can ask for several results, up to 10")
        self.images_asked = count if step.kind == "image" else 0
        if self.images_asked and self.provider.images is None:
            raise invalid(field, f"{provider} makes no images; use openai, openrouter, gemini, vertex or xai")
        self.wire = "images" if self.images_asked and self.provider.images == "images" else self.provider.wire
        if step.messages and self.wire == "images":
            raise invalid(field, f"{self.model} takes no turns; put them in the prompt")
        if step.files and self._files_taken() == "none":
            fix = f"use another model, or set `files` for {provider} in fullstop.toml"
            raise invalid(field, f"{self.model} takes no PDFs; {fix}")
        self.effort = self._effort()
        self._fitted: tuple[dict[str, Any], dialects.Fitted | None] | None = None
        # Saving a rule refuses several candidates, but one stored by an earlier release may ask for them.
        self._candidates = candidates(arm.params)

    def _files_taken(self) -> str:
        if self.wire == "images" or self.family.most_pages == 0:
            return "none"
        return self.provider.files or ("none" if self.wire == "chat" else "urls")

    def check_files(self, files: Sequence[Pdf]) -> None:
        if self._files_taken() != "urls" and any(file.pages is None for file in files):
            raise TemplateError(f"{self.model} takes no file by URL; send the PDF as a data URL")
        if (pages := sum(file.pages or 0 for file in files)) > self.family.most_pages:
            raise TemplateError(f"they have {pages} pages, and {self.model} takes {self.family.most_pages}")

    def _effort(self) -> Effort | None:
        """The effort sent: the nearest to the arm's that the model takes."""
        asked, family = self.spec.effort, self.family
        if asked is None or self.wire == "images":
            return None
        if self.wire == "chat" and self.provider.effort_parameter == "none":
            return None
        if self.spec.reasoning_model and not (family.reasons or family.efforts):
            return asked
        effort = family.nearest_effort(asked)
        # OpenAI's models take `max` on the Responses wire alone.
        return "xhigh" if effort == "max" and self.wire == "chat" and family.schemas == "openai" else effort

    def fitted(self, schema: dict[str, Any] | None) -> dialects.Fitted | None:
        """The schema that the provider is given. None if the model can only be told in words."""
        if schema is None or self.provider.structured_output != "json_schema":
            return None
        # Read once, since the guard may ask from a thread.
        last = self._fitted
        if last is None or last[0] is not schema:
            last = self._fitted = schema, self._fit(schema)
        return last[1]

    def _fit(self, schema: dict[str, Any]) -> dialects.Fitted | None:
        if self.wire in ("anthropic", "gemini"):
            own: dialects.DialectName = "anthropic" if self.wire == "anthropic" else "gemini"
            return dialects.fit(schema, self.family.schemas or own)
        fitted = dialects.fit(schema, self.family.schemas or self.provider.schemas)
        # The chat and Responses wires demand an object at the root.
        return fitted if fitted and dialects.is_object(fitted.schema) else None

    def schema_use(self, schema: dict[str, Any] | None) -> str | None:
        """How much of the schema the provider enforces, as a stored rule shows it."""
        if schema is None:
            return None
        if (fitted := self.fitted(schema)) is None or not fitted.enforced:
            return "prompt"
        return "enforced" if fitted.complete else "shape"

    def reasons(self, seen_reasoning: Container[str]) -> bool:
        if self.spec.reasoning_model is not None:
            return self.spec.reasoning_model
        asked_to = bool(self.family.efforts) and self.effort not in (None, "none")
        return asked_to or self.family.reasons or self.model in seen_reasoning

    def cap(self, items: int | None, seen_reasoning: Container[str]) -> int | None:
        """The cap sent. The images wire takes none."""
        if self.wire == "images":
            return None
        size = self.spec.max_tokens or self._step.max_tokens
        if isinstance(size, int):
            return size
        cap = max(1, size.base + size.per_item * (items or 0)) if size else DEFAULT_CAP
        if self.reasons(seen_reasoning):
            cap = max(cap, REASONING_FLOOR)
        return min(cap, self.family.output_limit or sizes.MAX_TOKENS)

    def streams(self, cap: int | None) -> bool:
        if cap is None:
            return False
        if self.spec.stream is None:
            return self.wire == "anthropic" and cap > STREAM_ABOVE
        return self.spec.stream

    def worst_case(self, prompt: Prompt, cap: int | None, batch: bool = False) -> int | None:
        """The most the call can cost. No tokenizer makes more tokens of a text than it has bytes."""
        fitted = self.fitted(prompt.schema)
        schema = jsontext.dumps([prompt.schema, fitted and fitted.schema]) if prompt.schema else ""
        params = jsontext.dumps(self.spec.params) if self.spec.params else ""
        tokens = sum(len(text.encode()) for text in (*prompt.texts(), schema, params))
        tokens += _PROMPT_OVERHEAD_TOKENS + _TURN_OVERHEAD_TOKENS * len(prompt.turns)
        tokens += len(prompt.images) * self.family.image_tokens
        # A page is read as a picture and its text. A file given by URL may have as many as the model takes.
        pages = min(
            sum(file.pages or self.family.most_pages for file in prompt.files), self.family.most_pages
        )
        tokens += min(pages * self.family.image_tokens, _LARGEST_CONTEXT_WINDOW)
        output = (cap or DEFAULT_CAP * self.images_asked) * self._candidates
        return self.tariff.worst_case(tokens, output, self.images_asked * self._candidates, batch)


def candidates(params: Mapping[str, Any]) -> int:
    """How many answers `params` asks for, in words other than `n`. All are billed, and one is read."""
    places = [params, params.get("generationConfig"), params.get("generation_config")]
    names = ("candidateCount", "candidate_count", "best_of")
    counts = (str(place.get(name)) for place in places if isinstance(place, dict) for name in names)
    return max((int(count) for count in counts if re.fullmatch(r"[1-9][0-9]{0,3}", count)), default=1)


class StepPlan(StepTemplates):
    def __init__(self, step: Step, earlier: Mapping[str, "StepPlan"], settings: Settings, field: str) -> None:
        super().__init__(step, earlier, field)
        self.arms = [ArmPlan(arm, step, settings, f"{field}.models.{i}") for i, arm in enumerate(step.arms())]
        self.validator = _validator(step, self.fixed_schema, f"{field}.schema")

    def validator_for(self, prompt: Prompt) -> Validator | None:
        if prompt.schema is None:
            return None
        return self.validator if prompt.schema is self.fixed_schema else Validator(prompt.schema)

    def check_files(self, files: Sequence[Pdf]) -> None:
        for arm in self.arms if files else ():
            arm.check_files(files)


class Plan:
    def __init__(self, rule_id: str, rule: Rule, settings: Settings) -> None:
        """Raises a 422 Problem that names the field."""
        written = rule.document()
        self.rule_id = rule_id
        versioned = (*_VERSIONED, *(name for name in ("history", "economy") if written.get(name)))
        self.source = jsontext.dumps({name: written[name] for name in versioned if name in written})
        self.version = jsontext.digest([rule_id, self.source])[:20]
        self.defaults = rule.inputs
        self.economy = rule.economy
        self.webhook = rule.webhook
        self.history = rule.history
        try:
            check_code_size(
                text
                for step in rule.steps
                for text in (*text_sources(step).values(), *step.images, *(step.files or ()))
            )
        except ValueError as error:
            raise invalid("steps", str(error)) from None
        steps: dict[str, StepPlan] = {}
        for i, step in enumerate(rule.steps):
            steps[step.name] = StepPlan(step, steps, settings, f"steps.{i}")
        self.steps = list(steps.values())
        self.arms = [arm for step in self.steps for arm in step.arms]
        self.uses_today = any(step.uses_today for step in self.steps)
        self.uses_history = any(step.uses_history for step in self.steps)
        self.input_names = list(
            dict.fromkeys([*rule.inputs, *(n for step in self.steps for n in step.input_names)])
        )

    def probed_steps(self, hard: bool) -> list[StepPlan]:
        return [step for step in self.steps if not hard or step.spec.kind == "text"]

    def check(self, inputs: Mapping[str, Any], context: Context = None) -> Prompt:
        """Refuse inputs that some step cannot be rendered with. Gives the first step's prompt.

        If that step reads `history`, the prompt is only an estimate.
        """
        try:
            first, *_ = [step.check(inputs, context) for step in self.steps]
            if first is None and self.steps[0].uses_history:
                return self.steps[0].sketch(inputs)
            return first or self.steps[0].render(inputs, {}, {}, context)
        except TemplateError as error:
            if missing := re.search(r"(inputs\..+) is missing", str(error)):
                fix = f"step {error.step} needs it; send it in `inputs` or give the rule a default"
                raise invalid(missing[1], fix, "missing_input") from None
            raise Problem(422, "template", str(error)) from None


def _validator(step: Step, schema: dict[str, Any] | None, field: str) -> Validator | None:
    if schema is None:
        return None
    if step.kind == "image":
        raise invalid(field, "an image step takes no schema")
    try:
        return Validator(schema)
    except ValueError as error:
        raise invalid(field, str(error)) from None
