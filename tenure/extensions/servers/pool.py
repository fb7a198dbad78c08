"""The MCP servers that a host keeps running: who shares which, and how many there may be."""

import asyncio
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import Context
from functools import partial

from tenure.bridge import to_host_thread
from tenure.extensions.broker.admission import Broker
from tenure.extensions.profile import ExtensionProfile
from tenure.extensions.run.job import Job
from tenure.extensions.run.process import Spawner
from tenure.extensions.run.runner import GRACE_SECONDS
from tenure.extensions.servers.running import CHECK_SECONDS, Launch, RunningServer
from tenure.extensions.tools import Tool, tool_of
from tenure.kernel.errors import RateLimited, TenureError
from tenure.kernel.events import SessionKey
from tenure.kernel.states import State
from tenure.kernel.views import Summary
from tenure.supervision.tree import SupervisionTree


class ServerPool:
    """Keeps one server for each key, and stops those that are idle or no longer wanted."""

    def __init__(
        self,
        profile: ExtensionProfile,
        broker: Broker,
        spawner: Spawner,
        tree: SupervisionTree,
        summary: Callable[[SessionKey], Summary | None],
    ) -> None:
        self._profile, self._broker, self._spawner, self._tree = profile, broker, spawner, tree
        self._latest: dict[Hashable, RunningServer] = {}
        self._running: set[RunningServer] = set()
        self._summary = summary
        self._owners: dict[RunningServer, SessionKey] = {}
        self._created_at: dict[RunningServer, float] = {}
        """When each owner was made, which sets it apart from a later session with its id."""
        self._refreshing: asyncio.Task[None] | None = None

    def has(self, key: Hashable) -> bool:
        return key in self._latest

    def take(
        self, key: Hashable, launch: Launch, tool: Tool, job: Job, session_id: str
    ) -> RunningServer:
        """The server for `key`, started if need be. The caller must `release` it."""
        server = self._latest.get(key)
        if not (server and server.takes_calls and server.launch == launch):
            if server:
                server.retire()
            # It may hold a lock or a port that its successor needs.
            replaced = [server] if server and not server.calls else []
            after = replaced + self._make_room()
            is_wanted = partial(self._is_wanted, tool, job.caller.subject)
            server = RunningServer(launch, session_id, is_wanted)
            server.start(job, self._spawner, self._tree, after)
            server.ended.add_done_callback(partial(self._forget, key, server))
            self._latest[key] = server
            self._running.add(server)
            if tool.manifest.server.lifetime == "session":
                owner = job.caller.session or session_id
                self._owners[server] = SessionKey(job.sandbox.tenant, owner)
            if not self._refreshing or self._refreshing.done():
                self._refreshing = Context().run(asyncio.create_task, self._follow_store())
        server.calls += 1
        return server

    async def close(self) -> None:
        if self._refreshing:
            self._refreshing.cancel()
        for server in self._running:
            server.state.cancel("its host is stopping")
        if ends := [server.ended for server in self._running]:
            await asyncio.wait(ends, timeout=GRACE_SECONDS)
            for end in ends:
                end.cancel()
            await asyncio.wait(ends)

    async def _follow_store(self) -> None:
        """Reads the store while any server runs, since any process may revoke or delete."""
        while self._running:
            with suppress(TenureError):
                await self._retire_orphans()
                await self._broker.refresh()
            await asyncio.sleep(CHECK_SECONDS)

    async def _retire_orphans(self) -> None:
        """Stops the servers of sessions that have been closed or deleted."""
        owners = self._owners.copy()
        found = await to_host_thread(lambda: {k: self._summary(k) for k in {*owners.values()}})
        for server in owners.keys() & self._running:
            now = found[owners[server]]
            if (
                now is None
                or now.state == State.COMPLETED.value
                or now.created_at != self._created_at.setdefault(server, now.created_at)
            ):
                server.retire()

    def _make_room(self) -> list[RunningServer]:
        """At the limit, stops and returns the server that has been idle the longest."""
        limit = self._broker.policy.current().limits.servers
        staying = [server for server in self._running if server.takes_calls or server.calls]
        if len(staying) < limit:
            return []
        if not (idle := [server for server in staying if not server.calls]):
            raise RateLimited(
                f"All {limit} MCP servers that this host may run are in use.",
                "Try again shortly, or raise `servers` under [limits] in policy.toml.",
            )
        oldest = min(idle, key=lambda server: server.last_used)
        oldest.retire()
        return [oldest]

    def _is_wanted(self, tool: Tool, subject: str, server: RunningServer) -> bool:
        try:
            idle_seconds = self._broker.policy.current().limits.server_idle
        except TenureError:  # Nothing is allowed, but the calls in flight may finish.
            return False
        if not server.calls and time.monotonic() > server.last_used + idle_seconds:
            return False
        sandbox = server.launch.sandbox
        if sandbox and not self._spawner.sandboxes.has_data(sandbox):  # Its tenant is deleted.
            return False
        installed = self._profile.current().extensions.get(tool.extension.name)
        if installed is None or installed.binding != server.launch.binding:
            return False
        for name in (tool.command_name, *tool.manifest.commands):
            with suppress(TenureError):
                self._broker.evaluate(tool_of(self._profile, installed, name).request(subject))
                return True
        return False

    def _forget(self, key: Hashable, server: RunningServer, _: object) -> None:
        self._running.discard(server)
        self._owners.pop(server, None)
        self._created_at.pop(server, None)
        if self._latest.get(key) is server:
            del self._latest[key]
