"""Deletes the sessions that go together: one with its sub-agents, or all of a tenant's.

Each goes in a commit of its own. If a deletion is cut off, a second one finds what it left.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import ParamSpec, TypeAlias

from tenure import logs
from tenure.api.service import ServiceParts
from tenure.bridge import in_worker
from tenure.journal import lineage
from tenure.kernel.command_table import COMMANDS
from tenure.kernel.commands import CallerCommand
from tenure.kernel.errors import Conflict, Damaged, MissingBlob, NotFound, TenureError
from tenure.kernel.events import SessionKey
from tenure.kernel.results import Deletion

P = ParamSpec("P")
_Ask: TypeAlias = Callable[[SessionKey, CallerCommand], Awaitable[object]]

BATCH_MAX = 256
PASSES_MAX = 20
_RETRY_SECONDS = 0.05


def _shielded(delete: Callable[P, Awaitable[Deletion]]) -> Callable[P, Awaitable[Deletion]]:
    """Lets a deletion go on if its caller leaves. Its error is then dropped, and not logged."""

    def start(*args: P.args, **kwargs: P.kwargs) -> Awaitable[Deletion]:
        task = asyncio.ensure_future(delete(*args, **kwargs))
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return asyncio.shield(task)

    return start


@_shielded
async def delete_session(
    parts: ServiceParts, ask: _Ask, by: str, key: SessionKey, deleting: Awaitable[object]
) -> Deletion:
    """Waits for `deleting`, the session's own deletion, and then deletes its sub-agents."""
    cascade, unknown, ports = _Cascade(parts, ask), None, parts.ports
    try:
        await deleting
        cascade.deleted += 1
    except NotFound as error:
        unknown = error
    try:
        await cascade.delete_all(partial(lineage.orphans, ports.store, ports.blobs, key))
    finally:
        erased = await parts.erase([key])
    if unknown and not cascade.deleted and erased:
        raise unknown
    logs.info("session.deleted", tenant=key.tenant, sessions=cascade.deleted, by=by)
    return Deletion(cascade.deleted, pending=not erased)


@_shielded
async def delete_tenant(parts: ServiceParts, ask: _Ask, by: str, tenant: str) -> Deletion:
    await parts.erase_tenant(tenant)  # Its tokens go first, so that they make no new session.
    cascade = _Cascade(parts, ask)
    await cascade.delete_all(partial(lineage.keys_under, parts.ports.store, tenant))
    await parts.erase_tenant(tenant)  # Its last turns may have left more.
    erased = await parts.erase([])
    logs.info("tenant.deleted", sessions=cascade.deleted, by=by)
    return Deletion(cascade.deleted, pending=not erased)


class _Cascade:
    """Deletes many sessions, and counts them."""

    def __init__(self, parts: ServiceParts, ask: _Ask) -> None:
        self._parts, self._ask, self.deleted = parts, ask, 0

    async def delete_all(self, find: Callable[[], Iterable[SessionKey]]) -> None:
        """Deletes what `find` gives until it gives none, since turns may start new sub-agents."""
        for _ in range(PASSES_MAX):
            if not await self._delete(iter(await in_worker(self._parts.ports.readers, find))):
                return
        raise Conflict(
            "The deletion is not complete: new sessions are still being made.",
            "Stop the programs that send to them, and delete again.",
        )

    async def _delete(self, keys: Iterator[SessionKey]) -> bool:
        """Returns whether there were any. One that cannot go does not keep the others."""
        readers, found = self._parts.ports.readers, False
        refusal: TenureError | None = None
        while batch := await in_worker(readers, lambda: list(islice(keys, BATCH_MAX))):
            outcomes = await asyncio.gather(*map(self._delete_one, batch), return_exceptions=True)
            await self._parts.erase(batch)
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
        """Deletes a session. One with an effect under way is closed first, and waited for."""
        now, timeout = self._parts.ports.scheduler.monotonic, self._parts.cancel_timeout
        give_up = now() + timeout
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
                        f"under way after cancel_timeout, {timeout:g} s.",
                        "It has been closed. Delete again when the effect has ended.",
                    ) from None
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self.deleted += 1
                return
