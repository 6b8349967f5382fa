"""Kinds of work that never wait for one another's connections."""

from typing import NamedTuple


class Pool(NamedTuple):
    name: str
    connections: int
    seconds: float
    writes: bool


READ = Pool("read", 3, 10, writes=False)
WRITE = Pool("write", 5, 20, writes=True)
REPORT = Pool("report", 2, 120, writes=False)
LEASE = Pool("lease", 1, 5, writes=True)
FOLD = Pool("fold", 1, 120, writes=True)
BLOB = Pool("blob", 2, 300, writes=True)
