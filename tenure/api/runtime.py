"""`Runtime`: the way to a host's sessions, and to the host itself."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from datetime import datetime
from typing import Any, Literal, TypedDict, TypeVar, Unpack

from tenure.api.service import PAGE_MAX, SCHEDULES_PAGE_MAX, Service
from tenure.api.session import Session, new_session_id
from tenure.journal.reading import place_of
from tenure.kernel.command_table import COMMANDS
from tenure.kernel.commands import Create
from tenure.kernel.events import Event
from tenure.kernel.results import (
    Deletion,
    LimitUse,
    Missed,
    Pending,
    PolicyChoice,
    Schedule,
    SessionInfo,
    TenantInfo,
)
from tenure.ports.store import AuditQuery, SessionQuery
from tenure.supervision.actor import Node
from tenure.values import checks

T = TypeVar("T")


class _Filters(TypedDict, total=False):
    """The keywords that choose sessions, as `Runtime.sessions` describes them."""

    state: str | None
    archived: bool
    prefix: str
    agent: str | None
    metadata: Mapping[str, object] | None
    text: str | None
    since: datetime | float | None
    until: datetime | float | None
    outcome: str | None
    top_level: bool


class Runtime:
    """A handle on a host, as `tenure.open`, `tenure.spawn` and `tenure.connect` give it."""

    def __init__(self, service: Service) -> None:
        self.service = service

    def tenant(self, name: str) -> Runtime:
        """This runtime for another tenant's sessions. It lasts for as long as this one does."""
        return Runtime(self.service.for_tenant(name))

    def session(
        self,
        id: str | None = None,
        *,
        agent: str | None = None,
        metadata: object = None,
        budget: Mapping[str, float] | None = None,
    ) -> Session:
        """A handle on a session. Nothing is stored until its first input, with these options."""
        create = Create(agent, metadata, budget)  # type: ignore[arg-type]  # It is checked later.
        return Session(self.service, new_session_id() if id is None else id, create)

    async def sessions(
        self,
        *,
        order: Literal["id", "recent"] = "id",
        after: SessionInfo | str = "",
        limit: int | None = None,
        **filters: Unpack[_Filters],
    ) -> list[SessionInfo]:
        """The sessions that match every filter. To page, pass the last one as `after`.

        The filters are `state`, `archived`, `prefix`, `agent`, and the following.
        `text` finds those that have all of its words in their inputs, outputs, title and id.
        `metadata` finds those that have all of its keys, with equal values. `since` and `until`
        bound the time of a session's last update or, with `outcome`, when a turn ended so.
        `top_level` leaves out the sessions of sub-agents.
        """
        query = _query(filters)._replace(order=order)

        def page_after(last: SessionInfo | None, size: int) -> Awaitable[list[SessionInfo]]:
            return self.service.sessions(_going_on(query, last or after), size)

        return await _all_pages(page_after, limit)

    async def count_sessions(self, **filters: Unpack[_Filters]) -> int:
        """How many sessions `sessions` would give for these filters."""
        return await self.service.count_sessions(_query(filters))

    async def pending(self, *, limit: int | None = None) -> list[Pending]:
        """Open approvals, questions and uncertain effects, oldest first."""

        def page_after(last: Pending | None, size: int) -> Awaitable[list[Pending]]:
            return self.service.pending(place_of(last) if last else (None, "", ""), size)

        return await _all_pages(page_after, limit)

    async def audit(
        self,
        *,
        session: str | None = None,
        decision: str | None = None,
        text: str | None = None,
        since: datetime | float | None = None,
        until: datetime | float | None = None,
        after: Event | None = None,
        limit: int | None = None,
    ) -> list[Event]:
        """The `broker.decided` events of all sessions, newest first. To page, pass `after`.

        Each word of `text` must be part of the subject, command, resource, reason or an id.
        """
        filters: Any = session, decision, text, since, until

        def page_after(last: Event | None, size: int) -> Awaitable[list[Event]]:
            place = (last.time, last.session_id, last.seq) if (last := last or after) else None
            return self.service.audit(AuditQuery(*filters)._replace(after=place), size)

        return await _all_pages(page_after, limit)

    async def app_versions(self) -> dict[str, int]:
        """How many unfinished turns each version of the app began.

        Turns from a release of Tenure that recorded no version are counted under "".
        """
        return await self.service.app_versions()

    async def totals(self) -> TenantInfo:
        """How many of this tenant's sessions are running, paused and failed, and how much waits."""
        return await self.service.totals()

    async def tenants(self, *, waiting: bool = False) -> list[TenantInfo]:
        """Each tenant's totals, in order of name. With `waiting`, only where something waits."""
        found: list[TenantInfo] = []
        while True:
            after = found[-1].name if found else ""
            found += (page := await self.service.tenants(after, PAGE_MAX, waiting))
            if len(page) < PAGE_MAX:
                return found

    async def schedule(
        self,
        name: str,
        content: object,
        *,
        session: str,
        cron: str | None = None,
        every: float | None = None,
        tz: str = "UTC",
        agent: str | None = None,
        policy: PolicyChoice | None = None,
        missed: Missed = "latest",
    ) -> Schedule:
        """Sends `content` to a session at each time that `cron` names, or `every` so many seconds.

        It replaces any schedule of that name, and the same settings change nothing.
        """
        command = COMMANDS["set_schedule"](name, content, cron, every, tz, policy, missed)
        return await self.service.schedule(session, Create(agent), command)

    async def schedules(self) -> list[Schedule]:
        """The schedules in order of name, each with its next time and its last outcome."""
        found: list[Schedule] = []
        after = "", ""
        while True:
            found += (page := await self.service.schedules(after, SCHEDULES_PAGE_MAX, None))
            if len(page) < SCHEDULES_PAGE_MAX:
                return found
            after = page[-1].name, page[-1].session_id

    async def unschedule(self, name: str) -> bool:
        """Removes a schedule, and says whether there was one. Inputs that it has sent stay."""
        return await self.service.unschedule(name)

    async def delete_tenant(self, tenant: str) -> Deletion:
        """Erases all of a tenant's sessions for good, and revokes its stored tokens."""
        return await self.service.delete_tenant(tenant)

    async def tree(self, *, limit: int | None = None, path: str | None = None) -> Node:
        """The live supervision tree, with at most `limit` children to a branch.

        With `path`, it has only the actors on the way to that one.
        """
        return await self.service.tree(limit, path)

    async def kill(self, path: str, *, incarnation: str | None = None) -> None:
        """Ends the actor at a path of the tree. Its supervisor restarts it.

        With its node's `incarnation`, it is `CONFLICT` if the actor has restarted or ended since.
        """
        await self.service.kill(path, incarnation)

    async def limits(self) -> list[LimitUse]:
        """Each shared limit's use over all hosts, and the calls that have waited longest."""
        return await self.service.limits()

    async def reload(self) -> str:
        """Switches to new workers on the code as it is on disk, and returns its version.

        If they cannot start, the old ones stay, and the error says why.
        """
        return await self.service.reload()

    async def diagnostics(self) -> dict[str, Any]:
        """The host's plan, capabilities, store, last recovery and queue levels."""
        return await self.service.diagnostics()


async def _all_pages(
    page_after: Callable[[T | None, int], Awaitable[list[T]]], limit: int | None
) -> list[T]:
    """Reads page after page, each after the last row so far, until it has `limit` rows or all."""
    checks.optional_count(limit, "limit")
    found: list[T] = []
    while wanted := PAGE_MAX if limit is None else min(PAGE_MAX, limit - len(found)):
        found += (page := await page_after(found[-1] if found else None, wanted))
        if len(page) < wanted:
            break
    return found


def _query(filters: Mapping[str, Any]) -> SessionQuery:
    known = _Filters.__annotations__
    if unknown := [name for name in filters if name not in known]:
        raise TypeError(f"There is no filter {unknown[0]!r}. The filters are: {', '.join(known)}.")
    return SessionQuery(**filters)


def _going_on(query: SessionQuery, after: SessionInfo | str) -> SessionQuery:
    if not isinstance(after, SessionInfo):
        return query._replace(after=after)
    updated_at = after.updated_at if query.order == "recent" else None
    return query._replace(after=after.id, after_updated_at=updated_at)
