"""What carries frames, seen the same way from either end and on every transport."""

from __future__ import annotations

import asyncio
from collections import deque
from contextlib import suppress
from typing import Protocol

_CHUNK = 256 * 1024
_BATCH_FRAMES = 256
_ROOM = 256 * 1024


class Channel(Protocol):
    """A connection that carries whole frames. Both methods raise `OSError` once it is lost."""

    async def receive(self) -> bytes | None:
        """The next frame, or None once the other end has finished sending."""

    async def send(self, frame: bytes) -> None: ...


class LineChannel:
    """A `Channel` with one frame on each line. A line is cut short soon after `limit` bytes."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, limit: int | None = None
    ) -> None:
        self._reader, self._writer, self._limit = reader, writer, limit
        self._lines: deque[bytes] = deque()
        self._partial = bytearray()

    async def receive(self) -> bytes | None:
        while not self._lines:
            chunk = await self._reader.read(_CHUNK)
            if not chunk and not self._partial:
                return None
            *ends, rest = (chunk or b"\n").split(b"\n")
            if ends and self._partial:
                ends[0] = b"".join((self._partial, ends[0]))
                self._partial.clear()
            self._lines.extend(line for line in ends if line and not line.isspace())
            if self._limit is None or len(self._partial) <= self._limit:
                self._partial += rest
        return self._lines.popleft()

    async def send(self, frame: bytes) -> None:
        self._writer.write(frame + b"\n")
        await self._writer.drain()


class FrameWriter:
    """Queues frames and writes them. With `batch_bytes`, those that wait leave as one array.

    A write releases the GIL and must win it back, so few writes beat many.
    """

    def __init__(self, channel: Channel) -> None:
        self.batch_bytes = 0
        self.size = self._singly = 0
        self._channel = channel
        self._frames: deque[bytes] = deque()
        self._filled, self._shrunk = asyncio.Event(), asyncio.Event()

    def put(self, frame: bytes) -> None:
        if not self._frames:
            self._filled.set()
        self._frames.append(frame)
        self.size += len(frame)

    def keep_apart(self) -> None:
        """Has the frames that are waiting leave one by one, as an array must."""
        self._singly = len(self._frames)

    async def room(self, size: int = _ROOM) -> None:
        """Waits until no more than this is left to write."""
        while self.size > size:
            self._shrunk.clear()
            await self._shrunk.wait()

    async def run(self) -> None:
        """Writes until the other end has gone."""
        with suppress(OSError):
            while await self._filled.wait():
                while self._frames:
                    batch, size = self._take()
                    await self._channel.send(array(batch) if len(batch) > 1 else batch[0])
                    self.size -= size
                    self._shrunk.set()
                self._filled.clear()

    def _take(self) -> tuple[list[bytes], int]:
        frames, most = self._frames, self.batch_bytes - _BATCH_FRAMES - 1
        if self._singly:
            self._singly, most = self._singly - 1, 0
        if self.size <= most and len(frames) <= _BATCH_FRAMES:
            self._frames = deque()
            return [*frames], self.size
        batch = [frames.popleft()]
        size = len(batch[0])
        while frames and len(batch) < _BATCH_FRAMES and size + len(frames[0]) <= most:
            size += len(frames[0])
            batch.append(frames.popleft())
        return batch, size


def array(frames: list[bytes]) -> bytes:
    return b"[%b]" % b",".join(frames)
