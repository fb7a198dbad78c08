"""Keeps the mounts over guarded paths in place. One goes when its file is replaced from outside.

That is how Git writes its config, and how many editors save.
"""

import os
import stat
import struct
from collections.abc import Mapping
from contextlib import suppress

from tenure.extensions.sandbox import linux
from tenure.extensions.sandbox.layout import Mode

_MS_BIND, _MOUNT_SETATTR, _AT_FDCWD, _READ_ONLY, _NO_DEVICES = 0x1000, 442, -100, 1, 4


class Covers:
    """Watches these guarded paths. It holds each open, so that no new file gets its inode."""

    def __init__(self, modes: Mapping[str, Mode]) -> None:
        self._modes, self._held = modes, {path: _opened(path) for path in modes}

    def renew(self, pid: int) -> str | None:
        """Covers new files in the sandbox of process `pid`. Returns a path that it cannot cover."""
        for path, held in self._held.items():
            if _identity(held) == _identity(path):
                continue
            if held is None or (new := _opened(path)) is None:
                return path
            os.close(held)
            self._held[path] = new
            if not (stat.S_ISREG(os.fstat(new).st_mode) and _cover(pid, path, self._modes[path])):
                return path
        return None


def _cover(pid: int, path: str, mode: Mode) -> bool:
    if (helper := os.fork()) == 0:
        try:
            linux.join(pid, "mnt")
            source, target = os.fsencode(path if mode == "read" else os.devnull), os.fsencode(path)
            linux.call("mount", source, target, None, _MS_BIND, None)
            flags = struct.pack("4Q", _READ_ONLY | _NO_DEVICES, 0, 0, 0)
            linux.call("syscall", _MOUNT_SETATTR, _AT_FDCWD, target, 0, flags, len(flags))
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(helper, 0)[1] == 0


def _opened(path: str) -> int | None:
    with suppress(OSError):
        return os.open(path, os.O_PATH | os.O_NOFOLLOW)
    return None


def _identity(file: str | int | None) -> int | None:
    with suppress(OSError):
        if file is not None:
            return (os.lstat(file) if isinstance(file, str) else os.fstat(file)).st_ino
    return None
