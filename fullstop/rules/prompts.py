"""Rendering a step's templates into the prompt of one run."""

import json
import math
import re
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any, cast

from fullstop.common import json_schema, sizes
from fullstop.errors import TemplateError, invalid
from fullstop.rules import pdfs, turns
from fullstop.rules.schema import ScaledCap, Step
from fullstop.rules.templates import Context, Template
from fullstop.rules.turns import Turn

_IMAGE_STEP = re.compile(r"(?:\{\{\s*)?(?:steps\.)?([\w-]+)(?:\s*\}\})?")
_IMAGE_URL = re.compile(r"data:image/[\w.+-]+;base64,.|(https?|gs)://\S+$")


@dataclass(slots=True)
class Prompt:
    """A step's templates, rendered for one run."""

    text: str
    system: str | None
    images: list[str]
    items: int | None
    schema: dict[str, Any] | None
    # The turns before the last, which is the user's and holds `text`, the images and the files.
    turns: Sequence[Turn] = ()
    files: Sequence[pdfs.Pdf] = ()

    def texts(self) -> list[str]:
        return [self.system or "", *(turn.content for turn in self.turns), self.text]


class StepTemplates:
    """It needs no provider or setting, so a stored rule renders the same anywhere."""

    def __init__(self, step: Step, earlier: Mapping[str, "StepTemplates"], field: str) -> None:
        if step.name in earlier:
            raise invalid(f"{field}.name", f"two steps are named {step.name!r}")
        self.spec = step
        self.name = step.name
        sources = text_sources(step)
        # The earlier image steps whose pictures this step is given, by their place in `images`.
        self.image_steps: dict[int, str] = {}
        for i, source in enumerate(step.images):
            named = _IMAGE_STEP.fullmatch(source.strip())
            if named and named[1] in earlier and earlier[named[1]].spec.kind == "image":
                self.image_steps[i] = named[1]
            elif "{" in source or _IMAGE_URL.match(source):
                sources[f"images.{i}"] = source
            else:
                raise invalid(f"{field}.images.{i}", "must be a data URL, a URL or an earlier image step")
        for i, source in enumerate(step.files or ()):
            if "{" not in source and not pdfs.is_url(source):
                raise invalid(f"{field}.files.{i}", "must be a data URL, a URL or a template that gives one")
            sources[f"files.{i}"] = source
        self._counts = _templated_counts(step)
        # The schema without the counts that are templates.
        self.fixed_schema = self._schema_with({})
        self._templates = {
            name: _template(source, earlier, f"{field}.{name}") for name, source in sources.items() if source
        }
        self.input_names = [name for template in self._templates.values() for name in template.inputs]
        self.needed_inputs = {
            name for template in self._templates.values() for name in template.needed_inputs
        }
        self.reads_all_inputs = any(template.reads_all_inputs for template in self._templates.values())
        self.uses_steps = any(template.uses_steps for template in self._templates.values())
        self.uses_today = any(template.uses_today for template in self._templates.values())
        self.uses_history = any(template.uses_history for template in self._templates.values())

    def render(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
        pictures: Mapping[str, list[str]],
        context: Context = None,
    ) -> Prompt:
        """`pictures` holds the data URLs of the earlier image steps in `image_steps`."""
        parts = {name: self._part(name, inputs, outputs, context) for name in self._templates}
        images: list[str] = []
        for i in range(len(self.spec.images)):
            step = self.image_steps.get(i)
            images += pictures.get(step, []) if step else parts[f"images.{i}"]
        text, earlier = self._conversation(parts)
        schema, files = self._checked_schema(parts), self._checked_files(parts)
        prompt = Prompt(
            text, parts.get("system"), images, parts.get("max_tokens.items"), schema, earlier, files
        )
        if sum(map(len, prompt.texts())) > sizes.PROMPT_CHARACTERS:
            raise self._error("prompt", f"it is longer than {sizes.PROMPT_CHARACTERS:,} characters")
        return prompt

    def check(self, inputs: Mapping[str, Any], context: Context = None) -> Prompt | None:
        """Find now what would fail later because of the inputs. Gives the prompt if it can be known yet."""
        if not (self.uses_steps or self.uses_history):
            return self.render(inputs, {}, {}, context)
        parts = {}
        for name, template in self._templates.items():
            if not (template.uses_steps or template.uses_history):
                parts[name] = self._part(name, inputs, {}, context)
            elif missing := template.needed_inputs - inputs.keys():
                raise self._error(name, f"inputs.{min(missing)} is missing")
        self._checked_schema(parts)
        self._checked_files(parts)
        if all(name in parts for name in self._templates if name.startswith(("prompt", "messages"))):
            self._conversation(parts)
        return None

    def sketch(self, inputs: Mapping[str, Any]) -> Prompt:
        """The prompt for an estimate: each part rendered if it can be, and otherwise as it is written."""
        with suppress(TemplateError):
            return self.render(inputs, {}, {name: [name] for name in self.image_steps.values()})
        parts = {}
        for name in self._templates:
            with suppress(TemplateError):
                parts[name] = self._part(name, inputs, {})
        step = self.spec
        written = step.messages if isinstance(step.messages, list) else ()
        earlier = parts.get("messages") or [Turn(turn.role, turn.content) for turn in written]
        files = [
            file
            for i, source in enumerate(step.files or ())
            for file in parts.get(f"files.{i}", [pdfs.Pdf(source, 1)])
        ]
        items = parts.get("max_tokens.items", 1)
        return Prompt(step.prompt or "", step.system, step.images, items, self.fixed_schema, earlier, files)

    def check_files(self, files: Sequence[pdfs.Pdf]) -> None:
        """Raises TemplateError if a model could not take them. Only a StepPlan knows the models."""

    def _part(
        self, name: str, inputs: Mapping[str, Any], outputs: Mapping[str, Any], context: Context = None
    ) -> Any:
        """One template, rendered and read as what its field holds."""
        try:
            text = self._templates[name].render(inputs, outputs, context)
            match name.split("."):
                case ["images", _]:
                    return [_image_url(url) for url in _urls(text)]
                case ["files", _]:
                    return [pdfs.read(url) for url in _urls(text)]
                case ["messages"]:
                    return turns.parse(text)
                case ["messages", *_] if not text.strip():
                    raise TemplateError("it came out blank")
                case ["max_tokens" | "schema", *_]:
                    return _count(text)
            return text
        except TemplateError as error:
            raise self._error(name, error) from None

    def _conversation(self, parts: Mapping[str, Any]) -> tuple[str, list[Turn]]:
        """The text of the last turn, and the turns before it."""
        written = self.spec.messages
        if isinstance(written, list):
            earlier = [Turn(turn.role, parts[f"messages.{i}.content"]) for i, turn in enumerate(written)]
        else:
            earlier = parts.get("messages", [])
        if (text := parts.get("prompt", "")).strip():
            return text, earlier
        if earlier and earlier[-1].role == "user":
            return earlier[-1].content, earlier[:-1]
        if self.spec.prompt:
            raise self._error("prompt", "it came out blank")
        raise self._error("messages", "without a prompt, they must end with a user turn")

    def _checked_files(self, parts: Mapping[str, Any]) -> list[pdfs.Pdf]:
        files = [file for i in range(len(self.spec.files or ())) for file in parts.get(f"files.{i}", ())]
        try:
            self.check_files(files)
        except TemplateError as error:
            raise self._error("files", error) from None
        return files

    def _checked_schema(self, parts: Mapping[str, Any]) -> dict[str, Any] | None:
        schema = self._schema_with(parts)
        for name, path in self._counts.items():
            array = reduce(getitem, path[:-1], cast(Any, schema))
            least, most = array.get("minItems", 0), array.get("maxItems", math.inf)
            if least > most:
                raise self._error(name, f"minItems is {least}, above maxItems, so no answer could fit")
        return schema

    def _schema_with(self, counts: Mapping[str, Any]) -> dict[str, Any] | None:
        if not self._counts:
            return self.spec.output_schema
        schema = deepcopy(self.spec.output_schema)
        for name, (*path, keyword) in self._counts.items():
            array = reduce(getitem, path, cast(Any, schema))
            del array[keyword]
            if name in counts:
                array[keyword] = counts[name]
        return schema

    def _error(self, field: str, reason: object) -> TemplateError:
        return TemplateError(f"Step {self.name}, {field}: {reason}.", step=self.name)


