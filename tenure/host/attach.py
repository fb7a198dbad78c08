"""How a command gets a runtime: from the host that is running, or else from a temporary one.

    A host is listening       every call goes to it
    None is, and it reads     a read-only host, which takes no lock and writes nothing
    None is, and it writes    a temporary host, which holds the home for the length of the call

None of these hosts runs an agent of the user's. On PostgreSQL other hosts may be at work, so there
the temporary host joins them for the whole command.
"""

from __future__ import annotations

import asyncio
import fcntl
import os
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from tenure.adapters.home import is_held
from tenure.api.local import LocalService
from tenure.api.runtime import Runtime
from tenure.api.service import DEFAULT_TENANT, Caller
from tenure.extensions.files import private_folder
from tenure.host.assembly import settings_of
from tenure.host.client import connect
from tenure.host.endpoint import find_endpoint
from tenure.host.host import Host
from tenure.host.settings import Settings, load_settings
from tenure.journal.preview import RecoveryPreview
from tenure.journal.reading import Reader
from tenure.kernel.commands import CallerCommand
from tenure.kernel.errors import Conflict, DependencyUnavailable, InvalidArgument, NotFound
from tenure.kernel.events import Payload, SessionKey
from tenure.kernel.results import Deletion
from tenure.ports.store import SessionQuery

_RECONNECT_SECONDS = 15.0
_DOCTOR_RECONNECT_SECONDS = 5.0
_LOCK_SECONDS = 2.0
"""How long a command waits for the home, whose holder may be just another command."""
_TOOL_CALL_LOCK_SECONDS = 10.0
_RETRY_SECONDS = 0.02
_REFRESH_SECONDS = 0.2


@asynccontextmanager
async def attach(
    home: Path | None, url: str | None, token: str | None, tenant: str | None, user: str
) -> AsyncIterator[Runtime]:
    """A runtime for an operator's command: of the host at `url`, or of the home."""
    if _goes_to_a_host(home, url, token):
        way = connect(
            url,
            home=home,
            token=token,
            tenant=tenant,
            user=user,
            reconnect_timeout=_RECONNECT_SECONDS,
        )
    else:
        settings = replace(load_settings({"home": home}), listen=None, socket=None)
        if not (settings.store or settings.home.is_dir()):
            raise NotFound(f"There is no home at {settings.home}.", "Name yours with --home.")
        open_home = _find_or_start if settings.store else _read_stopped_home
        way = open_home(settings, Caller(tenant or DEFAULT_TENANT, user))
    async with way as runtime:
        yield runtime


@asynccontextmanager
async def attach_for_tool_call(home: Path, caller: Caller) -> AsyncIterator[Runtime]:
    """A runtime for one call from the shell or over MCP.

    A temporary host takes the calls that come meanwhile, and stays until they have ended. Callers
    share a lock that the host must have alone before it stops, so that none arrives too late.
    """
    with (
        (private_folder(home / "extensions") / "guests").open("a") as callers,
        tempfile.TemporaryDirectory() as folder,
    ):
        await _lock(callers, fcntl.LOCK_SH)
        settings = load_settings({"home": home, "socket": Path(folder, "socket")})
        way = _find_or_start(replace(settings, listen=None), caller, takes_tool_calls=True)
        async with way as runtime:
            try:
                yield runtime
            finally:
                if isinstance(runtime.service, LocalService):
                    fcntl.flock(callers, fcntl.LOCK_UN)
                    await _lock(callers, fcntl.LOCK_EX)


async def diagnose(
    home: Path | None, url: str | None, token: str | None, user: str, *, smoke: bool, bundle: bool
) -> tuple[Payload, Payload]:
    """A host's diagnostics, with `running` and any `smoke` results, and its bundle if wanted."""
    from tenure.protocol.client.service import RemoteService

    if _goes_to_a_host(home, url, token):
        timeout = _DOCTOR_RECONNECT_SECONDS
        async with connect(url, home=home, token=token, user=user, reconnect_timeout=timeout) as up:
            service = up.service
            assert isinstance(service, RemoteService)
            report = await service.diagnostics() | {"running": True}
            if smoke:
                report["smoke"] = (await service.smoke())["probes"]
            return report, await service.bundle() if bundle else {}
    settings = load_settings({"home": home})
    async with _host_to_diagnose(settings, smoke) as host:
        report = await host.diagnostics() | {"running": False}
        report["plan"]["settings"] = settings_of(settings, host.plugins)
        if smoke:
            report["smoke"] = (await host.operations.readiness(True))[1]["probes"]
        return report, await host.operations.bundle() if bundle else {}


def _goes_to_a_host(home: Path | None, url: str | None, token: str | None) -> bool:
    """A command with a token must go to a running host, or else it would act as the owner."""
    if url:
        return True
    endpoint = find_endpoint(home := load_settings({"home": home}).home)
    if token and not (endpoint and endpoint.url):
        raise InvalidArgument(
            f"Only a host can check a token, and none is listening for the home {home}.",
            "Start one, or give --url. To act as the home's owner, leave out --token and "
            "TENURE_TOKEN.",
        )
    return endpoint is not None


