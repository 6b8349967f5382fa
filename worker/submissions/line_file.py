"""A submission's lines, gathered on disk so that memory does not grow with their number."""

from typing import IO

from pydantic_core import to_json

from ..wires.reading import Json
from .protocol import BatchApi


class LineFile:
    def __init__(self, protocol: BatchApi, file: IO[bytes]) -> None:
        self._protocol = protocol
        self.file = file
        self.lines = self.size = 0

    def encode(self, line_id: str, path: str, body: Json) -> bytes:
        return to_json(self._protocol.line(line_id, path, body))

    def add(self, line: bytes) -> None:
        self.size += self.file.write(self._protocol.separator + line if self.lines else line)
        self.lines += 1
