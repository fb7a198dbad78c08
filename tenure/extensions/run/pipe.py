"""JSON lines over a Unix socket: the one way in which a host talks to the processes of a call."""

import asyncio
import json
import socket
from contextlib import suppress
from typing import Any, Self

MESSAGE_MAX_BYTES = 16 << 20


class Pipe:
    """One end of the socket. It never waits to send, and drops what is sent after a close."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def over(cls, connection: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=connection, limit=MESSAGE_MAX_BYTES))

    async def receive(self) -> dict[str, Any]:
        """The next message of a trusted peer, or an empty one if it has gone."""
        with suppress(ValueError):
            return dict(json.loads(await self.receive_line()))
        return {}

    async def receive_line(self) -> bytes:
        """Empty once the other end has gone. Raises ValueError for a line that is too long."""
        with suppress(OSError):
            return await self._reader.readline()
        return b""

    def send(self, **message: object) -> None:
        self.send_line(json.dumps(message))

    def send_line(self, line: str) -> None:
        if not self._writer.is_closing():
            self._writer.write(line.encode() + b"\n")

    @property
    def is_backed_up(self) -> bool:
        return self._writer.transport.get_write_buffer_size() > 0

    def finish_sending(self) -> None:
        with suppress(OSError):
            self._writer.write_eof()

    def close(self) -> None:
        """Closes once what was sent has left. `abort` does not wait for that."""
        self._writer.close()

    def abort(self) -> None:
        self._writer.transport.abort()
