"""OpenAI's Responses."""

from fullstop.providers.presets import Provider
from fullstop.rules.plan import ArmPlan
from fullstop.rules.prompts import Prompt

from ..completion import Completion
from . import openai_style, reading, schemas, streams
from .reading import Json, child, children, needed_text, note_block, text

UNFINISHED = ("queued", "in_progress")
_TERMINAL = ("response.completed", "response.incomplete", "response.failed")


def build(arm: ArmPlan, prompt: Prompt, cap: int | None) -> tuple[str, Json, dict[str, str]]:
    output = openai_style.output_format(arm, prompt)
    images = [{"type": "input_image", "image_url": url, "detail": "auto"} for url in prompt.images]
    files = [_file(file.url, number) for number, file in enumerate(prompt.files, 1)]
    content = [*files, {"type": "input_text", "text": prompt.text}, *images]
    body: Json = {
        "model": arm.name,
        "input": [*(turn._asdict() for turn in prompt.turns), {"role": "user", "content": content}],
        "max_output_tokens": cap,
    }
    body["store"] = False  # The default would leave every prompt with the provider.
    if system := schemas.system_for(arm, prompt):
        body["instructions"] = system
    if output:
        body["text"] = {"format": output}
    if effort := arm.effort:
        body["reasoning"] = {"effort": effort}
    if arm.streams(cap):
        body["stream"] = True
    return "/responses", body, {}


def _file(url: str, number: int) -> Json:
    if url.startswith("data:"):
        return {"type": "input_file", "filename": f"{number}.pdf", "file_data": url}
    return {"type": "input_file", "file_url": url}


def read(body: Json, completion: Completion) -> None:
    openai_style.read_usage(body, completion)
    completion.request_id = completion.request_id or reading.word(body, "id")
    if not body.keys() & {"output", "status", "error"}:
        raise reading.Malformed("it has no output")
    status = text(body, "status")
    completion.finish_reason = text(child(body, "incomplete_details"), "reason") or status or None
    if status.lower() in UNFINISHED:
        completion.usage_is_final, completion.handle = False, reading.word(body, "id")
    texts = []
    for item in children(body, "output"):
        kind = needed_text(item, "type")
        if kind != "message" or item.get("phase") == "commentary":
            note_block(completion, "commentary" if kind == "message" else kind)
            continue
        if text(item, "status").lower() in ("incomplete", "in_progress"):
            completion.native_finish_reason = (
                "length"  # The message says so even where the response does not.
            )
        if item.get("content") is None:
            raise reading.Malformed("a message has no content")
        for part in children(item, "content"):
            kind = needed_text(part, "type")
            note_block(completion, "text" if kind == "output_text" else kind)
            if kind == "output_text":
                texts.append(needed_text(part, "text"))
            elif kind == "refusal":
                completion.refused, completion.explanation = True, text(part, "refusal")
    completion.text = "".join(texts)
    if status.lower() not in ("", "completed"):
        completion.native_finish_reason = None


class Stream(streams.Stream):
    def __init__(self, provider: Provider) -> None:
        super().__init__(provider)
        self._items: list[Json] = []
        self._began: list[Json] = []

    def add(self, event: Json) -> None:
        kind = text(event, "type")
        if kind == "response.output_item.done":
            self._items.append(child(event, "item"))
        elif kind.endswith(".delta"):
            self._began = [{"type": "partial"}]
        elif kind in _TERMINAL:
            response = child(event, "response")
            self.top = response | {"error": response.get("error") or self.top.get("error")}
            if kind != "response.completed" or not response.get("status"):
                self.top["status"] = kind.removeprefix("response.")
            self.ended = self.closed = True

    def body(self) -> Json:
        # Some servers leave the output out of the terminal event.
        output = self.top.get("output") or self._items or self._began
        return {"status": None} | self.top | {"output": output}
