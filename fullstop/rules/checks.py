"""Mistakes that are refused when a rule is saved.

They are not looked for when a rule is loaded, since one stored by an earlier release must still run.
"""

import re
from collections.abc import Collection

from fullstop.common import jsontext
from fullstop.errors import invalid
from fullstop.rules.plan import ArmPlan, Plan, StepPlan, candidates
from fullstop.rules.prompts import text_sources
from fullstop.rules.templates import literal_text

_PLACEHOLDER = re.compile(r"\{ ?(inputs\.|steps\.)?([\w-]{1,100})((?:\.\w+)*) ?\}")
_TEMPLATE = re.compile(r"\{[{%][^{}]{0,200}\b(inputs|steps)[.\[]")
_OTHER_CAPS = ("max_output_tokens", "maxOutputTokens", "max_new_tokens", "num_predict", "n_predict")


def check_new_rule(plan: Plan) -> None:
    """Raises a 422 Problem that names the field. A schema's patterns can make it block for seconds."""
    for i, step in enumerate(plan.steps):
        if step.uses_history and not plan.history:
            raise invalid("history", f"step {step.name} reads history, so say how many earlier runs it holds")
        _check_placeholders(step, plan.input_names, f"steps.{i}")
        _check_schema(step, f"steps.{i}.schema")
        for arm in step.arms:
            _check_params(arm)
            if arm.spec.background and arm.wire != "responses":
                raise invalid(
                    f"{arm.field}.background", "only the responses wire has it; use openai-responses/MODEL"
                )


def _check_placeholders(step: StepPlan, inputs: Collection[str], field: str) -> None:
    for name, source in text_sources(step.spec).items():
        for found in (found for text in literal_text(source) for found in _PLACEHOLDER.finditer(text)):
            if found[1] or found[2] in inputs:
                right = f"{{{{ {found[1] or 'inputs.'}{found[2]}{found[3]} }}}}"
                raise invalid(
                    f"{field}.{name}",
                    f"{found[0]} would be sent as it is. Write {right}, or put it in {{% raw %}} to keep the braces",
                )


def _check_schema(step: StepPlan, field: str) -> None:
    if step.validator is None:
        return
    if _TEMPLATE.search(jsontext.dumps(step.fixed_schema)):
        raise invalid(
            field, "only minItems and maxItems can be templates; other braces would be sent as they are"
        )
    try:
        step.validator.check_schema()
    except ValueError as error:
        raise invalid(field, str(error)) from None


def _check_params(arm: ArmPlan) -> None:
    params, field = arm.spec.params, f"{arm.field}.params"
    for name, value in params.items():
        if _TEMPLATE.search(jsontext.dumps(value)):
            raise invalid(
                f"{field}.{name}", "params are not templates, so the braces would be sent as they are"
            )
        for cap in _OTHER_CAPS:
            if name == cap or (isinstance(value, dict) and cap in value):
                raise invalid(field, f"{cap} cannot be set here; use the rule's own `max_tokens`")
    if candidates(params) > 1:
        raise invalid(
            field, "every candidate is billed and only the first is read; ask for a list in the schema"
        )
    if "n" in params and (arm.wire == "gemini" or (arm.images_asked > 1 and arm.wire != "images")):
        raise invalid(
            f"{field}.n", f"{arm.provider.name} gives one result a call; remove n, and add a step for each"
        )
