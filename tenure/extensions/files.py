"""Small files that several processes share: written whole, and guarded by kernel locks."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tenure import disk


def private_folder(path: Path) -> Path:
    """Make `path`, and any missing parent, readable by its owner only."""
    if not path.is_dir():
        private_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
    return path


def write_json(path: Path, value: object) -> None:
    """Replace `path` durably. A reader sees the old value or the new one, never a part."""
    private_folder(path.parent)
    with disk.replacing(path) as file:
        file.write(json.dumps(value).encode())


def read_json(path: Path, default: Any = None) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return default


def try_lock(path: Path) -> int | None:
    """Lock `path` until the returned descriptor is closed, or its process dies. None if taken."""
    descriptor = _open_lock(path)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


@contextmanager
def locked(path: Path) -> Iterator[None]:
    descriptor = _open_lock(path)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _open_lock(path: Path) -> int:
    private_folder(path.parent)
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
