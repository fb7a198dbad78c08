"""The private line between a caller and the turn that serves it, in this process or another.

An input holds only data, and anyone who may send can write any. So who is calling, and their
terminal, come over a Unix socket that only the home's owner can find. With no one at the other
end, a turn starts nothing: a call is never begun for a caller that has gone.
"""

import asyncio
import json
import os
import socket
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from tenure.extensions.files import private_folder

_MESSAGE_BYTES = 1 << 20


class Line:
    """JSON lines, after one byte that carries any descriptors."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def answer(cls, listener: socket.socket, descriptors: Sequence[int]) -> Self:
        connection, _ = await asyncio.get_running_loop().sock_accept(listener)
        with suppress(OSError):  # If the turn has hung up already, the first read will say so.
            socket.send_fds(connection, [b"!"], descriptors)
        return cls(*await asyncio.open_unix_connection(sock=connection, limit=_MESSAGE_BYTES))

    @classmethod
    async def dial(cls, home: Path, ticket: object) -> tuple[Self, list[int]]:
        """Raises OSError or ValueError if no one is there."""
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
        streams = await asyncio.open_unix_connection(sock=connection, limit=_MESSAGE_BYTES)
        return cls(*streams), descriptors

    async def hear(self) -> dict[str, Any]:
        """The next message, or an empty one if the other end has gone."""
        try:
            return dict(json.loads(await self._reader.readline() or "{}"))
        except (OSError, ValueError):
            return {}

    def say(self, **message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.dumps(message).encode() + b"\n")

    @property
    def is_backed_up(self) -> bool:
        return self._writer.transport.get_write_buffer_size() > 0

    def close(self) -> None:
        self._writer.close()


@contextmanager
def listening(home: Path) -> Iterator[tuple[str, socket.socket]]:
    """A ticket, and the socket that it leads to. A home's own path may be too long for one."""
    ticket = uuid.uuid4().hex
    link = _link(home, ticket)
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(socket.socket(socket.AF_UNIX)) as listener,
    ):
        listener.bind(f"{folder}/line")
        listener.listen()
        listener.setblocking(False)
        (private_folder(link.parent) / ticket).symlink_to(f"{folder}/line")
        try:
            yield ticket, listener
        finally:
            link.unlink()


def _link(home: Path, ticket: str) -> Path:
    return home / "extensions" / "callers" / uuid.UUID(ticket).hex
