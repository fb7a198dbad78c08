"""One end of the socket between a host and a worker: JSON-RPC frames, a batch on each line."""

from __future__ import annotations

import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from typing import Any

import msgspec

from tenure.kernel.errors import TenureError
from tenure.kernel.events import Json, Payload
from tenure.ports.runtime import Done
from tenure.protocol import frames
from tenure.protocol.channel import array


class _Frame(msgspec.Struct, gc=False):
    """A request or a notification, which has a `method`, or else a response."""

    method: str = ""
    params: Payload = {}
    id: int | None = None
    result: Json = None
    error: Payload | None = None


def _builtin(value: object) -> object:
    """For a subclass of str, int or float, which a user's code may have given."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise TypeError(f"A {type(value).__name__} cannot pass between a host and its worker.")


_encode = msgspec.json.Encoder(enc_hook=_builtin).encode
_decode = msgspec.json.Decoder(list[_Frame] | _Frame).decode


class Link:
    """Queues frames until `flush`. Any thread may send, and none is ever held up by the other end.

    `on_queued` is called when a frame is the first since a flush, and must arrange the next one.
    """

    def __init__(self, connection: socket.socket, on_queued: Callable[[], object]) -> None:
        self._connection, self.on_queued = connection, on_queued
        self._queued: deque[bytes] = deque()
        self._flush_due = False
        self._lock = threading.Lock()
        self._backlog: deque[bytes] = deque()
        """What the socket had no room for. A thread writes it, for as long as there is any."""
        self._ids = count(1)
        self._calls: dict[int, Done] = {}

    def send(self, method: str, params: Payload, done: Done | None = None) -> None:
        """A notification, or with `done` a request."""
        if done is None:
            return self._put({"jsonrpc": "2.0", "method": method, "params": params})
        self._calls[id := next(self._ids)] = done
        return self._put({"jsonrpc": "2.0", "id": id, "method": method, "params": params})

    def queue(self, method: str, params: Payload) -> None:
        """A notification that goes with the next flush, which its sender must see to."""
        self._queued.append(_encode({"jsonrpc": "2.0", "method": method, "params": params}))

    def answer(self, id: int | None, value: Json, error: BaseException | None = None) -> None:
        if isinstance(error, Exception):
            described = frames.describe(error)
            described["data"]["kind"] = type(error).__name__
            self._put({"jsonrpc": "2.0", "id": id, "error": described})
        else:
            self._put({"jsonrpc": "2.0", "id": id, "result": value})

    def flush(self) -> None:
        with self._lock:
            self._flush_due, queued = False, self._queued
            if not queued:
                return
            line = array([queued.popleft() for _ in range(len(queued))]) + b"\n"
            if self._backlog:
                self._backlog.append(line)
                return
            try:
                sent = self._connection.send(line, socket.MSG_DONTWAIT)
            except BlockingIOError:
                sent = 0
            except OSError:
                return  # Whoever reads finds that the other end has gone.
            if sent < len(line):
                self._backlog.append(line[sent:])
                threading.Thread(target=self._catch_up, name="tenure-link", daemon=True).start()

    def batches(self) -> Iterator[list[Any]]:
        """Blocks for each batch of frames, until the other end has gone."""
        with suppress(OSError), self._connection.makefile("rb", 256 * 1024) as lines:
            for line in lines:
                if line.endswith(b"\n"):
                    batch = _decode(line)
                    yield batch if isinstance(batch, list) else [batch]

    def settle(self, response: Any) -> None:
        """Gives a response to whoever made the request."""
        if done := self._calls.pop(response.id, None):
            done(response.result, response.error and _error(response.error))

    def close(self, error: TenureError) -> None:
        """Fails the requests that have no response."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()
        calls, self._calls = self._calls, {}
        for done in calls.values():
            done(None, error)

    def _put(self, frame: Payload) -> None:
        self._queued.append(_encode(frame))
        if not self._flush_due:
            self._flush_due = True
            self.on_queued()

    def _catch_up(self) -> None:
        while True:
            with suppress(OSError):
                self._connection.sendall(self._backlog[0])
            with self._lock:
                self._backlog.popleft()
                if not self._backlog:
                    return


def _error(described: Payload) -> TenureError:
    """The very class that was raised, since a turn treats some of one code differently."""
    error, kinds = frames.rebuild(described), [TenureError]
    for kind in kinds:
        if kind.__name__ == described.get("data", {}).get("kind") and kind.code == error.code:
            with suppress(TypeError):
                return kind(error.message, error.suggestion)
        kinds += kind.__subclasses__()
    return error
