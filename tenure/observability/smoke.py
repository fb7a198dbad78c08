"""Smoke probes, which do real work through the store, the blobs and an agent."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import TypeAlias

from tenure.actors.wiring import Ports
from tenure.api.runtime import Runtime
from tenure.api.service import Caller
from tenure.bridge import in_worker
from tenure.kernel.errors import DependencyUnavailable
from tenure.kernel.events import Payload, SessionKey
from tenure.observability.probes import PROBE_TENANT, cause_of
from tenure.ports.blobs import Blobs
from tenure.ports.runtime import Executor, Ids
from tenure.ports.store import Store
from tenure.turn.turn import Turn

AGENT = "tenure.probe"
CALLER = Caller(PROBE_TENANT, "probe")

_Probe: TypeAlias = Callable[[], Awaitable[bool]]
"""It raises if it fails, and returns False if it has nothing to test."""


async def agent(turn: Turn) -> str:
    stepped: str = await turn.step("echo", _echo, turn.text)
    done: str = await turn.effect("echo", _echo, stepped, idempotent=True)
    return done


def _echo(text: str) -> str:
    return text


async def smoke_test(
    ports: Ports,
    runtime: Runtime | None,
    probe_tools: Callable[[str], bool],
    threads: Executor,
    timeout: float,
) -> list[Payload]:
    """Runs each probe, and reports it as `passed`, `failed` or `skipped`.

    `runtime` is `CALLER`'s, if the host has `agent`. `probe_tools` takes a subject, and blocks.
    """
    probes: dict[str, _Probe] = {
        "store": partial(in_worker, threads, partial(_probe_store, ports.store)),
        "blobs": partial(in_worker, threads, partial(_probe_blobs, ports.blobs, ports.ids)),
        "agent": partial(_probe_agent, runtime, ports.ids),
        "tools": partial(in_worker, threads, partial(probe_tools, f"agent:{AGENT}")),
    }
    return [await _run(name, probe, timeout) for name, probe in probes.items()]


async def _run(name: str, probe: _Probe, timeout: float) -> Payload:
    start, result = monotonic(), dict[str, object](name=name)
    try:
        async with asyncio.timeout(timeout):
            result["status"] = "passed" if await probe() else "skipped"
    except Exception as error:
        result |= {"status": "failed", "error": type(error).__name__, "cause": cause_of(error)}
    return result | {"seconds": monotonic() - start}


def _probe_store(store: Store) -> bool:
    store.probe()
    store.host_log(1)
    return True


def _probe_blobs(blobs: Blobs, ids: Ids) -> bool:
    key, data = SessionKey(PROBE_TENANT, ids.new()), b"probe"
    blobs.put(key, "probe", data)
    try:
        if blobs.get(key, "probe") != data:
            raise DependencyUnavailable("A blob did not come back as it was stored.")
    finally:
        blobs.delete(key, ["probe"])
    return True


async def _probe_agent(runtime: Runtime | None, ids: Ids) -> bool:
    """Runs a turn of `agent` in a session of its own, which it then deletes."""
    if runtime is None:
        return False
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
