"""A background call on the responses wire: a submission of one line, whose handle is the response's id."""

from ..wires.reading import Json
from ..wires.responses import UNFINISHED
from .protocol import Collectable, Result, Status, needed_id


class BackgroundCalls(Collectable):
    async def status(self, handle: str) -> Status:
        response: Json = await self.api.json("GET", f"/responses/{handle}")
        state = needed_id(response, "status")
        return Status(state, state not in UNFINISHED, inline=[Result("", 200, response, handle)])

    async def cancel(self, handle: str) -> None:
        await self.api.json("POST", f"/responses/{handle}/cancel")
