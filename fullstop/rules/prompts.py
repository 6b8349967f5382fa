"""Rendering a step's templates into the prompt of one run."""

import json
import re
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from fullstop.common import sizes
from fullstop.errors import TemplateError, invalid
from fullstop.rules.schema import ScaledCap, Step
from fullstop.rules.templates import Template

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
        self._templates = {
            name: _template(source, earlier, f"{field}.{name}") for name, source in sources.items() if source
        }
        self.input_names = [name for template in self._templates.values() for name in template.inputs]
        self.needed_inputs = {
            name for template in self._templates.values() for name in template.needed_inputs
        }
        self.reads_all_inputs = any(template.reads_all_inputs for template in self._templates.values())
        self.uses_steps = any(template.uses_steps for template in self._templates.values())

    def render(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, Any], pictures: Mapping[str, list[str]]
    ) -> Prompt:
        """`pictures` holds the data URLs of the earlier image steps in `image_steps`."""
        texts = {}
        for name, template in self._templates.items():
            with self._blaming(name):
                texts[name] = template.render(inputs, outputs)
        with self._blaming("prompt"):
            if not texts["prompt"].strip():
                raise TemplateError("it came out blank")
            if len(texts["prompt"]) + len(texts.get("system", "")) > sizes.PROMPT_CHARACTERS:
                raise TemplateError(f"it is longer than {sizes.PROMPT_CHARACTERS:,} characters")
        images: list[str] = []
        for i in range(len(self.spec.images)):
            with self._blaming(f"images.{i}"):
                step = self.image_steps.get(i)
                images += pictures.get(step, []) if step else _image_urls(texts[f"images.{i}"])
        with self._blaming("max_tokens.items"):
            items = _count(texts["max_tokens.items"]) if "max_tokens.items" in texts else None
        return Prompt(texts["prompt"], texts.get("system"), images, items, self.spec.output_schema)

    def check(self, inputs: Mapping[str, Any]) -> Prompt | None:
        """Find now what would fail later for lack of an input. Gives the prompt if it can be known yet."""
        if not self.uses_steps:
            return self.render(inputs, {}, {})
        for name, template in self._templates.items():
            with self._blaming(name):
                if not template.uses_steps:
                    template.render(inputs, {})
                elif missing := template.needed_inputs - inputs.keys():
                    raise TemplateError(f"inputs.{min(missing)} is missing")
        return None

    def sketch(self, inputs: Mapping[str, Any]) -> Prompt:
        """The prompt for an estimate: rendered if it can be, otherwise the templates as written."""
        try:
            return self.render(inputs, {}, {name: [name] for name in self.image_steps.values()})
        except TemplateError:
            try:
                items = _count(self._templates["max_tokens.items"].render(inputs, {}))
            except (KeyError, TemplateError):
                items = 1
            return Prompt(
                self.spec.prompt, self.spec.system, self.spec.images, items, self.spec.output_schema
            )

    @contextmanager
    def _blaming(self, field: str) -> Iterator[None]:
        try:
            yield
        except TemplateError as error:
            raise TemplateError(f"Step {self.name}, {field}: {error}.", step=self.name) from None


def text_sources(step: Step) -> dict[str, str]:
    sources = {"prompt": step.prompt, "system": step.system or ""}
    if isinstance(step.max_tokens, ScaledCap):
        expression = step.max_tokens.items.strip().removeprefix("{{").removesuffix("}}")
        sources["max_tokens.items"] = f"{{% set n = {expression} %}}{{{{ n }}}}"
    return sources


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


def _image_urls(text: str) -> list[str]:
    """One entry of `images` can give one URL, a list of them, or nothing."""
    text = text.strip()
    try:
        urls = json.loads(text) if text.startswith("[") else [text] if text else []
    except ValueError:
        urls = [text]
    for url in urls:
        if not isinstance(url, str) or not _IMAGE_URL.match(url):
            raise TemplateError(f"{str(url)[:40]!r} is neither a base64 image data URL nor an http(s) URL")
    return urls
