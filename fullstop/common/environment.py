"""Where settings come from. Clients use it too, so it imports no server code."""

import os
from collections.abc import Mapping
from pathlib import Path

from dotenv import dotenv_values

from fullstop.common.files import opened

DEFAULT_URL = "http://127.0.0.1:8000"


def read_environment() -> dict[str, str]:
    """The environment laid over `.env`. An empty value counts as not set."""
    found: dict[str, str | None] = {}
    if Path(".env").is_file():
        with opened(Path(".env")) as file:
            found = dotenv_values(stream=file)
    given = [*found.items(), *os.environ.items()]
    return {name: value.strip() for name, value in given if value and value.strip()}


def export_dotenv() -> None:
    """Libraries read the environment alone: for proxies, certificates and cloud credentials.

    Only Fullstop's own processes do this. The client leaves its host program's environment as it is.
    """
    os.environ.update({name: value for name, value in read_environment().items() if not os.getenv(name)})


def data_dir(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("FULLSTOP_DATA_DIR", ".fullstop")).expanduser()


def key_file(environment: Mapping[str, str]) -> Path:
    """Where `fullstop serve` keeps the API key it made."""
    return data_dir(environment) / "api-key"
