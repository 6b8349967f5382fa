"""The demo's simulated provider. It speaks the chat and images wires on loopback, and obeys the cap."""

import asyncio
import base64
import json
import random
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

_LINES = (
    "Made to be lifted, built to be kept: {}.",
    "Some wins deserve more than a handshake. Give them {}.",
    "Engraved by Friday and on the shelf for good: {}.",
)
_PICTURE = """<svg xmlns="http://www.w3.org/2000/svg" width="480" height="360" viewBox="0 0 480 360">
<rect width="480" height="360" fill="hsl({hue} 45% 24%)"/><g fill="#f2c14e">
<path d="M180 70h120v70a60 60 0 0 1-120 0z"/><path d="M228 196h24v44h32v22h-88v-22h32z"/></g>
<path d="M180 92h-30q0 60 42 66M300 92h30q0 60-42 66" fill="none" stroke="#f2c14e" stroke-width="10"/>
<text x="240" y="318" fill="#fff" font-family="sans-serif" font-size="16" text-anchor="middle">Simulated picture</text>
</svg>"""


@asynccontextmanager
async def simulated_provider() -> AsyncIterator[str]:
    """Gives its base URL."""
    app = web.Application(client_max_size=2**27)
    app.add_routes([web.post("/v1/chat/completions", _chat), web.post("/v1/images/{kind}", _image)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        await runner.cleanup()


async def _chat(request: web.Request) -> web.Response:
    body = await request.json()
    await asyncio.sleep(1)
    prompt, cap = str(body["messages"][-1]["content"]), body["max_tokens"]
    subject = re.search(r"(?:Describe|for) (.{1,80}?)(?: for |\.|$)", prompt)
    lines = [line.format(subject[1] if subject else "this") for line in _LINES]
    count = re.search(r"\b(\d) captions", prompt)
    text = (
        json.dumps({"captions": lines[: int(count[1]) if count else 1]})
        if "response_format" in body
        else " ".join(lines)
    )
    reasoning = min(380 if body["model"] == "thinker" else 0, cap)
    needed = reasoning + len(text) // 4
    usage = {"prompt_tokens": 20 + len(prompt) // 4, "completion_tokens": min(needed, cap)}
    choice = {
        "message": {"content": text[: (cap - reasoning) * 4 + 3]},
        "finish_reason": "length" if needed > cap else "stop",
    }
    return web.json_response(
        {"choices": [choice], "usage": usage | {"completion_tokens_details": {"reasoning_tokens": reasoning}}}
    )


async def _image(_: web.Request) -> web.Response:
    await asyncio.sleep(0.8)
    picture = base64.b64encode(_PICTURE.format(hue=random.randrange(180, 330)).encode()).decode()
    return web.json_response({"data": [{"b64_json": picture, "media_type": "image/svg+xml"}]})
