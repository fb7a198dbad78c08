"""Feeds committed events to a user's function: at least once, and in order within a session.

The function gets one event at a time, so it needs no locks of its own.
"""

from __future__ import annotations

import asyncio
import inspect
import re
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import islice
from typing import Any, NoReturn, TypeAlias

from tenure import logs
from tenure.journal import codec
from tenure.journal.loading import PAGE, scan, stored_events
from tenure.kernel.errors import DependencyUnavailable, InvalidArgument, NotFound, TenureError
from tenure.kernel.events import Event, SessionKey
from tenure.ports.blobs import Blobs
from tenure.ports.maintenance import Maintenance
from tenure.ports.store import FIRST_KEY, EventLog, StoredEvent, StoreDown
from tenure.values.data import clean_text

Handler: TypeAlias = Callable[[str, Event], Any]
"""Takes a tenant and an event. It may be async."""
_Read: TypeAlias = tuple[StoredEvent, Event | None]

RETRY_PAUSES = (0.1, 0.5, 2.0, 10.0)
ERROR_CHARACTERS_MAX = 2000
_SHORTEST_PAUSE = 0.25


def checked_name(name: str) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII)):
        raise InvalidArgument(
            f"{name!r:.80} cannot name a projection.", "Use up to 64 letters, digits, _ . and -"
        )
    return name


def known_name(maintenance: Maintenance, name: str) -> str:
    if name not in (names := maintenance.projections()):
        raise NotFound(
            f"There is no projection {name!r}.", f"There are: {', '.join(names) or 'none'}."
        )
    return name


def backlog(maintenance: Maintenance, name: str) -> int:
    """How many events the projection has yet to read."""
    after, count = FIRST_KEY, 0
    while page := maintenance.behind(name, after, PAGE):
        after, count = page[-1][0], count + sum(last - offset for _, offset, last in page)
    return count


class Projector:
    """Runs one projection: hands events to its handler, and stores how far it has read."""

    def __init__(
        self,
        store: EventLog,
        blobs: Blobs,
        maintenance: Maintenance,
        name: str,
        handler: Handler,
        *,
        types: Collection[str] | None = None,
        retry_pauses: tuple[float, ...] | None = None,
    ) -> None:
        """With `types`, events of any other type are passed over, and are not even decoded."""
        self._types, self._pauses = types, RETRY_PAUSES if retry_pauses is None else retry_pauses
        self._store, self._blobs, self._maintenance = store, blobs, maintenance
        self._name, self._handler = name, handler
        self._unreadable: set[SessionKey] = set()

    async def follow(self, rest: float = 0.0) -> NoReturn:
        """Runs for ever. To spare a large store, it rests ten times as long as an empty pass.

        After any other pass it rests for `rest` seconds.
        """
        await asyncio.to_thread(self._maintenance.enrol, self._name)
        while True:
            began = time.monotonic()
            try:
                busy = await self._catch_up_all()
                idle = max(_SHORTEST_PAUSE, rest, 10 * (time.monotonic() - began))
                await asyncio.sleep(rest if busy else idle)
            except StoreDown as down:
                logs.warning("projection.waiting", projection=self._name, reason=down.message)
                await asyncio.sleep(1)

    async def catch_up(self) -> int:
        """Reads each session as far as it has come by now. Returns the number of events."""
        await asyncio.to_thread(self._maintenance.enrol, self._name)
        count = await self._catch_up_all()
        if self._unreadable:
            raise DependencyUnavailable(
                f"{len(self._unreadable)} sessions could not be read to their end.",
                "`tenure verify` shows why.",
            )
        return count

    async def replay_dead_letters(self) -> tuple[int, int]:
        """Tries each dead letter once more. Returns how many went through, and how many remain."""
        maintenance, name = self._maintenance, self._name
        await asyncio.to_thread(known_name, maintenance, name)
        dead, delivered = await asyncio.to_thread(maintenance.dead_letters, name), 0
        for key, seq, _ in dead:
            for stored, event in await asyncio.to_thread(self._page, key, seq - 1, seq):
                if error := await self._deliver(key, event, pauses=()):
                    await asyncio.to_thread(maintenance.advance, name, key, stored, error)
                else:
                    await asyncio.to_thread(maintenance.drop_dead_letter, name, key, seq)
                    delivered += 1
        return delivered, len(dead) - delivered

    async def _catch_up_all(self) -> int:
        after, count = FIRST_KEY, 0
        while page := await asyncio.to_thread(self._maintenance.behind, self._name, after, PAGE):
            for key, offset, last in page:
                count += await self._catch_up_session(key, offset, last)
            after = page[-1][0]
        return count

    async def _catch_up_session(self, key: SessionKey, offset: int, last: int) -> int:
        advance, count = partial(self._maintenance.advance, self._name, key), 0
        while page := await asyncio.to_thread(self._page, key, offset, last):
            if offset != await asyncio.to_thread(self._maintenance.offset, self._name, key):
                break  # The session was deleted, and this page is of a new one with its id.
            for stored, event in page:
                if error := await self._deliver(key, event, self._pauses):
                    logs.error("projection.dead_letter", projection=self._name, seq=stored.seq)
                    await asyncio.to_thread(advance, stored, error)
            await asyncio.to_thread(advance, page[-1][0])
            offset, count = page[-1][0].seq, count + len(page)
        return count

    def _page(self, key: SessionKey, after: int, until: int) -> list[_Read]:
        """The next events, or none if the session is unreadable, so that it holds up no other."""
        try:
            page = list(islice(self._scan(key, after, until), PAGE))
        except StoreDown:
            raise
        except TenureError as error:
            if key not in self._unreadable:
                logs.error("projection.unreadable", session=key.id, reason=error.message)
            self._unreadable.add(key)
            return []
        self._unreadable.discard(key)
        return page

    def _scan(self, key: SessionKey, after: int, until: int) -> Iterator[_Read]:
        if (types := self._types) is None:
            return scan(self._store, self._blobs, key, after, until)
        return (
            (stored, codec.read(key, stored, self._blobs) if stored.type in types else None)
            for stored in stored_events(self._store, key, after, until)
        )

    async def _deliver(
        self, key: SessionKey, event: Event | None, pauses: tuple[float, ...]
    ) -> str:
        """Calls the handler, again after each pause. Returns the last error, or "" on success."""
        if event is None:
            return ""
        try:
            call = partial(self._handler, key.tenant, event)
            done = call() if inspect.iscoroutinefunction(call) else await asyncio.to_thread(call)
            if inspect.isawaitable(done):
                await done
        except Exception as error:
            if not pauses:
                text = logs.redact(clean_text(f"{type(error).__name__}: {error}"))
                return text[:ERROR_CHARACTERS_MAX]
        else:
            return ""
        await asyncio.sleep(pauses[0])
        return await self._deliver(key, event, pauses[1:])
