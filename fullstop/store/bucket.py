"""An S3-compatible bucket for blobs. Credentials and the endpoint come from the usual `AWS_` settings."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from obstore.exceptions import BaseError
from obstore.store import S3Store

from fullstop.errors import ConfigError


class BucketError(Exception):
    """The bucket did not do what was asked. The message holds no URL, since one can carry a signature."""


class Bucket:
    def __init__(self, url: str, options: Mapping[str, str]) -> None:
        plain_http = options.get("endpoint", "").startswith("http://")
        config: Any = dict(options)
        try:
            self._store = S3Store.from_url(
                url,
                config=config,
                client_options={"allow_http": plain_http, "timeout": timedelta(seconds=120)},
                retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=10)},
            )
        except (BaseError, ValueError) as error:
            raise ConfigError(f"FULLSTOP_BLOB_URL cannot be used ({type(error).__name__}).") from None

    async def put(self, key: str, data: bytes) -> None:
        with _plain_errors():
            await self._store.put_async(key, data, use_multipart=False)

    async def get(self, key: str) -> bytes:
        with _plain_errors():
            return bytes(await (await self._store.get_async(key)).bytes_async())

    async def delete(self, key: str) -> None:
        with _plain_errors(), suppress(FileNotFoundError):
            await self._store.delete_async(key)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        raise BucketError(type(error).__name__) from None
