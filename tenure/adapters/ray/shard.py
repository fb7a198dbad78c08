"""The Ray actor in which a host runs.

It belongs to no gateway, so that it serves several and outlives a crash of any. It ends when the
last one leaves, when none has called for a minute, or when its node is drained.
"""

from __future__ import annotations

import asyncio
import os
import pickle
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, TypeAlias

import ray
from ray.exceptions import RayError

from tenure.adapters.bus import FastPathBus
from tenure.adapters.ray.batching import MESSAGE_MAX, MessageBatcher, ShardSender
from tenure.adapters.ray.driver_process import START_SECONDS
from tenure.adapters.ray.nodes import seconds_left
from tenure.kernel.errors import TenureError
from tenure.ports.cluster import Bus

ABANDONED_SECONDS = 60.0
_GATHER_SECONDS = 0.1
_POLL_SECONDS = 2.0
_PRESENT_SECONDS = 3 * _POLL_SECONDS

Opener: TypeAlias = Callable[
    [str, Callable[[Bus], Bus]], AbstractAsyncContextManager[Callable[[float], None]]
]
"""Runs a host of this name, with its bus wrapped. It gives a setter of its shutdown timeout."""


class Shard:
    """Runs one host, on a thread of its own, so that an agent which blocks cannot cut it off."""

    def __init__(self) -> None:
        self._bus: FastPathBus
        self._host: str | None = None
        self._thread: threading.Thread | None = None
        self._agents_loop: asyncio.AbstractEventLoop | None = None
        self._opened, self._retiring, self._closed = Future[Any](), Future[Any](), Future[Any]()
        self._peers: dict[str, ShardSender] = {}
        self._outboxes: dict[str, MessageBatcher] = {}
        self._called = {"": time.monotonic() + START_SECONDS}
        """When each gateway last called. The nameless one is that which has yet to."""
        context = ray.get_runtime_context()
        self._itself, self._node = context.current_actor, context.get_node_id()
        self._watcher = asyncio.ensure_future(self._watch())

    async def open(self, name: str, opener: bytes) -> str | tuple[str, str]:
        """The host's id, or else why it cannot start and what to do. Any gateway may ask again."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, args=(name, opener), daemon=True)
            self._thread.start()
        answer: str | tuple[str, str] = await _outcome(self._opened)
        return answer

    async def deliver(self, host: str, messages: list[bytes]) -> None:
        """Takes messages for the host, unless Ray has restarted this actor as another since."""
        if host == self._host:
            self._bus.receive(messages)

    async def collect(self, host: str, gateway: str) -> list[bytes] | None:
        """A long poll for a gateway's messages, as no one can call a driver.

        None means that the host is gone.
        """
        if host != self._host:
            return None
        self._called[gateway] = time.monotonic()
        self._called.pop("", None)
        if gateway not in self._outboxes:
            self._outboxes[gateway] = MessageBatcher(self._gather)
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                return await self._outboxes[gateway].take()
        return []

    async def set_peers(self, shards: dict[str, Any]) -> None:
        for host in self._peers.keys() - shards.keys():
            self._peers.pop(host).close()
        for host in shards.keys() - self._peers.keys() - {self._host}:
            self._peers[host] = ShardSender(shards[host], host, self._gather)

    async def leave(self, gateway: str) -> None:
        self._forget(gateway)
        if not any(map(self._is_present, self._outboxes)):
            await self._retire(None)

    async def _gather(self) -> None:
        """Lets messages pile up while the agents keep their loop busy, and no longer.

        Every call to Ray would take a few milliseconds of the processor from them.
        """
        if self._agents_loop:
            lull = Future[None]()
            with suppress(RuntimeError):  # The loop has just closed.
                self._agents_loop.call_soon_threadsafe(lull.set_result, None)
                await asyncio.wait([asyncio.wrap_future(lull)], timeout=_GATHER_SECONDS)

    async def _retire(self, seconds: float | None) -> None:
        """Stops the host, then this actor. Running effects have `seconds`, or the usual time."""
        if not self._retiring.done():
            self._retiring.set_result(seconds)
        if self._thread:
            with suppress(TimeoutError):  # An agent's import may never end.
                await asyncio.wait_for(_outcome(self._opened), ABANDONED_SECONDS)
                await _outcome(self._closed)
        await asyncio.to_thread(ray.kill, self._itself)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            for gateway, called in list(self._called.items()):
                if time.monotonic() - called > ABANDONED_SECONDS:
                    self._forget(gateway)
            if not self._called:
                await self._retire(None)
            with suppress(RayError):
                if seconds := await asyncio.to_thread(seconds_left, self._node):
                    await self._retire(seconds)

    def _forget(self, gateway: str) -> None:
        self._called.pop(gateway, None)
        self._outboxes.pop(gateway, None)

    def _is_present(self, gateway: str) -> bool:
        return time.monotonic() < self._called.get(gateway, -_PRESENT_SECONDS) + _PRESENT_SECONDS

    def _wrap_bus(self, fallback: Bus) -> Bus:
        self._bus = FastPathBus(fallback, self._offer, MESSAGE_MAX)
        return self._bus

    def _offer(self, host: str, message: bytes) -> bool:
        outbox = self._outboxes.get(host) if self._is_present(host) else self._peers.get(host)
        return outbox is not None and outbox.put(message)

    def _run(self, name: str, opener: bytes) -> None:
        async def serve(open_host: Opener) -> None:
            self._agents_loop = asyncio.get_running_loop()
            async with open_host(name, self._wrap_bus) as set_timeout:
                self._host = self._bus.host
                self._opened.set_result(self._host)
                if (seconds := await _outcome(self._retiring)) is not None:
                    set_timeout(seconds)
            self._closed.set_result(None)

        try:
            asyncio.run(serve(pickle.loads(opener)))
        except BaseException as error:
            if self._opened.done():
                traceback.print_exc()
                os._exit(1)  # Ray starts it again.
            refusal = error if isinstance(error, TenureError) else TenureError(repr(error))
            self._opened.set_result((refusal.message, refusal.suggestion))
            self._closed.set_result(None)


async def _outcome(future: Future[Any]) -> Any:
    """Awaits a future that others wait for too, and so must not be cancelled."""
    return await asyncio.shield(asyncio.wrap_future(future))
