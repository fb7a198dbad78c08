"""Runs a command in a network namespace that has loopback alone. Linux only.

Ray's and Restate's defaults call on outside addresses. That is turned off, and is not relied on.
"""

from __future__ import annotations

import fcntl
import os
import socket
import struct
import sys

_GET_FLAGS, _SET_FLAGS, _UP = 0x8913, 0x8914, 1
_REQUEST = struct.Struct("16sH22x")


def isolated(*command: str) -> list[str]:
    """The command line that runs `command` in a new namespace, under the same process id."""
    as_user = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
    return ["unshare", "--net", *as_user, sys.executable, "-I", __file__, *command]


def beside(pid: int, *command: str) -> list[str]:
    """The command line that runs `command` in the namespace of that process."""
    as_user = ["--user", "--preserve-credentials"] if os.geteuid() else []
    return ["nsenter", f"--target={pid}", "--net", *as_user, *command]


def require_isolation() -> None:
    if outward := [name for _, name in socket.if_nameindex() if name != "lo" and _is_up(name)]:
        sys.exit(f"This is started only where loopback is all there is, and here is {outward[0]}.")


def _is_up(name: str) -> bool:
    return bool(_flags(_GET_FLAGS, name, 0) & _UP)


def _flags(request: int, name: str, flags: int) -> int:
    with socket.socket() as handle:
        answer = fcntl.ioctl(handle, request, _REQUEST.pack(name.encode(), flags))
    return int(_REQUEST.unpack(answer)[1])


if __name__ == "__main__":
    require_isolation()
    _flags(_SET_FLAGS, "lo", _UP)
    os.execvp(sys.argv[1], sys.argv[1:])
