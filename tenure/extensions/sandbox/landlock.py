"""Landlock, with which a process gives up files and ports without any privilege or namespace."""

import os
import stat
import struct
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress

from tenure.extensions.sandbox import linux
from tenure.extensions.sandbox.layout import Mode, entries, is_inside

FOR_FILES, FOR_PORTS, FOR_SCOPES = 3, 4, 6
"""The versions from which it guards files against truncation, TCP ports, and abstract sockets."""

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_PATH_RULE, _PORT_RULE = 1, 2
_EXECUTE, _WRITE_FILE, _READ_FILE, _LIST, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_MAKE_DEVICES = 1 << 6 | 1 << 11
_ALL = (1 << 15) - 1
_OF_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_RIGHTS: dict[Mode, int] = {
    "hidden": 0,
    "read": _EXECUTE | _READ_FILE | _LIST,
    "write": _ALL & ~_MAKE_DEVICES,
}
_CONNECT = 2
_ABSTRACT_SOCKETS_AND_SIGNALS = 3
_DEVICES = "null", "zero", "full", "random", "urandom"
_IN_PROC = "self", "cpuinfo", "meminfo", "stat", "uptime", "loadavg", "sys/vm/overcommit_memory"


def version() -> int:
    """The version of Landlock that the kernel offers, or 0."""
    try:
        return linux.call("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


def restrict_files(modes: Mapping[str, Mode]) -> None:
    rules = [
        *(rule for path, mode in modes.items() for rule in _rules(path, mode, modes)),
        *((f"/dev/{name}", _RIGHTS["write"]) for name in _DEVICES),
        *((f"/proc/{name}", _RIGHTS["read"]) for name in _IN_PROC),
    ]
    with _ruleset(_ALL, 0) as ruleset:
        for path, rights in rules:
            with suppress(FileNotFoundError, PermissionError):
                _allow(ruleset, path, rights)


def restrict_network(closed_ports: Collection[int]) -> None:
    """Closes these TCP ports, and others' abstract sockets if the kernel can."""
    if not closed_ports and version() < FOR_SCOPES:
        return
    with _ruleset(0, _CONNECT if closed_ports else 0) as ruleset:
        for port in range(1, 1 << 16) if closed_ports else ():  # A rule can only allow.
            if port not in closed_ports:
                rule = struct.pack("QQ", _CONNECT, port)
                linux.call("syscall", _ADD_RULE, ruleset, _PORT_RULE, rule, 0)


def _rules(path: str, mode: Mode, modes: Mapping[str, Mode]) -> Iterator[tuple[str, int]]:
    """A rule covers all below it. So a folder that holds a guarded path is given entry by entry."""
    inner = [each for each in modes if each != path and is_inside(each, [path])]
    rights = _RIGHTS[mode]
    for each in inner:
        is_hidden_file = modes[each] == "hidden" and not os.path.isdir(each)
        rights &= _LIST if is_hidden_file else _RIGHTS[modes[each]]
    if rights:
        yield path, rights
    if rights != _RIGHTS[mode]:
        for entry in entries(path):
            if entry not in modes:
                yield from _rules(entry, mode, modes)


def _allow(ruleset: int, path: str, rights: int) -> None:
    no_link = 0 if path == "/proc/self" else os.O_NOFOLLOW
    descriptor = os.open(path, os.O_PATH | os.O_CLOEXEC | no_link)
    try:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            rights &= _OF_A_FILE
        if rights:
            rule = struct.pack("=Qi", rights, descriptor)
            linux.call("syscall", _ADD_RULE, ruleset, _PATH_RULE, rule, 0)
    finally:
        os.close(descriptor)


@contextmanager
def _ruleset(files: int, network: int) -> Iterator[int]:
    """Yields a ruleset that refuses these rights but for the rules added, and then enforces it."""
    scopes = _ABSTRACT_SOCKETS_AND_SIGNALS if version() >= FOR_SCOPES else 0
    handled = struct.pack("QQQ", files, network, scopes)
    ruleset = linux.call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    yield ruleset
    linux.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
