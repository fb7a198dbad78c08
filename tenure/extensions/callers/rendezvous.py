"""How a turn finds the caller that it serves, in this process or another, to get a `Pipe` to it.

An input holds only data, and anyone who may send can write any. So who is calling, and their
terminal, come over a Unix socket that only the home's owner can find. With no one at the other
end, a turn starts nothing: a call is never begun for a caller that has gone.
"""

import asyncio
import os
import socket
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tenure.extensions.files import private_folder
from tenure.extensions.run.pipe import Pipe


async def accept(listener: socket.socket, descriptors: Sequence[int]) -> Pipe:
    """The caller's end. One byte goes first, which carries the descriptors that it lends."""
    connection, _ = await asyncio.get_running_loop().sock_accept(listener)
    with suppress(OSError):  # If the turn has hung up already, the first read will say so.
        socket.send_fds(connection, [b"!"], descriptors)
    return await Pipe.over(connection)


async def connect(home: Path, ticket: object) -> tuple[Pipe, list[int]]:
    """The turn's end, and the lent descriptors. Raises OSError or ValueError if no one is there."""
    loop, connection = asyncio.get_running_loop(), socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        await loop.sock_connect(connection, os.readlink(_link(home, str(ticket))))
        readable = asyncio.Event()
        loop.add_reader(connection, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(connection)
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
    except BaseException:
        connection.close()
        raise
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return await Pipe.over(connection), descriptors


@contextmanager
def listening(home: Path) -> Iterator[tuple[str, socket.socket]]:
    """A ticket, and the socket that it leads to. A home's own path may be too long for one."""
    ticket = uuid.uuid4().hex
    link = _link(home, ticket)
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(socket.socket(socket.AF_UNIX)) as listener,
    ):
        listener.bind(f"{folder}/socket")
        listener.listen()
        listener.setblocking(False)
        (private_folder(link.parent) / ticket).symlink_to(f"{folder}/socket")
        try:
            yield ticket, listener
        finally:
            link.unlink()


def _link(home: Path, ticket: str) -> Path:
    return home / "extensions" / "callers" / uuid.UUID(ticket).hex