@asynccontextmanager
async def _find_or_start(
    settings: Settings, caller: Caller, *, takes_tool_calls: bool = False
) -> AsyncIterator[Runtime]:
    """The host that listens for the home, or else a temporary one."""
    deadline = time.monotonic() + (_TOOL_CALL_LOCK_SECONDS if takes_tool_calls else _LOCK_SECONDS)
    async with AsyncExitStack() as resources:
        while not find_endpoint(settings.home):
            host = Host({}, settings, takes_tool_calls=takes_tool_calls)
            try:
                await resources.enter_async_context(host)
            except Conflict as held:  # Its holder may be starting, and about to listen.
                if time.monotonic() > deadline:
                    raise Conflict(
                        f"{held.message} It is not listening, so it can only be read.",
                        "Start it with the setting listen, such as TENURE_LISTEN=127.0.0.1:0.",
                    ) from None
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                yield host.runtime(caller)
                return
        async with connect(home=settings.home, tenant=caller.tenant, user=caller.name) as runtime:
            yield runtime


async def _lock(file: IO[str], kind: int) -> None:
    while True:
        try:
            return fcntl.flock(file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            await asyncio.sleep(_RETRY_SECONDS)  # flock cannot be awaited.


def _host_to_diagnose(settings: Settings, smoke: bool) -> Host:
    """A host that listens nowhere and prunes nothing. Without the smoke probes, it only reads.

    On a shared store it has no agent, not even the probe's: other hosts would take it for a worker.
    """
    from tenure.observability.smoke import AGENT, agent

    quiet: Payload = dict.fromkeys(("listen", "socket", "retention", "notify_url"))
    quiet |= {"probe_smoke": smoke, "backend": "local"}
    agents = {AGENT: agent} if smoke and not settings.store else {}
    # Where a start would be refused, one is tried, so that the refusal gives its own reason.
    read_only = not (smoke or settings.store) and _would_start(settings.home)
    return Host(agents, replace(settings, **quiet), read_only=read_only)


def _would_start(home: Path) -> bool:
    from tenure.adapters.sqlite.watermark import moved_mark
    from tenure.host.storage.stores import STORE_FILE

    folder = next(each for each in (home.absolute(), *home.absolute().parents) if each.exists())
    is_writable = folder.is_dir() and os.access(folder, os.W_OK)
    return is_writable and not is_held(home) and not moved_mark(home / STORE_FILE).exists()


@asynccontextmanager
async def _read_stopped_home(settings: Settings, caller: Caller) -> AsyncIterator[Runtime]:
    """A runtime whose reads take no lock: they work beside a silent host, and keep none out."""
    async with Host({}, settings, read_only=True) as host:
        ports = host.system.ports
        preview = RecoveryPreview(ports.store, ports.blobs)
        if not is_held(settings.home):
            await asyncio.to_thread(preview.recover, ports.clock.now())
        # Asked again, since a host that has started meanwhile has effects that do run.
        reader = host.system.reader if is_held(settings.home) else preview
        refreshing = asyncio.create_task(_refresh_followers(host))
        try:
            yield Runtime(_StoppedHome(host, caller, reader))
        finally:
            refreshing.cancel()


async def _refresh_followers(host: Host) -> None:
    """Has followers read the store again, since no one tells this process of others' commits."""
    while True:
        await asyncio.sleep(_REFRESH_SECONDS)
        for key in host.system.hub.followed():
            host.system.hub.invalidate(key)


class _StoppedHome(LocalService):
    """The service of a read-only host. It gives each write to a host that can commit it."""

    def __init__(self, host: Host, caller: Caller, reader: Reader) -> None:
        super().__init__(host.service_parts, caller, reader=reader)
        self._settings = host.settings

    async def command(
        self, session_id: str, command: CallerCommand, request: str | None = None
    ) -> Any:
        async with self._writable() as runtime:
            return await runtime.service.command(session_id, command, request)

    async def rewind(
        self, session_id: str, after_turn: int, effects: str, request: str | None = None
    ) -> None:
        async with self._writable() as runtime:
            await runtime.service.rewind(session_id, after_turn, effects, request)

    async def _prepared(self, query: SessionQuery) -> SessionQuery:
        return await super()._prepared(query._replace(scan_for_agent=True))

    async def _catch_up(self, prefix: str) -> None:
        """Takes the home only if the index is behind, so that polling keeps no host out."""
        tenant, store = self.caller.tenant, self.parts.ports.store
        behind = await self._read(store.backlog, SessionKey(tenant, prefix), 1)
        if any(key.tenant == tenant and key.id.startswith(prefix) for key in behind):
            async with self._writable() as runtime:
                await runtime.sessions(prefix=prefix, outcome="failed", limit=1)

    async def delete_tenant(self, tenant: str) -> Deletion:
        async with self._writable() as runtime:
            return await runtime.delete_tenant(tenant)

    async def diagnostics(self) -> dict[str, Any]:
        raise DependencyUnavailable("No host is listening on this home.", "Start one.")

    def _writable(self) -> AbstractAsyncContextManager[Runtime]:
        return _find_or_start(self._settings, self.caller)
