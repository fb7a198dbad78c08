"""A seccomp filter for what neither namespaces nor Landlock cover, such as the kernel's keyring."""

import ctypes
import errno
import os
import socket
import struct
import termios
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tenure.extensions.sandbox import linux

ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}

_NUMBERS: dict[str, tuple[int | None, int | None]] = {  # In the order of ARCHITECTURES.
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
    "prlimit64": (302, 261),
    "shmat": (30, 196),
    "shmctl": (31, 195),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utimensat": (280, 88),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "setxattrat": (463, 463),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "removexattrat": (466, 466),
    "file_setattr": (469, 469),
}
_SECCOMP = {"x86_64": 317, "aarch64": 277}
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_ALLOW, _REFUSE, _KILL = 0x7FFF0000, 0x00050000 | errno.EPERM, 0x80000000
_UNSUPPORTED, _NOTIFY = 0x00050000 | errno.ENOTSUP, 0x7FC00000
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_X32 = 0x40000000
_SET_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 1, 8, 32
_SET_FILE_FLAGS = 0x40086602, 0x401C5820
_MSG_FASTOPEN, _IPPROTO_MPTCP, _IPPROTO_SMC, _TIOCLINUX = 0x20000000, 262, 256, 0x541C
_SOCKET_TYPE = 0xF

_Instruction = tuple[int, int, int, int]


class _Test(NamedTuple):
    """Whether an argument, under a mask, equals a value."""

    argument: int
    value: int
    holds: bool = True
    mask: int = 0xFFFFFFFF


_Rule = tuple[str, list[_Test], int]
"""A call, the tests that it must all pass, and what is then done with it."""


def restrict(families: Sequence[int]) -> None:
    """From here on, this process and its descendants can open sockets of only these families."""
    _install([(name, tests, _REFUSE) for name, tests in _refused(families)], 0)


def stand_in_for_namespaces(handed_over: Collection[str]) -> int:
    """Keeps others' files and processes from the calls that Landlock does not see.

    The calls in `handed_over` wait for an answer through the descriptor that this returns.
    """
    rules: list[_Rule] = [(name, [], _NOTIFY) for name in handed_over]
    rules += ((name, [], _UNSUPPORTED) for name in _NUMBERS if "xattr" in name)
    for name in "utime", "utimes", "futimesat", "file_setattr", "shmat", "shmctl":
        rules.append((name, [], _REFUSE))
    rules += (("ioctl", [_Test(1, request)], _UNSUPPORTED) for request in _SET_FILE_FLAGS)
    rules.append(("prlimit64", [_Test(0, 0, holds=False)], _REFUSE))
    return _install(rules, _NEW_LISTENER | _WAIT_KILLABLE)


def numbers() -> dict[str, int]:
    """The number of each call that this machine has."""
    place = list(ARCHITECTURES).index(os.uname().machine)
    return {name: number for name, each in _NUMBERS.items() if (number := each[place])}


def _install(rules: Sequence[_Rule], flags: int) -> int:
    program = b"".join(struct.pack("HBBI", *each) for each in _program(rules))
    buffer = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(buffer))
    return linux.call("syscall", _SECCOMP[os.uname().machine], _SET_FILTER, flags, header)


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


def _program(rules: Sequence[_Rule]) -> list[_Instruction]:
    machine, known = os.uname().machine, numbers()
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_IF_EQUAL, 1, 0, ARCHITECTURES[machine]),
        (_RETURN, 0, 0, _KILL),
        (_LOAD, 0, 0, _NUMBER),
        (_IF_AT_LEAST, 0, 1, _X32),
        (_RETURN, 0, 0, _REFUSE),
    ]
    for name, tests, action in (each for each in rules if each[0] in known):
        rule = [(_RETURN, 0, 0, action)]
        for test in tests:  # Built backwards, so that a test that fails can jump over the rest.
            jumps = (0, len(rule)) if test.holds else (len(rule), 0)
            load = (_LOAD, 0, 0, _ARGUMENTS + 8 * test.argument)
            rule[:0] = load, (_AND, 0, 0, test.mask), (_IF_EQUAL, *jumps, test.value)
        program += (_LOAD, 0, 0, _NUMBER), (_IF_EQUAL, 0, len(rule), known[name]), *rule
    return [*program, (_RETURN, 0, 0, _ALLOW)]
