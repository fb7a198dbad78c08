"""`Runtime`: the way to a host's sessions, and to the host itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tenure.api.service import PAGE_MAX, Service
from tenure.api.session import Session, new_session_id
from tenure.kernel.commands import Create
from tenure.kernel.results import Deletion, Pending, SessionInfo
from tenure.supervision.actor import Node
from tenure.values import checks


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
        state: str | None = None,
        after: str = "",
        limit: int | None = None,
        archived: bool = False,
    ) -> list[SessionInfo]:
        """Sessions in order of id. To page, pass the last id as `after`."""
        checks.optional_count(limit, "limit")
        found: list[SessionInfo] = []
        while wanted := PAGE_MAX if limit is None else min(PAGE_MAX, limit - len(found)):
            found += (page := await self.service.sessions(after, wanted, state, archived))
            if len(page) < wanted:
                break
            after = page[-1].id
        return found

    async def pending(self, *, limit: int | None = None) -> list[Pending]:
        """Open approvals and uncertain effects, oldest first."""
        checks.optional_count(limit, "limit")
        found: list[Pending] = []
        after = "", ""
        while wanted := PAGE_MAX if limit is None else min(PAGE_MAX, limit - len(found)):
            found += (page := await self.service.pending(after, wanted))
            if len(page) < wanted:
                break
            after = page[-1].session_id, page[-1].id
        return sorted(found, key=lambda pending: pending.requested_at)

    async def app_versions(self) -> dict[str, int]:
        """How many unfinished turns each version of the app began.

        Turns from a release of Tenure that recorded no version are counted under "".
        """
        return await self.service.app_versions()

    async def delete_tenant(self, tenant: str) -> Deletion:
        """Erases all of a tenant's sessions for good, and revokes its stored tokens."""
        return await self.service.delete_tenant(tenant)

    async def tree(self, *, limit: int | None = None) -> Node:
        """The live supervision tree, with at most `limit` children to a branch."""
        return await self.service.tree(limit)

    async def kill(self, path: str) -> None:
        """Ends the actor at a path of the tree. Its supervisor restarts it."""
        await self.service.kill(path)

    async def diagnostics(self) -> dict[str, Any]:
        """The host's plan, capabilities, store, last recovery and queue levels."""
        return await self.service.diagnostics()
