"""Files that appear whole or not at all, and survive a power cut."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from tenure.kernel.errors import DependencyUnavailable


def flush(path: Path) -> None:
    """Makes a file's bytes, or a folder's names, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(draft: Path, path: Path) -> None:
    """Gives a finished file, folder or link its name, in one durable step."""
    draft.replace(path)
    flush(path.parent)


@contextmanager
def replacing(path: Path, draft_prefix: str = ".draft-") -> Iterator[IO[bytes]]:
    """Yields a private draft beside `path`, which takes its place unless the block raises."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=draft_prefix)
    draft = Path(name)
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def unwritable(path: Path, error: OSError) -> DependencyUnavailable:
    return DependencyUnavailable(
        f"{path} cannot be written: {error.strerror}.", "Check its disk and permissions."
    )
