"""Connects a sandbox that has a network of its own to the hosts that it was granted.

Each host gets an address inside the sandbox, by its /etc/hosts. The reaper listens there, and
passes each connection on from outside. So a program needs no proxy setting, and TLS stays its own.
"""

import fcntl
import ipaddress
import os
import socket
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress

from tenure.extensions.sandbox import linux

MAX_CONNECTIONS = 256

_CONNECT_SECONDS = 30
_SIOCSIFADDR, _IP_FREEBIND = 0x8916, 15

_Address = tuple[str, int]


class Forwarder:
    """Forwards connections to the `granted` addresses, but never to the `closed` ones."""

    def __init__(self, granted: Sequence[_Address], closed: Sequence[_Address]) -> None:
        self._closed = closed
        names = sorted({name for name, _ in granted if not _is_literal(name)})
        self._inside = {name: f"127.1.0.{number}" for number, name in enumerate(names, 1)}
        self._routes = {(self._address_of(name), port): (name, port) for name, port in granted}
        self._free = threading.BoundedSemaphore(MAX_CONNECTIONS)

    @property
    def hosts_file(self) -> bytes:
        names = {"localhost": "127.0.0.1"} | self._inside
        return "".join(f"{address} {name}\n" for name, address in names.items()).encode()

    def serve(self, pid: int) -> None:
        """Starts to listen in the network of process `pid`."""
        ours, theirs = socket.socketpair()
        if (helper := os.fork()) == 0:  # Joining a user namespace cannot be undone.
            try:
                linux.join(pid, "net")
                for number, address in enumerate(self._routes):
                    with _listener(number, address) as listener:
                        socket.send_fds(theirs, [b"!"], [listener.fileno()])
            finally:
                os._exit(0)
        theirs.close()
        with ours:
            received = [socket.recv_fds(ours, 1, 1)[1] for _ in self._routes]
        os.waitpid(helper, 0)
        if not all(received):
            raise OSError("its hosts cannot be given addresses in the sandbox")
        for (descriptor,), target in zip(received, self._routes.values(), strict=True):
            listening = socket.socket(fileno=descriptor), target
            threading.Thread(target=self._accept, args=listening, daemon=True).start()

    def _address_of(self, name: str) -> str:
        return "127.0.0.1" if name == "localhost" else self._inside.get(name, name)

    def _accept(self, listener: socket.socket, target: _Address) -> None:
        while self._free.acquire():
            try:
                inner, _ = listener.accept()
                threading.Thread(target=self._forward, args=(inner, target), daemon=True).start()
            except (OSError, RuntimeError):
                self._free.release()

    def _forward(self, inner: socket.socket, target: _Address) -> None:
        try:
            with inner, suppress(OSError), self._connect(*target) as outer:
                for end in inner, outer:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                replies = threading.Thread(target=_copy, args=(outer, inner), daemon=True)
                replies.start()
                _copy(inner, outer)
                replies.join()
        finally:
            self._free.release()

    def _connect(self, name: str, port: int) -> socket.socket:
        for address in _resolve(name):
            if may_reach(name, address, port, self._closed):
                with suppress(OSError):
                    outer = socket.create_connection((address, port), _CONNECT_SECONDS)
                    outer.settimeout(None)
                    return outer
        raise ConnectionRefusedError


def may_reach(name: str, address: str, port: int, closed: Sequence[_Address]) -> bool:
    """Whether the granted `name` may lead to `address`, which whoever owns the name chooses."""
    parsed = ipaddress.ip_address(address)
    parsed = getattr(parsed, "ipv4_mapped", None) or parsed
    if not _is_literal(name) and (parsed.is_loopback or parsed.is_link_local or not int(parsed)):
        return False
    theirs = [
        each for host, closed_port in closed if closed_port == port for each in _resolve(host)
    ]
    return not any(each == str(parsed) or (_is_own(each) and _is_own(address)) for each in theirs)


def _is_literal(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost"
    return True


def _resolve(name: str) -> list[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)]


def _is_own(address: str) -> bool:
    with suppress(OSError), socket.socket(_family_of(address)) as probe:
        probe.bind((address, 0))
        return True
    return False


def _family_of(address: str) -> int:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _listener(number: int, address: _Address) -> socket.socket:
    listener = socket.socket(_family_of(address[0]))
    listener.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)  # The interface may not be up yet.
    if not ipaddress.ip_address(address[0]).is_loopback:
        alias, packed = f"lo:{number}".encode(), socket.inet_aton(address[0])
        with suppress(FileExistsError):
            request = struct.pack("16sH2x4s16x", alias, socket.AF_INET, packed)
            fcntl.ioctl(listener, _SIOCSIFADDR, request)
    listener.bind(address)
    listener.listen()
    return listener


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
