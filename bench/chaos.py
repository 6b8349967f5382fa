"""The chaos run at full size. `tests/harness/chaos.py` is the run itself, which the tests take in small."""

import tempfile

from tests.harness.chaos import run_chaos

from .rig import heading, row


def chaos(_):
    with tempfile.TemporaryDirectory() as folder:
        report = run_chaos(folder, runs=5000, faults=24, seed=1)
    heading("Chaos: 5,000 runs, three workers, seed 1", "measure", "result")
    for name, value in report.items():
        row(name, value or "none")
    assert not report["violations"]
