"""Keeps a `SandboxAgent`'s workspace through a replay.

A replay makes a new sandbox and runs no finished command in it. So the sandbox gets a snapshot
whose id is the same on each replay, and a call is not done until the snapshot holds its work.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from agents.run_config import SandboxRunConfig
from agents.sandbox.snapshot import resolve_snapshot

from tenure.integrations.conversation import current_conversation
from tenure.integrations.models import Work
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json


def recorded(config: SandboxRunConfig | None) -> SandboxRunConfig | None:
    if config is None or config.client is None or isinstance(config.client, _Client):
        return config
    client: Any = _Client(config.client)
    return replace(config, client=client)


class _Client:
    """Wraps a sandbox client, so that each replay's sandbox has the same snapshot id."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_client"), name)

    async def create(self, *, snapshot: Any, **how: Any) -> Any:
        async def new_id() -> str:
            return str(current_conversation().turn.uuid())

        id = await current_conversation().turn.step("sandbox", new_id, key=[])
        session = await self._client.create(snapshot=resolve_snapshot(snapshot, id), **how)
        return await _watched(session)

    async def resume(self, state: Any) -> Any:
        return await _watched(await self._client.resume(state))


async def _watched(session: Any) -> Any:
    restored = await session.state.snapshot.restorable(dependencies=session.dependencies)
    vars(session)["_tenure_workspace"] = _Workspace(session, restored)
    return session


def workspace_of(agent: Any) -> _Workspace | None:
    """The agent's workspace. A session that the user passed in outlives runs and has none."""
    sessions = (capability.session for capability in agent.capabilities)
    return next((vars(each).get("_tenure_workspace") for each in sessions), None)


class _Workspace:
    """A sandbox's files, which are saved to its snapshot after each call."""

    def __init__(self, session: Any, restored: bool) -> None:
        self._session, self._restored = session, restored
        self._saving = asyncio.Lock()

    async def keep(self, call: Callable[[Work], Awaitable[Json]], work: Work) -> Json:
        """Makes the recorded `call` of `work`, and saves the workspace before it ends."""
        ran = False

        async def work_and_save() -> Json:
            nonlocal ran
            ran = True
            try:
                return await work()
            finally:
                async with self._saving:
                    await self._session._inner._persist_snapshot()

        result = await call(work_and_save)
        if not ran and not self._restored:
            raise InvalidArgument(
                "This host has no snapshot of the sandbox that the turn has worked in.",
                "Give SandboxRunConfig a snapshot that every host can read.",
            )
        return result
