"""Examines a running host, or else one that is started for the purpose."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from tenure.host.client import connect, is_for_a_host
from tenure.host.host import Host
from tenure.host.plan import settings_of
from tenure.host.settings import Settings, load_settings
from tenure.kernel.events import Payload
from tenure.observability.smoke import AGENT, agent
from tenure.protocol.client.service import RemoteService

_RECONNECT_SECONDS = 5


async def examine(
    home: Path | None, url: str | None, token: str | None, user: str, *, smoke: bool, bundle: bool
) -> tuple[Payload, Payload]:
    """The diagnostics, with `running` and any `smoke` results, and the bundle if it is wanted."""
    if not is_for_a_host(home, url, token):
        return await _own_host(load_settings({"home": home}), smoke, bundle)
    way = connect(url, home=home, token=token, user=user, reconnect_timeout=_RECONNECT_SECONDS)
    async with way as runtime:
        service = runtime.service
        assert isinstance(service, RemoteService)
        report = await service.diagnostics() | {"running": True}
        if smoke:
            report["smoke"] = (await service.smoke())["probes"]
        return report, await service.bundle() if bundle else {}


async def _own_host(settings: Settings, smoke: bool, bundle: bool) -> tuple[Payload, Payload]:
    """It listens nowhere and prunes nothing.

    On a shared store it has no agent, not even the probe's: other hosts would take it for a worker.
    """
    quiet: Payload = dict.fromkeys(("listen", "socket", "retention"))
    quiet |= {"probe_smoke": smoke, "backend": "local"}
    agents = {AGENT: agent} if smoke and not settings.store else {}
    async with Host(agents, replace(settings, **quiet)) as host:
        report: Payload = await host.diagnostics() | {"running": False}
        report["plan"]["settings"] = settings_of(settings, host.plugins)
        if smoke:
            report["smoke"] = (await host.operations.readiness(True))[1]["probes"]
        return report, await host.operations.bundle() if bundle else {}
