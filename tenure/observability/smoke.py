"""Synthetic probes: real work through the store, the blobs, an agent and the tools."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from tenure.api.service import Caller
from tenure.bridge import in_worker
from tenure.extensions import require_extra
from tenure.kernel.errors import DependencyUnavailable
from tenure.kernel.events import Payload, SessionKey
from tenure.observability.lifecycle import SMOKE_TESTED
from tenure.observability.probes import PROBE_TENANT, cause_of
from tenure.turn.turn import Turn

if TYPE_CHECKING:
    from tenure.host.host import Host

AGENT = "tenure.probe"


async def agent(turn: Turn) -> str:
    heard: str = await turn.step("echo", _echo, turn.text)
    said: str = await turn.effect("echo", _echo, heard, idempotent=True)
    return said


def _echo(text: str) -> str:
    return text


async def smoke_test(host: Host) -> list[Payload]:
    """Each probe `passed`, `failed` or was `skipped`, as having nothing to test."""
    probes = {"store": _store, "blobs": _blobs, "agent": _agent, "tools": _tools}
    results = [await _run(host, name, probe) for name, probe in probes.items()]
    host.lifecycle.record(SMOKE_TESTED, {"probes": results})
    return results


async def _run(host: Host, name: str, probe: Callable[[Host], Awaitable[bool]]) -> Payload:
    start, result = monotonic(), dict[str, object](name=name)
    try:
        async with asyncio.timeout(host.settings.probe_timeout):
            result["status"] = "passed" if await probe(host) else "skipped"
    except Exception as error:
        result |= {"status": "failed", "error": type(error).__name__, "cause": cause_of(error)}
    return result | {"seconds": monotonic() - start}


async def _store(host: Host) -> bool:
    store = host.ports.store
    await in_worker(host.workers, store.probe)
    await in_worker(host.workers, partial(store.host_log, 1))
    return True


async def _blobs(host: Host) -> bool:
    def there_and_back() -> None:
        ports = host.ports
        key, data = SessionKey(PROBE_TENANT, ports.ids.new()), b"probe"
        ports.blobs.put(key, "probe", data)
        try:
            if ports.blobs.get(key, "probe") != data:
                raise DependencyUnavailable("A blob did not come back as it was stored.")
        finally:
            ports.blobs.delete(key, ["probe"])

    await in_worker(host.workers, there_and_back)
    return True


async def _agent(host: Host) -> bool:
    if AGENT not in host.agents:
        return False
    word = host.ports.ids.new()
    session = host.runtime(Caller(PROBE_TENANT, "probe")).session(word, agent=AGENT)
    receipt = await session.send(word)
    if receipt.code:
        raise DependencyUnavailable(f"The input was rejected: {receipt.reason}")
    try:
        result = await session.result(receipt.input_id)
    finally:
        deleting = asyncio.ensure_future(session.delete())  # It goes on past the timeout.
        deleting.add_done_callback(lambda task: task.cancelled() or task.exception())
    await asyncio.wait([deleting])
    if result.output != word:
        raise DependencyUnavailable(f"The turn ended as {result.outcome}: {result.error}")
    return True


async def _tools(host: Host) -> bool:
    """Reads the policy and every installed extension's manifest. It runs none of them."""

    def read() -> bool:
        if not (host.settings.home / "extensions").is_dir():
            return False
        require_extra()
        from tenure.extensions.tools import offered_tools

        context = host.tools.toolbox().context
        offered_tools(context.profile, context.broker, f"agent:{AGENT}")
        return True

    return await in_worker(host.workers, read)
