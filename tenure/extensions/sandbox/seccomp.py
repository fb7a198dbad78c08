"""A seccomp filter for what neither namespaces nor Landlock cover, such as the kernel's keyring."""

import ctypes
import errno
import os
import socket
import struct
import termios
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tenure.extensions.sandbox import linux

ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}

_NUMBERS = {  # In the order of ARCHITECTURES.
    "socket": (41, 198),
    "socketpair": (53, 199),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
    "ioctl": (16, 29),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "io_uring_setup": (425, 425),
}
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_ALLOW, _REFUSE, _KILL = 0x7FFF0000, 0x00050000 | errno.EPERM, 0x80000000
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_X32 = 0x40000000
_PR_SET_SECCOMP, _FILTER = 22, 2
_MSG_FASTOPEN, _IPPROTO_MPTCP, _IPPROTO_SMC, _TIOCLINUX = 0x20000000, 262, 256, 0x541C
_SOCKET_TYPE = 0xF

_Instruction = tuple[int, int, int, int]


class _Test(NamedTuple):
    """Whether an argument, under a mask, equals a value."""

    argument: int
    value: int
    holds: bool = True
    mask: int = 0xFFFFFFFF


def restrict(families: Sequence[int]) -> None:
    """From here on, this process and its descendants can open sockets of only these families."""
    program = b"".join(struct.pack("HBBI", *each) for each in _program(families))
    buffer = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(buffer))
    linux.call("prctl", _PR_SET_SECCOMP, _FILTER, header, 0, 0)


def _refused(families: Sequence[int]) -> Iterator[tuple[str, list[_Test]]]:
    """Each call that is refused, if all of its tests pass."""
    for name in "add_key", "request_key", "keyctl", "io_uring_setup":
        yield name, []
    for request in termios.TIOCSTI, _TIOCLINUX:  # They would type into a lent terminal.
        yield "ioctl", [_Test(1, request)]
    yield "socket", [_Test(0, family, holds=False) for family in families]
    if socket.AF_UNIX not in families:  # Half of a pair of datagram sockets can send to any other.
        connected = socket.SOCK_STREAM, socket.SOCK_SEQPACKET
        yield "socketpair", [_Test(1, kind, False, _SOCKET_TYPE) for kind in connected]
    # These make TCP connections that Landlock's rules for ports do not see.
    for protocol in _IPPROTO_MPTCP, _IPPROTO_SMC:
        yield "socket", [_Test(2, protocol)]
    for name, flags in ("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3):
        yield name, [_Test(flags, _MSG_FASTOPEN, mask=_MSG_FASTOPEN)]


def _program(families: Sequence[int]) -> list[_Instruction]:
    machine = os.uname().machine
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_IF_EQUAL, 1, 0, ARCHITECTURES[machine]),
        (_RETURN, 0, 0, _KILL),
        (_LOAD, 0, 0, _NUMBER),
        (_IF_AT_LEAST, 0, 1, _X32),
        (_RETURN, 0, 0, _REFUSE),
    ]
    for name, tests in _refused(families):
        rule = [(_RETURN, 0, 0, _REFUSE)]
        for test in tests:  # Built backwards, so that a test that fails can jump over the rest.
            jumps = (0, len(rule)) if test.holds else (len(rule), 0)
            load = (_LOAD, 0, 0, _ARGUMENTS + 8 * test.argument)
            rule[:0] = load, (_AND, 0, 0, test.mask), (_IF_EQUAL, *jumps, test.value)
        number = _NUMBERS[name][list(ARCHITECTURES).index(machine)]
        program += (_LOAD, 0, 0, _NUMBER), (_IF_EQUAL, 0, len(rule), number), *rule
    return [*program, (_RETURN, 0, 0, _ALLOW)]
