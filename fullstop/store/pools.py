"""Kinds of work that never wait for one another's connections."""

from typing import NamedTuple


class Lane(NamedTuple):
    name: str
    connections: int
    seconds: float
    writes: bool


READ = Lane("read", 3, 10, writes=False)
WRITE = Lane("write", 5, 20, writes=True)
REPORT = Lane("report", 2, 120, writes=False)
LEASE = Lane("lease", 1, 5, writes=True)
FOLD = Lane("fold", 1, 120, writes=True)
