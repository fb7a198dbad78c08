"""Deletes the sessions that go together: one with its sub-agents, or all of a tenant's.

Each goes in a commit of its own. What a deletion that was cut off leaves, a second one finds.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TypeAlias

from tenure.actors.system import System
from tenure.bridge import in_worker
from tenure.journal import lineage
from tenure.kernel.command_table import COMMANDS
from tenure.kernel.commands import CallerCommand
from tenure.kernel.errors import Conflict, Damaged, MissingBlob, NotFound, TenureError
from tenure.kernel.events import SessionKey
from tenure.kernel.results import Deletion

Ask: TypeAlias = Callable[[SessionKey, CallerCommand], Awaitable[object]]
Erase: TypeAlias = Callable[[list[SessionKey]], Awaitable[bool]]

AT_ONCE = 256
PASSES_MAX = 20
_LOOK_SECONDS = 0.05


async def shielded(deleting: Awaitable[Deletion]) -> Deletion:
    """A deletion goes on if its caller leaves. Its refusal then has no one to hear it."""
    task = asyncio.ensure_future(deleting)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return await asyncio.shield(task)


async def delete_session(
    system: System, ask: Ask, erase: Erase, key: SessionKey, deleting: Awaitable[object]
) -> Deletion:
    """`deleting` is the session's own deletion, which keeps its place among the caller's calls."""
    cascade, unknown = _Cascade(system, ask, erase), None
    try:
        await deleting
        cascade.deleted += 1
    except NotFound as error:
        unknown = error
    ports = system.ports
    try:
        await cascade.delete_all(partial(lineage.orphans, ports.store, ports.blobs, key))
    finally:
        erased = await erase([key])
    if unknown and not cascade.deleted and erased:
        raise unknown
    return Deletion(cascade.deleted, pending=not erased)


async def delete_tenant(system: System, ask: Ask, erase: Erase, tenant: str) -> Deletion:
    cascade = _Cascade(system, ask, erase)
    await cascade.delete_all(partial(lineage.keys_under, system.ports.store, tenant))
    return Deletion(cascade.deleted, pending=not await erase([]))


class _Cascade:
    def __init__(self, system: System, ask: Ask, erase: Erase) -> None:
        self._system, self._ask, self._erase = system, ask, erase
        self.deleted = 0

    async def delete_all(self, find: Callable[[], Iterable[SessionKey]]) -> None:
        """It goes round until none is left, since a turn may start a sub-agent meanwhile."""
        for _ in range(PASSES_MAX):
            if not await self._delete(iter(await in_worker(self._system.ports.readers, find))):
                return
        raise Conflict(
            "The deletion is not complete: new sessions are still being made.",
            "Stop the programs that send to them, and delete again.",
        )

    async def _delete(self, keys: Iterator[SessionKey]) -> bool:
        """Returns whether there were any. One that cannot go does not keep the others."""
        readers, found = self._system.ports.readers, False
        refusal: TenureError | None = None
        while batch := await in_worker(readers, lambda: list(islice(keys, AT_ONCE))):
            outcomes = await asyncio.gather(*map(self._delete_one, batch), return_exceptions=True)
            await self._erase(batch)
            found = True
            for outcome in outcomes:
                if isinstance(outcome, Conflict | Damaged | MissingBlob):
                    refusal = refusal or outcome
                elif outcome:
                    raise outcome
        if refusal:
            raise refusal
        return found

    async def _delete_one(self, key: SessionKey) -> None:
        """A session with an effect under way is closed, so that this effect is its last."""
        now, patience = self._system.ports.scheduler.monotonic, self._system.limits.cancel_timeout
        give_up = now() + patience
        while True:
            try:
                await self._ask(key, COMMANDS["cascade"]())
            except NotFound:
                return
            except Conflict:
                with suppress(Conflict, NotFound):
                    await self._ask(key, COMMANDS["close"]())
                if now() > give_up:
                    raise Conflict(
                        f"The deletion is not complete: session {key.id!r} still has an effect "
                        f"under way after cancel_timeout, {patience:g} s.",
                        "It has been closed. Delete again when the effect has ended.",
                    ) from None
                await asyncio.sleep(_LOOK_SECONDS)
            else:
                self.deleted += 1
                return
