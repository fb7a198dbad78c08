"""Bounded downloads."""

import hashlib
from collections.abc import Callable
from typing import IO

import httpx2

from tenure.extensions.install.release import MAX_BYTES
from tenure.extensions.urls import secure, shown
from tenure.kernel.errors import DependencyUnavailable, InvalidArgument

TIMEOUT = 30.0

Progress = Callable[[int, int | None], None]
"""Told the bytes received so far, and the total if the source gave one."""


class Download:
    """Counts, hashes and bounds bytes on their way into a file."""

    def __init__(self, file: IO[bytes], progress: Progress | None, limit: int = MAX_BYTES) -> None:
        self.total: int | None = None
        self._file, self._progress, self._limit = file, progress, limit
        self._received = 0
        self._hash = hashlib.sha256()

    def write(self, chunk: bytes) -> int:
        self._received += len(chunk)
        if max(self._received, self.total or 0) > self._limit:
            raise InvalidArgument(
                f"The download is larger than {self._limit >> 20} MiB.",
                "Check the address, or ask its publisher for a smaller file.",
            )
        self._hash.update(chunk)
        if self._progress:
            self._progress(self._received, self.total)
        return self._file.write(chunk)

    @property
    def digest(self) -> str:
        return f"sha256:{self._hash.hexdigest()}"


def get(url: str, download: Download) -> None:
    def stay_secure(request: httpx2.Request) -> None:  # redirects included
        secure(str(request.url))

    try:
        with (
            httpx2.Client(
                timeout=TIMEOUT, follow_redirects=True, event_hooks={"request": [stay_secure]}
            ) as client,
            client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response,
        ):
            if response.status_code != 200:
                raise failed(url, f"the server answered {response.status_code}")
            download.total = int(response.headers.get("Content-Length", 0)) or None
            for chunk in response.iter_raw():
                download.write(chunk)
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
        raise failed(url, error) from None


def failed(source: str, cause: object) -> DependencyUnavailable:
    return DependencyUnavailable(
        f"Could not download {shown(source)}: {str(cause).rstrip('.') or type(cause).__name__}.",
        "Check the address and the network, then try again. Nothing was changed.",
    )
