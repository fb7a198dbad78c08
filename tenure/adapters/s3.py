"""Blobs in an S3-compatible bucket. The endpoint and keys come from the usual `AWS_` variables."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from urllib.parse import urlsplit

from obstore import exceptions
from obstore.store import S3Store

from tenure import logs
from tenure.kernel.errors import CannotStart, DependencyUnavailable
from tenure.kernel.events import SessionKey
from tenure.kernel.identity import digest

_CHECK = "Check the bucket, AWS_ENDPOINT_URL, AWS_REGION and the access keys."


class S3Blobs:
    """The `Blobs` port on the bucket and prefix of an `s3://` URL."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.scheme != "s3" or not parts.netloc or "@" in url or parts.query:
            raise CannotStart(
                "The setting 'blobs' is neither a folder nor a bucket.",
                "Write it as s3://BUCKET/PREFIX. The keys go in AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, and another provider's address in AWS_ENDPOINT_URL.",
            )
        self._url = url
        try:
            # A commit waits for its blobs, and can store them inline, so it gives up early.
            self._bucket = S3Store(
                parts.netloc,
                prefix=parts.path.strip("/") or None,
                client_options={"connect_timeout": "2s", "timeout": "30s", "allow_http": True},
                retry_config={"max_retries": 1, "retry_timeout": timedelta(seconds=5)},
            )
        except (exceptions.BaseError, ValueError) as error:
            raise CannotStart(f"The bucket {url} cannot be used: {_why(error)}", _CHECK) from None

    def put(self, key: SessionKey, name: str, data: bytes) -> None:
        with self._translating_errors():
            self._bucket.put(f"{_folder(key)}/{name}", data)

    def get(self, key: SessionKey, name: str) -> bytes | None:
        with self._translating_errors(), suppress(FileNotFoundError):
            return bytes(self._bucket.get(f"{_folder(key)}/{name}").bytes())
        return None

    def names(self, key: SessionKey) -> list[str]:
        with self._translating_errors():
            found = self._bucket.list(_folder(key)).collect()
        return sorted(each["path"].rpartition("/")[2] for each in found)

    def delete(self, key: SessionKey, names: list[str]) -> None:
        with self._translating_errors():
            self._bucket.delete([f"{_folder(key)}/{name}" for name in names])

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, OSError) as error:
            logs.warning("blobs.down", reason=_why(error))
            raise DependencyUnavailable(
                f"The bucket {self._url} cannot be used: {_why(error)}", _CHECK
            ) from None


def _folder(key: SessionKey) -> str:
    return digest(list(key))


def _why(error: Exception) -> str:
    return logs.redact(str(error).partition("\n")[0][:300])
