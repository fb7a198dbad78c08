"""Blobs as files, in a folder for each session."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tenure import disk
from tenure.kernel.errors import DependencyUnavailable
from tenure.kernel.events import SessionKey
from tenure.kernel.identity import digest


class FileBlobs:
    """The `Blobs` port on a folder. A session's folder is named by a hash, not by its id."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, key: SessionKey, name: str, data: bytes) -> None:
        folder = self._folder(key)
        with self._translating_errors():
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
            # The name starts as the blob's does, so a draft left by a crash is deleted with it.
            with disk.replacing(folder / name, draft_prefix=f"{name}.") as file:
                file.write(data)
            disk.flush(self._root)
            disk.flush(self._root.parent)

    def get(self, key: SessionKey, name: str) -> bytes | None:
        with self._translating_errors(), suppress(FileNotFoundError):
            return (self._folder(key) / name).read_bytes()
        return None

    def names(self, key: SessionKey) -> list[str]:
        with self._translating_errors(), suppress(FileNotFoundError):
            return sorted(os.listdir(self._folder(key)))
        return []

    def delete(self, key: SessionKey, names: list[str]) -> None:
        with self._translating_errors():
            for name in names:
                (self._folder(key) / name).unlink(missing_ok=True)
        with suppress(OSError):
            disk.flush(self._folder(key))
            self._folder(key).rmdir()

    def _folder(self, key: SessionKey) -> Path:
        return self._root / digest(list(key))

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DependencyUnavailable(
                f"The blob folder {self._root} cannot be used: {error.strerror}.",
                "Check its disk and permissions.",
            ) from error
