"""A gateway's process in Ray: it keeps a set of shards on each live node, and carries messages.

It holds nothing that matters. Shards are found by name, so the next driver goes on where this one
was ended. Its arguments are its end of the socket pair, and the file for the snapshot of the code.
"""

from __future__ import annotations

import asyncio
import logging
import os
import sys
import traceback
from contextlib import suppress
from hashlib import blake2b
from multiprocessing.connection import Connection
from typing import IO, Any, NoReturn

import ray
from ray.exceptions import RayError, RuntimeEnvSetupError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tenure.adapters.ray.batching import ShardSender
from tenure.adapters.ray.driver_process import DriverConfig, DriverStatus
from tenure.adapters.ray.nodes import RayNode, live_nodes
from tenure.adapters.ray.shard import Shard
from tenure.adapters.ray.snapshot import as_at_start

_WATCH_SECONDS = 1.0
_RETRY_SECONDS, _REFUSED_SECONDS = 0.25, 10.0
_SAME_PACKAGES = "Install the same versions of Python, Ray and Tenure on every node."

_Actor = ray.remote(num_cpus=0, max_restarts=-1, enable_task_events=False)(Shard)


class _ShardSlot:
    """Where a shard should be, and the host that is there now."""

    def __init__(self, node: RayNode, number: int) -> None:
        self.node, self.name = node, f"{node.name}/{number}"
        self.actor: Any = None
        self.host: str | None = None
        self.refusal: tuple[str, str] | None = None
        self.task: asyncio.Task[None]


class _Driver:
    def __init__(self, gateway: Connection, config: DriverConfig) -> None:
        self._gateway, self._config = gateway, config
        code = ray.get_runtime_context().runtime_env.get("working_dir", "")
        self._revision = blake2b(config.identity + code.encode(), digest_size=8).hexdigest()
        """Gateways share shards only if code and settings are equal, so a deploy gets new ones."""
        self._slots: dict[tuple[str, int], _ShardSlot] = {}
        self._senders: dict[str, ShardSender] = {}
        self._changed = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            watching = self._tasks.create_task(self._watch_nodes())
            await asyncio.to_thread(self._forward)
            for task in (watching, *(slot.task for slot in self._slots.values())):
                task.cancel()
        actors = [slot.actor for slot in self._slots.values() if slot.actor]
        goodbyes = [actor.leave.remote(self._config.gateway) for actor in actors]
        await asyncio.gather(*goodbyes, return_exceptions=True)

    def _forward(self) -> None:
        """Forwards until the gateway says goodbye. If it dies, the shards wait for the next."""
        try:
            while message := self._gateway.recv():
                if sender := self._senders.get(message[0]):
                    sender.put(message[1])
        except (EOFError, OSError):
            os._exit(0)

    async def _watch_nodes(self) -> None:
        """Keeps the shards in step with the nodes. Without the head it hangs, in silence."""
        introduced: set[str] = set()
        while True:
            self._changed.clear()
            self._match_nodes(await asyncio.to_thread(live_nodes))
            if introduced != self._senders.keys():
                introduced = set(self._senders)
                shards = {host: sender.shard for host, sender in self._senders.items()}
                for shard in shards.values():
                    shard.set_peers.remote(shards)
            slots = [slot for slot in self._slots.values() if not slot.task.done()]
            self._gateway.send(
                DriverStatus(
                    hosts=frozenset(
                        host for host, sender in self._senders.items() if sender.is_healthy()
                    ),
                    nodes=len({slot.node.id for slot in slots}),
                    missing=sum(slot.host is None for slot in slots),
                    refusal=next((slot.refusal for slot in slots if slot.refusal), None),
                )
            )
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _WATCH_SECONDS)

    def _match_nodes(self, nodes: list[RayNode]) -> None:
        wanted = {
            (node.id, number): node
            for node in nodes
            for number in range(node.cpus and (self._config.shards or node.cpus))
        }
        for key in self._slots.keys() - wanted.keys():
            self._slots.pop(key).task.cancel()
        for key, node in wanted.items():
            if slot := self._slots.get(key):
                slot.node = node
            elif not node.draining:
                slot = self._slots[key] = _ShardSlot(node, key[1])
                slot.task = self._tasks.create_task(self._keep_open(slot, key[1]))

    async def _keep_open(self, slot: _ShardSlot, number: int) -> None:
        options = {
            "name": f"{self._revision}/{slot.node.id}/{number}",
            "get_if_exists": True,
            "lifetime": "detached",
            "scheduling_strategy": NodeAffinitySchedulingStrategy(slot.node.id, soft=False),
        }
        while not slot.node.draining:
            try:
                slot.actor = await asyncio.to_thread(_Actor.options(**options).remote)
                answer = await slot.actor.open.remote(slot.name, self._config.opener)
                if isinstance(answer, str):
                    await self._collect(slot, answer)
                else:
                    await self._refused(slot, *answer)
            except (RayError, ValueError) as error:  # ValueError: its name is just being freed.
                if isinstance(error, RuntimeEnvSetupError) or _never_began(error):
                    await self._refused(slot, str(error).strip()[-500:], _SAME_PACKAGES)
            await asyncio.sleep(_RETRY_SECONDS)
        slot.actor = None

    async def _collect(self, slot: _ShardSlot, host: str) -> None:
        collect, gateway = slot.actor.collect.remote, self._config.gateway
        slot.host, slot.refusal, self._senders[host] = host, None, ShardSender(slot.actor, host)
        self._changed.set()
        try:
            while (messages := await collect(host, gateway)) is not None:
                if messages:
                    self._gateway.send(messages)
        finally:
            slot.host = None
            self._senders.pop(host).close()
            self._changed.set()

    async def _refused(self, slot: _ShardSlot, why: str, suggestion: str) -> None:
        slot.refusal = f"The shard {slot.name} cannot start. {why}", suggestion
        if slot.actor:
            await asyncio.to_thread(ray.kill, slot.actor)
        self._changed.set()
        await asyncio.sleep(_REFUSED_SECONDS)


def _never_began(error: Exception) -> bool:
    return bool(getattr(error, "actor_init_failed", False))


def main(gateway: Connection, snapshot: IO[bytes]) -> NoReturn:
    config: DriverConfig = gateway.recv()
    try:
        with as_at_start(config.runtime_env, snapshot) as runtime_env:
            ray.init(
                config.address,
                namespace="tenure",
                runtime_env=runtime_env,
                logging_level=logging.ERROR,
            )
    except Exception as error:
        why = f"Ray at {config.address} cannot be joined: {error}"
        suggestion = "Run the gateway on one of its nodes, with its token in RAY_AUTH_TOKEN."
        gateway.send(DriverStatus(refusal=(why, suggestion)))
        os._exit(1)
    # Threads that wait for a lost head never end, so the process does not wait for them.
    try:
        asyncio.new_event_loop().run_until_complete(_Driver(gateway, config).run())
    except ExceptionGroup as errors:
        if errors.split(ConnectionError)[1]:
            traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), os.fdopen(int(sys.argv[2]), "r+b"))
