"""The home folder: the lock that keeps it to one process, and its temporary folders."""

from __future__ import annotations

import fcntl
import os
import shutil
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tenure.kernel.errors import CannotStart, Conflict

# `struct flock`, whose fields the two systems order differently.
_FLOCK, _PID_AT = ("qqihh", 2) if sys.platform == "darwin" else ("hhqqi", 4)

_COPY_PREFIX = ".salvage-"

_held: set[tuple[int, Path]] = set()
_held_lock = threading.Lock()


def make_home(home: Path) -> None:
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise _unusable(home, error) from None


class HomeLock:
    """Keeps a home to one runtime, or raises `Conflict` with the pid of the one that has it.

    It is a POSIX record lock, which ends when its holder dies, and which no child inherits. Such a
    lock does not keep out its own process, and goes when that process closes the file anywhere. So
    a second runtime in the process is turned away before it opens the file.
    """

    def __init__(self, home: Path) -> None:
        self._claim = os.getpid(), home.resolve()
        with _held_lock:
            if self._claim in _held:
                raise _held_by(home, os.getpid())
            try:
                self._file = os.open(home / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            except OSError as error:
                raise _unusable(home, error) from None
            while not self._take():
                if pid := _holder(self._file):
                    os.close(self._file)
                    raise _held_by(home, pid)
            _held.add(self._claim)

    def close(self) -> None:
        with _held_lock:
            os.close(self._file)
            _held.discard(self._claim)

    def _take(self) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True


def is_held(home: Path) -> bool:
    """Whether a runtime has the home's lock. It only looks, and so keeps no runtime out."""
    with _held_lock:
        if (os.getpid(), home.resolve()) in _held:
            return True
        try:
            with (home / "lock").open("rb") as file:
                return _holder(file.fileno()) is not None
        except OSError:
            return False


def _holder(file: int) -> int | str | None:
    """The pid of another process that has the lock, or None."""
    query = [0, 0, 0, 0, 0]
    type_at = 3 if sys.platform == "darwin" else 0
    query[type_at] = fcntl.F_WRLCK
    packed = struct.pack(_FLOCK, *query).ljust(32, b"\0")
    answer = struct.unpack_from(_FLOCK, fcntl.fcntl(file, fcntl.F_GETLK, packed))
    if answer[type_at] == fcntl.F_UNLCK:
        return None
    return answer[_PID_AT] or "unknown, in another container"


def _held_by(home: Path, pid: int | str) -> Conflict:
    return Conflict(
        f"The home {home} is in use by another runtime (pid {pid}).",
        "Stop it or use another home. For several workers, run one sidecar (`tenure serve`) and "
        "connect to it, or use PostgreSQL as the store.",
    )


def _unusable(home: Path, error: OSError) -> CannotStart:
    return CannotStart(
        f"The home {home} is not a writable folder: {error.strerror}.",
        "Set home to a folder that you can write to.",
    )


@contextmanager
def folder_for_copy(home: Path) -> Iterator[Path]:
    """A temporary folder in the home, for a salvaged copy of its store."""
    remove_copies(home)
    with _locked(home, fcntl.LOCK_SH), TemporaryDirectory(dir=home, prefix=_COPY_PREFIX) as folder:
        yield Path(folder)


def remove_copies(home: Path) -> bool:
    """Removes the copies that killed commands have left. False if a command is still using one."""
    if copies := list(home.glob(f"{_COPY_PREFIX}*")):
        try:
            with _locked(home, fcntl.LOCK_EX | fcntl.LOCK_NB):
                for folder in filter(Path.exists, copies):
                    shutil.rmtree(folder)
        except BlockingIOError:
            return False
    return True


@contextmanager
def _locked(home: Path, how: int) -> Iterator[None]:
    """A lock on the folder itself, which is shared among the commands that have a copy in it."""
    descriptor = os.open(home, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
