"""Tells MCP clients when the tools that they may call have changed."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import mcp_types as types
from mcp.server.context import ServerRequestContext
from mcp.server.session import ServerSession
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.subscriptions import ToolsListChanged
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from tenure.kernel.errors import TenureError

CHECK_SECONDS = 1.0
MAX_SESSIONS = 1024
"""How many of one subject's sessions are told. The latest to have listed are kept."""

_Context = ServerRequestContext[Any, Any]


@dataclass
class _Audience:
    """The clients of one subject, and the tools that they were last told of."""

    names: list[str]
    sessions: dict[str | None, ServerSession] = field(default_factory=dict)
    """Those of the older protocol, which are told without asking."""
    bus: InMemorySubscriptionBus = field(default_factory=InMemorySubscriptionBus)

    def __post_init__(self) -> None:
        self.listeners = ListenHandler(self.bus)


class ListChanges:
    """Watches each subject's tools. Other processes change them, so it has to look."""

    def __init__(self, names_for: Callable[[str], list[str]]) -> None:
        self._names_for = names_for
        self._audiences: dict[str, _Audience] = {}
        self._watching: asyncio.Task[None] | None = None

    def listed(self, ctx: _Context, subject: str, names: list[str]) -> None:
        sessions = self._audience(subject, names).sessions
        if ctx.session.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            id = None if ctx.request is None else ctx.request.headers.get("mcp-session-id")
            sessions.pop(id, None)
            sessions[id] = ctx.session
            if len(sessions) > MAX_SESSIONS:
                del sessions[next(iter(sessions))]

    async def listen(
        self, ctx: _Context, subject: str, params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        return await self._audience(subject, self._names_for(subject)).listeners(ctx, params)

    def close(self) -> None:
        if self._watching:
            self._watching.cancel()
        for audience in self._audiences.values():
            audience.listeners.close()

    def _audience(self, subject: str, names: list[str]) -> _Audience:
        self._watching = self._watching or asyncio.create_task(self._watch())
        return self._audiences.setdefault(subject, _Audience(names))

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            for subject, audience in list(self._audiences.items()):
                with suppress(TenureError):  # A listing would say what is wrong.
                    if (names := self._names_for(subject)) != audience.names:
                        audience.names = names
                        await audience.bus.publish(ToolsListChanged())
                        await asyncio.gather(*map(_tell, audience.sessions.values()))


async def _tell(session: ServerSession) -> None:
    with suppress(Exception):  # Its client may have gone, or have stopped reading.
        await asyncio.wait_for(session.send_tool_list_changed(), CHECK_SECONDS)
