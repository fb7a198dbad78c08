"""The Linux calls that the standard library lacks."""

import ctypes
import fcntl
import os
import struct

_libc = ctypes.CDLL(None, use_errno=True)
_PR_SET_NO_NEW_PRIVS = 38
_NS_GET_USERNS = 0xB701
_CAPABILITY_VERSION = 0x20080522


def call(name: str, *arguments: int | bytes | None) -> int:
    """Calls a function of the C library, and raises OSError if it fails."""
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := int(getattr(_libc, name)(*words))) < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def forbid_new_privileges() -> None:
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def drop_capabilities() -> None:
    call("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))


def join(pid: int, kind: str) -> None:
    """Enters a namespace of process `pid`, for good, with every capability in it."""
    namespace = os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY)
    call("setns", fcntl.ioctl(namespace, _NS_GET_USERNS), 0)
    call("setns", namespace, 0)
