"""The protocol on a process's standard streams, which nothing else may then touch."""

from __future__ import annotations

import asyncio
import os
import select
import socket
import sys
import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from tenure.protocol.channel import LineChannel
from tenure.protocol.context import ServerContext
from tenure.protocol.grants import OWNER
from tenure.protocol.server.connection import Connection

_CHUNK = 256 * 1024
_FLUSH_SECONDS = 1.0


def claim_streams() -> tuple[int, int]:
    """Moves stdin and stdout to descriptors that no child gets. Call it before importing an agent.

    From then on descriptor 0 is empty and 1 leads to stderr, for Python, C and children alike.
    """
    sys.stdout.flush()
    streams = os.dup(0), os.dup(1)

    def empty(*descriptors: int, inheritable: bool) -> None:
        with open(os.devnull, "r+b") as nothing:
            for descriptor in descriptors:
                os.dup2(nothing.fileno(), descriptor, inheritable)

    empty(0, inheritable=True)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    # A forked child that kept them open would hide this process's death.
    os.register_at_fork(after_in_child=lambda: empty(*streams, inheritable=False))
    return streams


class Stdio:
    """The stdio transport. Threads copy the streams, which may be files, to and from a socket."""

    def __init__(self) -> None:
        self._input, self._output = claim_streams()
        self._near, self._far = socket.socketpair()
        self._writing = threading.Thread(target=self._copy_out, name="tenure-stdout", daemon=True)
        self._connection: Connection | None = None
        self.ended = Future[None]()
        """Done once the client has closed its input and been answered, or has hung up."""

    async def serve(
        self, context: ServerContext, drain_timeout: float, stop: asyncio.Event
    ) -> None:
        """There is no second stdin to connect by, so the connection outlives a restart."""
        connection = self._connection = self._connection or await self._connect(context)
        running = asyncio.create_task(self._run_connection(connection, drain_timeout))
        try:
            await stop.wait()
        finally:
            running.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                await connection.while_connected(connection.outbox.room(0))

    def close(self) -> None:
        """Waits for what was sent to reach stdout."""
        with suppress(OSError):
            self._near.shutdown(socket.SHUT_WR)
        if self._writing.is_alive():
            self._writing.join(_FLUSH_SECONDS)

    async def _connect(self, context: ServerContext) -> Connection:
        reader, writer = await asyncio.open_connection(sock=self._near.dup())
        writer.transport.set_write_buffer_limits(0)
        threading.Thread(target=self._copy_in, name="tenure-stdin", daemon=True).start()
        self._writing.start()
        return Connection(
            context, OWNER, LineChannel(reader, writer, context.limits.frame_max_bytes)
        )

    async def _run_connection(self, connection: Connection, drain_timeout: float) -> None:
        await connection.while_connected(connection.read())
        await connection.drain(drain_timeout)
        self._end()

    def _end(self) -> None:
        with suppress(InvalidStateError):  # A client may close its input and hang up too.
            self.ended.set_result(None)

    def _copy_in(self) -> None:
        with suppress(OSError):
            while select.select([self._input], [], []) and (data := os.read(self._input, _CHUNK)):
                self._far.sendall(data)
        with suppress(OSError):
            self._far.shutdown(socket.SHUT_WR)
        # A client that has died closes both streams, and there is no one to stay and answer.
        hang_up = select.poll()
        hang_up.register(self._output, 0)
        hang_up.poll()
        self._end()

    def _copy_out(self) -> None:
        try:
            while data := memoryview(self._far.recv(_CHUNK)):
                while data and select.select([], [self._output], []):
                    with suppress(BlockingIOError):
                        data = data[os.write(self._output, data) :]
        except OSError:
            self._far.shutdown(socket.SHUT_RDWR)
