"""Small files that several processes share: written whole, and guarded by kernel locks."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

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


def try_lock(path: Path) -> IO[bytes] | None:
    """Lock `path` until the returned file is closed, or its process dies. None if it is taken."""
    file = _open_lock(path)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


@contextmanager
def locked(path: Path) -> Iterator[None]:
    with _open_lock(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def editing(path: Path, default: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields a file's JSON object under its lock, and writes it back unless the block raises."""
    with locked(path.with_suffix(".lock")):
        yield (value := read_json(path, default))
        write_json(path, value)


def _open_lock(path: Path) -> IO[bytes]:
    private_folder(path.parent)
    return open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)
