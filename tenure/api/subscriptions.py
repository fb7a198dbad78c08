"""Waiting on a session: for a result, for its text, or for all of its events."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from tenure.actors.hub import Listener, Notification
from tenure.actors.system import System
from tenure.actors.transcript import Delta
from tenure.bridge import Reply, bridge_to, in_worker
from tenure.kernel.errors import Damaged
from tenure.kernel.events import Event, SessionKey
from tenure.kernel.results import Result
from tenure.ports.store import StoreDown
from tenure.values.data import append_text, copy_of

T = TypeVar("T")

_RETRY_SECONDS = 0.25


async def result(system: System, key: SessionKey, input_id: str) -> Result:
    while True:
        reply = Reply()
        unfinished = system.feed.expect(key, input_id, reply)
        try:
            if not unfinished or system.ingress.stopped:
                stored = await _patiently(system, key, partial(system.reader.result, key, input_id))
                if stored:
                    return stored
            found: Result | None = await reply.future
        finally:
            system.feed.stop_expecting(key, input_id, reply)
        if found:
            output = copy_of(found.output)
            return found if output is found.output else replace(found, output=output)


async def stream(system: System, key: SessionKey, input_id: str) -> AsyncGenerator[Delta]:
    """If what was heard is only the start of a text output, or nothing, the rest follows."""
    woken = asyncio.Event()
    listener = _listen(system, key, woken, live=True, input_id=input_id)
    ending = asyncio.ensure_future(result(system, key, input_id))
    ending.add_done_callback(lambda _: woken.set())
    heard: list[str] = []
    try:
        while True:
            woken.clear()
            over = ending.done()
            with system.feed.lock:
                news, _ = listener.take()
            for each in news:
                if isinstance(each, Delta):
                    if each.discard:
                        heard = ["".join(heard)[: -each.discard]]
                    append_text(heard, each)
                    yield each
            if over:
                break
            await woken.wait()
        output, text = ending.result().output, "".join(heard)
        if isinstance(output, str) and output != text and output.startswith(text):
            yield Delta(output[len(text) :], 0, (input_id,))
    finally:
        ending.cancel()
        system.feed.leave(key, listener)


async def follow(
    system: System, key: SessionKey, after: int, live: bool
) -> AsyncGenerator[Notification]:
    """Listens first and reads second, so that nothing falls between the two."""
    woken = asyncio.Event()
    listener = _listen(system, key, woken, live=live)
    listener.invalidate()
    try:
        while True:
            woken.clear()
            with system.feed.lock:
                news, behind = listener.take()
            while behind:
                page = await _patiently(system, key, partial(system.reader.events, key, after))
                for event in page:
                    after = event.seq
                    yield event
                behind = bool(page)
            for each in news:
                if not isinstance(each, Event):
                    yield each
                elif each.seq == after + 1:
                    after = each.seq
                    yield replace(each, payload=copy_of(each.payload))
                elif each.seq > after:
                    listener.invalidate()
            await woken.wait()
    finally:
        system.feed.leave(key, listener)


def _listen(
    system: System,
    key: SessionKey,
    woken: asyncio.Event,
    *,
    live: bool,
    input_id: str | None = None,
) -> Listener:
    wake = partial(bridge_to(asyncio.get_running_loop()).call, woken.set)
    listener = Listener(wake, live=live, input_id=input_id)
    system.feed.listen(key, listener)
    return listener


async def read(system: System, key: SessionKey, reading: Callable[[], T]) -> T:
    """A read that meets damage wakes the session, which sets a torn tail aside, and tries again."""
    try:
        return await in_worker(system.ports.readers, reading)
    except Damaged:
        if system.ingress.refusal or system.journal.down or system.tree.root is None:
            raise
    woken = Reply()
    system.ports.scheduler.soon(system.directory.wake, key, woken)
    await woken.future
    return await in_worker(system.ports.readers, reading)


async def _patiently(system: System, key: SessionKey, reading: Callable[[], T]) -> T:
    """One who is waiting anyway also waits out a store that is down."""
    while not system.ingress.stopped:
        try:
            return await read(system, key, reading)
        except StoreDown:
            await asyncio.sleep(_RETRY_SECONDS)
    assert system.ingress.refusal
    raise type(system.ingress.refusal)(
        system.ingress.refusal.message, system.ingress.refusal.suggestion
    )
