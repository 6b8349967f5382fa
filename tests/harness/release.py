"""The code of release 0.1.0, from this repository's history. With its folder on PYTHONPATH, `fullstop` runs it."""

import subprocess
from pathlib import Path

COMMIT = "e1793cd"
_ROOT = Path(__file__).parents[2]
_INSIDE = ("api", "worker", "migrations")


def is_available():
    return subprocess.run(["git", "cat-file", "-e", COMMIT], cwd=_ROOT, capture_output=True).returncode == 0


def unpack(folder):
    archive = subprocess.check_output(["git", "archive", COMMIT, "fullstop", *_INSIDE], cwd=_ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    for name in _INSIDE:
        (Path(folder) / name).rename(Path(folder) / "fullstop" / name)
    return str(folder)