def text_sources(step: Step) -> dict[str, str]:
    """The step's templates by field, but for its images and files."""
    sources = {"prompt": step.prompt or "", "system": step.system or ""}
    if isinstance(step.messages, str):
        sources["messages"] = step.messages
    else:
        sources |= {f"messages.{i}.content": turn.content for i, turn in enumerate(step.messages or ())}
    for name, path in _templated_counts(step).items():
        sources[name] = reduce(getitem, path, cast(Any, step.output_schema))
    if isinstance(step.max_tokens, ScaledCap):
        expression = step.max_tokens.items.strip().removeprefix("{{").removesuffix("}}")
        sources["max_tokens.items"] = f"{{% set n = {expression} %}}{{{{ n }}}}"
    return sources


def _templated_counts(step: Step) -> dict[str, json_schema.Path]:
    """Where in the schema a count is a template, by the name of that field."""
    return {
        ".".join(["schema", *map(str, path), keyword]): (*path, keyword)
        for path, part in json_schema.walk(step.output_schema or {})
        for keyword in ("minItems", "maxItems")
        if isinstance(part.get(keyword), str) and "{" in part[keyword]
    }


def _template(source: str, earlier: Container[str], field: str) -> Template:
    try:
        template = Template(source)
    except ValueError as error:
        raise invalid(field, str(error)) from None
    for name in template.steps:
        if name not in earlier:
            raise invalid(
                field, f"steps.{name} is not an earlier step (write a name with a dash as steps['a-b'])"
            )
    return template


def _count(text: str) -> int:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    count = len(value) if isinstance(value, list | dict) else value
    if isinstance(count, bool) or not isinstance(count, int | float) or not 0 <= count <= sizes.MAX_TOKENS:
        raise TemplateError(f"it must be a count or a list, not {text[:40]!r}")
    return int(count)


def _urls(text: str) -> list[str]:
    """One entry of `images` or `files` can give one URL, a list of them, or nothing."""
    text = text.strip()
    try:
        return [*map(str, json.loads(text))] if text.startswith("[") else [text] if text else []
    except ValueError:
        return [text]


def _image_url(url: str) -> str:
    if not _IMAGE_URL.match(url):
        raise TemplateError(f"{url[:40]!r} is neither a base64 image data URL nor an http(s) URL")
    return url
