"""Smoke probes, which do real work through the store, the blobs and an agent."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from time import monotonic
from typing import TypeAlias

from tenure.api.runtime import Runtime
from tenure.api.service import Caller
from tenure.kernel.errors import DependencyUnavailable
from tenure.kernel.events import Payload, SessionKey
from tenure.observability.probes import PROBE_TENANT, cause_of
from tenure.ports.blobs import Blobs
from tenure.ports.runtime import Ids
from tenure.ports.store import EventLog, HostRecords
from tenure.turn.turn import Turn

AGENT = "tenure.probe"
CALLER = Caller(PROBE_TENANT, "probe")

SmokeProbe: TypeAlias = Callable[[], Awaitable[bool]]
"""It raises if it fails, and returns False if it has nothing to test."""


async def agent(turn: Turn) -> str:
    stepped: str = await turn.step("echo", _echo, turn.text)
    done: str = await turn.effect("echo", _echo, stepped, idempotent=True)
    return done


def _echo(text: str) -> str:
    return text


async def smoke_test(probes: Mapping[str, SmokeProbe], timeout: float) -> list[Payload]:
    """Runs each probe, and reports it as `passed`, `failed` or `skipped`."""
    return [await _run(name, probe, timeout) for name, probe in probes.items()]


async def _run(name: str, probe: SmokeProbe, timeout: float) -> Payload:
    start, result = monotonic(), dict[str, object](name=name)
    try:
        async with asyncio.timeout(timeout):
            result["status"] = "passed" if await probe() else "skipped"
    except Exception as error:
        result |= {"status": "failed", "error": type(error).__name__, "cause": cause_of(error)}
    return result | {"seconds": monotonic() - start}


def probe_store(log: EventLog, records: HostRecords) -> bool:
    log.probe()
    records.host_log(1)
    return True


def probe_blobs(blobs: Blobs, ids: Ids) -> bool:
    key, data = SessionKey(PROBE_TENANT, ids.new()), b"probe"
    blobs.put(key, "probe", data)
    try:
        if blobs.get(key, "probe") != data:
            raise DependencyUnavailable("A blob did not come back as it was stored.")
    finally:
        blobs.delete(key, ["probe"])
    return True


async def probe_agent(runtime: Runtime, ids: Ids) -> bool:
    """Runs a turn of `agent` in a session of its own, which it then deletes."""
    word = ids.new()
    session = runtime.session(word, agent=AGENT)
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
