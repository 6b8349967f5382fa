"""The commands that run Fullstop itself."""

import os
import secrets
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fullstop.cli.output import say
from fullstop.common.environment import key_file, read_environment
from fullstop.errors import ConfigError

if TYPE_CHECKING:
    from fullstop.settings import Settings

Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int | None, typer.Option(help="Default: PORT, or 8000.", min=0, max=65535)]
Concurrency = Annotated[int | None, typer.Option(help="Jobs at once. Default: 200.", min=1)]


def serve(host: Host = "127.0.0.1", port: Port = None, concurrency: Concurrency = None) -> None:
    """Migrate, then run the API and a worker in one process."""
    from fullstop import process

    environment = read_environment()
    made_key = "FULLSTOP_API_KEY" not in environment
    settings = _settings(with_own_key(environment), port, concurrency)

    async def ready(_: Any, url: str, __: Any) -> None:
        announce(settings, url, with_link=made_key)

    process.run(process.serve(settings, (host, settings.port), has_worker=True, migrate=True, on_ready=ready))


def api(host: Host = "127.0.0.1", port: Port = None) -> None:
    """Run the API alone."""
    from fullstop import process

    settings = _settings(read_environment(), port)
    if settings.api_key is None:
        raise ConfigError("FULLSTOP_API_KEY is not set. Set it to a long random text: openssl rand -hex 32")

    async def ready(_: Any, url: str, __: Any) -> None:
        announce(settings, url, with_link=False)
        if settings.redis_url is None:
            say("REDIS_URL is not set, so runs will wait for a `fullstop serve` on this database.", err=True)

    process.run(process.serve(settings, (host, settings.port), has_worker=False, on_ready=ready))


def worker(concurrency: Concurrency = None) -> None:
    """Run a worker alone. It needs REDIS_URL."""
    from fullstop import process

    settings = _settings(read_environment(), concurrency=concurrency)
    if settings.redis_url is None:
        raise ConfigError(
            "REDIS_URL is not set. Set it, or use `fullstop serve` for API and worker in one process."
        )
    process.run(process.serve(settings, None, has_worker=True))


def migrate() -> None:
    """Bring the database's schema up to date."""
    from fullstop import process, runtime

    async def nothing_more(_: Any) -> None:
        say("The schema is up to date.")

    process.run(runtime.once(_settings(read_environment()), nothing_more, migrate=True))


def _settings(
    environment: dict[str, str], port: int | None = None, concurrency: int | None = None
) -> "Settings":
    from fullstop.settings import load_settings

    options = {"PORT": port, "FULLSTOP_CONCURRENCY": concurrency}
    return load_settings(
        environment | {name: str(value) for name, value in options.items() if value is not None}
    )


def with_own_key(environment: dict[str, str]) -> dict[str, str]:
    if "FULLSTOP_API_KEY" in environment:
        return environment
    path = key_file(environment)
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(f"fs_{secrets.token_hex(24)}\n")
        return environment | {"FULLSTOP_API_KEY": path.read_text().strip()}
    except OSError as error:
        raise ConfigError(
            f"FULLSTOP_DATA_DIR: cannot keep the API key in {path}: {error.strerror}."
        ) from None


def announce(settings: "Settings", url: str, with_link: bool) -> None:
    say(f"Fullstop is at {url}")
    if with_link and settings.api_key:
        from fullstop.common import signing

        say(f"API key: in {settings.data_dir / 'api-key'}")
        say(f"Sign in: {url}/ui/sign-in?token={signing.sign_in_token(settings.api_key.get_secret_value())}")
