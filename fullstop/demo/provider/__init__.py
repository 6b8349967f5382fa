"""A simulated provider on loopback, for the demo, the tests and the benchmarks.

It speaks every wire without streaming, obeys the cap, and has batches, caching and background calls.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Middleware

from fullstop.demo.provider import writer
from fullstop.demo.provider.batches import WIRES, Batches, not_found
from fullstop.demo.provider.models import Models, Reply
from fullstop.demo.provider.wires import Answer, Json, Question, read_question


class SimulatedProvider:
    def __init__(
        self,
        write: Callable[[Question], Answer] = writer.write,
        call_seconds: float = 1,
        batch_seconds: float | None = 1,
    ) -> None:
        self.call_seconds = call_seconds
        self.models = Models(write)
        self.batches = Batches(self.models, batch_seconds)
        # The background responses, as a poll would show them now.
        self.responses: dict[str, Json] = {}

    @asynccontextmanager
    async def serving(self, *middlewares: Middleware) -> AsyncIterator[str]:
        """Gives its address, without the `/v1` that OpenAI's base URL ends in."""
        app = web.Application(client_max_size=2**29, middlewares=middlewares)
        app.add_routes(web.post(path, self._call) for path in (*WIRES, "/v1/messages"))
        app.add_routes(self.batches.routes())
        app.router.add_post("/v1beta/models/{model}:generateContent", self._call)
        app.router.add_post("/v1beta/models/{model}:streamGenerateContent", self._call)
        app.router.add_get("/v1/responses/{id}", self._poll)
        app.router.add_post("/v1/responses/{id}/cancel", self._cancel)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        try:
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()

    async def _call(self, request: web.Request) -> web.Response:
        model = request.match_info.get("model")
        wire = WIRES.get(request.path, "gemini" if model else "anthropic")
        question = read_question(wire, await request.json(), model)
        reply = self.models.answer(question)
        if question.body.get("background") and reply.status == 200:
            name = reply.body["id"]
            self.responses[name] = reply.body | {"status": "queued", "output": [], "usage": None}
            asyncio.get_running_loop().call_later(self.call_seconds, self._finish, reply)
            return web.json_response(self.responses[name])
        await asyncio.sleep(self.call_seconds)
        self.models.begin(reply)
        return web.json_response(reply.body, status=reply.status)

    def _finish(self, reply: Reply) -> None:
        self.models.begin(reply)
        if self.responses[reply.body["id"]]["status"] == "queued":
            self.responses[reply.body["id"]] = reply.body

    def _response(self, request: web.Request) -> Json:
        if (response := self.responses.get(request.match_info["id"])) is None:
            raise not_found()
        return response

    async def _poll(self, request: web.Request) -> web.Response:
        return web.json_response(self._response(request))

    async def _cancel(self, request: web.Request) -> web.Response:
        response = self._response(request)
        if response["status"] == "queued":
            response["status"] = "cancelled"
        return web.json_response(response)
