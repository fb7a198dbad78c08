"""Changes the modes, owners and times of files for a Landlock sandbox, which guards only contents.

A seccomp filter hands each such call to the reaper. The reaper opens the file, looks where it lies,
and changes that same open file, so a path that is swapped meanwhile leads nowhere else.
"""

import ctypes
import errno
import fcntl
import os
import select
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from tenure.extensions.sandbox import linux
from tenure.extensions.sandbox.layout import Mode, is_inside, mode_in

_RECEIVE, _SEND, _IS_WAITING = 0xC0502100, 0xC0182101, 0x40082102
_NOTIFICATION, _RESPONSE = struct.Struct("QI4xi12x6Q"), struct.Struct("QqiI")
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH = -100, 0x100, 0x1000
_PATH_MAX, _TWO_TIMES = 4096, 32


class _Call(NamedTuple):
    """What a system call changes, and the places of its arguments."""

    changes: Literal["mode", "owner", "times"]
    value: int
    descriptor: int | None = None
    path: int | None = None
    flags: int | None = None
    follows_links: bool = True


CALLS = {
    "chmod": _Call("mode", 1, path=0),
    "fchmod": _Call("mode", 1, descriptor=0),
    "fchmodat": _Call("mode", 2, descriptor=0, path=1),
    "fchmodat2": _Call("mode", 2, descriptor=0, path=1, flags=3),
    "chown": _Call("owner", 1, path=0),
    "lchown": _Call("owner", 1, path=0, follows_links=False),
    "fchown": _Call("owner", 1, descriptor=0),
    "fchownat": _Call("owner", 2, descriptor=0, path=1, flags=4),
    "utimensat": _Call("times", 2, descriptor=0, path=1, flags=3),
}


def serve(listener: int, names: Mapping[int, str], modes: Mapping[str, Mode]) -> None:
    """Answers a filter's calls until its processes are gone. It takes a thread of its own."""
    linux.drop_capabilities()  # Of this thread, so that it can do no more than the sandbox could.
    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    while waiting.poll()[0][1] & select.POLLIN:
        with suppress(OSError):  # The caller has been killed.
            fcntl.ioctl(listener, _RECEIVE, received := bytearray(_NOTIFICATION.size))
            id, pid, number, *arguments = _NOTIFICATION.unpack(received)
            error = 0
            try:
                call = CALLS[names[number]]
                with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                    fcntl.ioctl(listener, _IS_WAITING, struct.pack("Q", id))  # `pid` is still it.
                    _change(call, arguments, pid, memory.fileno(), modes)
            except OSError as refusal:
                error = refusal.errno or errno.EPERM
            except OverflowError:
                error = errno.EFAULT
            fcntl.ioctl(listener, _SEND, _RESPONSE.pack(id, 0, -error, 0))


def _change(
    call: _Call, arguments: Sequence[int], pid: int, memory: int, modes: Mapping[str, Mode]
) -> None:
    file = _opened(call, arguments, pid, memory)
    try:
        if not _is_writable(os.readlink(handle := f"/proc/self/fd/{file}"), modes):
            raise PermissionError(errno.EACCES, "It is not the sandbox's to change.")
        value, following = arguments[call.value : call.value + 2]
        if call.changes == "mode":
            os.chmod(handle, value & 0o7777)
        elif call.changes == "owner":
            os.chown(handle, _int(value), _int(following))
        else:
            times = os.pread(memory, _TWO_TIMES, value).ljust(_TWO_TIMES) if value else None
            linux.call("utimensat", _AT_FDCWD, os.fsencode(handle), times, 0)
    finally:
        os.close(file)


def _opened(call: _Call, arguments: Sequence[int], pid: int, memory: int) -> int:
    """The file that process `pid` means."""
    descriptor = _AT_FDCWD if call.descriptor is None else _int(arguments[call.descriptor])
    flags = 0 if call.flags is None else arguments[call.flags]
    start = f"/proc/{pid}/" + ("cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}")
    if call.path is None or not arguments[call.path]:
        return os.open(start, os.O_PATH)
    path = os.fsdecode(os.pread(memory, _PATH_MAX, arguments[call.path]).partition(b"\0")[0])
    if not path:
        return os.open(start if flags & _AT_EMPTY_PATH else "", os.O_PATH)
    if path.startswith("/proc/self/"):  # The C library names an open file in this way.
        path = path.replace("self", str(pid), 1)
    follows = call.follows_links and not flags & _AT_SYMLINK_NOFOLLOW
    return os.open(os.path.join(start, path), os.O_PATH | (0 if follows else os.O_NOFOLLOW))


def _is_writable(path: str, modes: Mapping[str, Mode]) -> bool:
    """A folder that holds a guarded path is not, since its mode decides who can reach that."""
    guarded = (each for each, mode in modes.items() if mode != "write")
    return mode_in(modes, path) == "write" and not any(is_inside(g, [path]) for g in guarded)


def _int(word: int) -> int:
    return ctypes.c_int(word).value
