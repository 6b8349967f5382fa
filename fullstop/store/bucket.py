"""An S3-compatible bucket for blobs. Credentials and the endpoint come from the usual `AWS_` settings."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from obstore.exceptions import BaseError, GenericError
from obstore.store import S3Store

from fullstop.common import clock
from fullstop.errors import ConfigError


class BucketError(Exception):
    """The bucket did not do what was asked. The message holds no URL, since one can carry a signature."""

    def __init__(self, reason: str, may_pass: bool = False) -> None:
        super().__init__(reason)
        self.may_pass = may_pass  # False for a missing object or a refused key.


class Bucket:
    def __init__(self, url: str) -> None:
        endpoint = os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL") or ""
        plain_http = endpoint.startswith("http://")
        try:
            self._store = S3Store.from_url(
                url,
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

    async def check(self) -> None:
        """Do all that blobs need, with an object of a few bytes."""
        key = f"doctor.{clock.new_id()}"
        await self.put(key, b"doctor")
        try:
            await self.get(key)
        finally:
            await self.delete(key)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        raise BucketError(_reason(error), may_pass=isinstance(error, GenericError)) from None


def _reason(error: Exception) -> str:
    """Only the server's code is passed on, since its text can quote the key and the signature."""
    if found := re.search(r"<Code>(\w{1,60})</Code>", str(error)):
        return found[1]
    return "no answer" if "error sending request" in str(error) else type(error).__name__
