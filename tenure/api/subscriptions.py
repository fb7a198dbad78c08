"""Waiting on a session: for a result, for its text, or for all of its events."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from tenure.actors.hub import Listener, Notification
from tenure.actors.transcript import Delta
from tenure.api.service import ServiceParts
from tenure.bridge import Reply, bridge_to, in_worker
from tenure.kernel.errors import Damaged
from tenure.kernel.events import Event, SessionKey
from tenure.kernel.results import Result
from tenure.ports.store import StoreDown
from tenure.values.data import append_text, copy_of

T = TypeVar("T")

_RETRY_SECONDS = 0.25


async def result(parts: ServiceParts, key: SessionKey, input_id: str) -> Result:
    """Waits for an input's result. It listens at the hub before it reads, so it misses none."""
    while True:
        reply = Reply()
        unfinished = parts.hub.expect(key, input_id, reply)
        try:
            if not unfinished or parts.ingress.stopped:
                stored = await _read_retrying(
                    parts, key, partial(parts.reader.result, key, input_id)
                )
                if stored:
                    return stored
            found: Result | None = await reply.future
        finally:
            parts.hub.stop_expecting(key, input_id, reply)
        if found:
            output = copy_of(found.output)
            is_shared = found.spent or output is not found.output
            return replace(found, output=output, spent=dict(found.spent)) if is_shared else found


async def stream(parts: ServiceParts, key: SessionKey, input_id: str) -> AsyncGenerator[Delta]:
    """Gives a turn's text as it comes, and at the end any of a text output that it has missed."""
    woken = asyncio.Event()
    listener = _listen(parts, key, woken, live=True, input_id=input_id)
    ending = asyncio.ensure_future(result(parts, key, input_id))
    ending.add_done_callback(lambda _: woken.set())
    pieces: list[str] = []
    try:
        while True:
            woken.clear()
            over = ending.done()
            with parts.hub.lock:
                items, _ = listener.take()
            for each in items:
                if isinstance(each, Delta):
                    if each.discard:
                        pieces = ["".join(pieces)[: -each.discard]]
                    append_text(pieces, each)
                    yield each
            if over:
                break
            await woken.wait()
        output, text = ending.result().output, "".join(pieces)
        if isinstance(output, str) and output != text and output.startswith(text):
            yield Delta(output[len(text) :], 0, (input_id,))
    finally:
        ending.cancel()
        parts.hub.leave(key, listener)


async def follow(
    parts: ServiceParts, key: SessionKey, after: int, live: bool
) -> AsyncGenerator[Notification]:
    """Gives every event after a seq. It listens before it reads, so that none falls between."""
    woken = asyncio.Event()
    listener = _listen(parts, key, woken, live=live)
    listener.invalidate()
    try:
        while True:
            woken.clear()
            with parts.hub.lock:
                items, behind = listener.take()
            while behind:
                page = await _read_retrying(parts, key, partial(parts.reader.events, key, after))
                for event in page:
                    after = event.seq
                    yield event
                behind = bool(page)
            for each in items:
                if not isinstance(each, Event):
                    yield each
                elif each.seq == after + 1:
                    after = each.seq
                    yield replace(each, payload=copy_of(each.payload))
                elif each.seq > after:
                    listener.invalidate()
            await woken.wait()
    finally:
        parts.hub.leave(key, listener)


def _listen(
    parts: ServiceParts,
    key: SessionKey,
    woken: asyncio.Event,
    *,
    live: bool,
    input_id: str | None = None,
) -> Listener:
    wake = partial(bridge_to(asyncio.get_running_loop()).call, woken.set)
    listener = Listener(wake, live=live, input_id=input_id)
    parts.hub.listen(key, listener)
    return listener


async def read(parts: ServiceParts, key: SessionKey, reading: Callable[[], T]) -> T:
    """Reads the store. On damage it wakes the session, which drops a torn tail, and reads again."""
    try:
        return await in_worker(parts.ports.readers, reading)
    except Damaged:
        if parts.ingress.refusal or parts.journal.down or parts.tree.root is None:
            raise
    woken = Reply()
    parts.ports.scheduler.soon(parts.registry.wake, key, woken)
    await woken.future
    return await in_worker(parts.ports.readers, reading)


async def _read_retrying(parts: ServiceParts, key: SessionKey, reading: Callable[[], T]) -> T:
    """Reads for a caller who is waiting anyway, and so also waits out a store that is down."""
    while not parts.ingress.stopped:
        try:
            return await read(parts, key, reading)
        except StoreDown:
            await asyncio.sleep(_RETRY_SECONDS)
    refusal = parts.ingress.refusal
    assert refusal
    raise type(refusal)(refusal.message, refusal.suggestion)
