"""A submission in one worker's hands."""

import json

from fullstop.common import clock, jsontext
from fullstop.providers.presets import Provider
from fullstop.store.pools import WRITE
from fullstop.store.tables.submissions import Submission, SubmissionState
from fullstop.submissions import tending

from ..context import WorkerContext
from ..redact import Redactor
from . import BATCH_APIS
from .api import ProviderApi
from .protocol import BatchApi, Draft


class HeldSubmission:
    def __init__(self, context: WorkerContext, row: Submission, provider: Provider) -> None:
        self.context, self.row = context, row
        self.database = context.runtime.database
        self.api = ProviderApi(context.transport.client, provider)
        # True from the commit that allows the create until its handle is stored. A drain waits for that.
        self.is_creating = False

    @property
    def batch_api(self) -> BatchApi:
        return BATCH_APIS[self.api.provider.wire](self.api)

    @property
    def files(self) -> list[str]:
        found: list[str] = json.loads(self.row.files)
        return found

    def add_files(self, files: list[str]) -> None:
        self.row.files = jsontext.dumps(list(dict.fromkeys([*self.files, *files])))

    def draft(self, headers: dict[str, str] | None = None) -> Draft:
        row, upload = self.row, next(iter(self.files), None)
        return Draft(
            row.id, row.model, row.path, row.lines, row.sent_at / clock.SECOND, upload, headers or {}
        )

    def note(self, words: str) -> None:
        self.row.message = Redactor(self.api.provider, None).text(words)

    async def move(self, state: SubmissionState, *other_sources: SubmissionState) -> bool:
        """Store the row in this state. False if another worker has moved it on meanwhile."""
        moved = self.row.clone()
        moved.state = state
        sources = (self.row.state, *other_sources)
        if is_stored := await self.database.run(WRITE, tending.move, moved, sources, retry_forever=True):
            self.row.state = state
        return is_stored
