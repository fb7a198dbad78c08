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

from tenure.adapters.ray.driver_process import DriverConfig, DriverStatus
from tenure.adapters.ray.lines import Line
from tenure.adapters.ray.nodes import RayNode, live_nodes
from tenure.adapters.ray.shard import Shard
from tenure.adapters.ray.snapshot import as_at_start

_SURVEY_SECONDS = 1.0
_RETRY_SECONDS, _REFUSED_SECONDS = 0.25, 10.0
_SAME_PACKAGES = "Install the same versions of Python, Ray and Tenure on every node."

_Actor = ray.remote(num_cpus=0, max_restarts=-1, enable_task_events=False)(Shard)


class _Place:
    """Where a shard should be, and the host that is there now."""

    def __init__(self, node: RayNode, number: int) -> None:
        self.node, self.name = node, f"{node.name}/{number}"
        self.actor: Any = None
        self.host: str | None = None
        self.refusal: tuple[str, str] | None = None
        self.task: asyncio.Task[None]


class _Driver:
    def __init__(self, gateway: Connection, orders: DriverConfig) -> None:
        self._gateway, self._orders = gateway, orders
        code = ray.get_runtime_context().runtime_env.get("working_dir", "")
        self._revision = blake2b(orders.identity + code.encode(), digest_size=8).hexdigest()
        """Gateways share shards only if code and settings are equal, so a deploy gets new ones."""
        self._places: dict[tuple[str, int], _Place] = {}
        self._lines: dict[str, Line] = {}
        self._changed = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            surveying = self._tasks.create_task(self._survey())
            await asyncio.to_thread(self._pass_on)
            for task in (surveying, *(place.task for place in self._places.values())):
                task.cancel()
        actors = [place.actor for place in self._places.values() if place.actor]
        goodbyes = [actor.leave.remote(self._orders.gateway) for actor in actors]
        await asyncio.gather(*goodbyes, return_exceptions=True)

    def _pass_on(self) -> None:
        """Until the gateway says goodbye. If it dies, the shards wait for its successor."""
        try:
            while order := self._gateway.recv():
                if line := self._lines.get(order[0]):
                    line.put(order[1])
        except (EOFError, OSError):
            os._exit(0)

    async def _survey(self) -> None:
        """Without the head this hangs, and the gateway takes the silence for what it is."""
        introduced: set[str] = set()
        while True:
            self._changed.clear()
            self._follow(await asyncio.to_thread(live_nodes))
            if introduced != self._lines.keys():
                introduced = set(self._lines)
                shards = {host: line.shard for host, line in self._lines.items()}
                for shard in shards.values():
                    shard.meet.remote(shards)
            places = [place for place in self._places.values() if not place.task.done()]
            self._gateway.send(
                DriverStatus(
                    hosts=frozenset(host for host, line in self._lines.items() if line.is_sound()),
                    nodes=len({place.node.id for place in places}),
                    missing=sum(place.host is None for place in places),
                    refusal=next((place.refusal for place in places if place.refusal), None),
                )
            )
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _SURVEY_SECONDS)

    def _follow(self, nodes: list[RayNode]) -> None:
        wanted = {
            (node.id, number): node
            for node in nodes
            for number in range(node.cpus and (self._orders.shards or node.cpus))
        }
        for key in self._places.keys() - wanted.keys():
            self._places.pop(key).task.cancel()
        for key, node in wanted.items():
            if place := self._places.get(key):
                place.node = node
            elif not node.draining:
                place = self._places[key] = _Place(node, key[1])
                place.task = self._tasks.create_task(self._keep(place, key[1]))

    async def _keep(self, place: _Place, number: int) -> None:
        options = {
            "name": f"{self._revision}/{place.node.id}/{number}",
            "get_if_exists": True,
            "lifetime": "detached",
            "scheduling_strategy": NodeAffinitySchedulingStrategy(place.node.id, soft=False),
        }
        while not place.node.draining:
            try:
                place.actor = await asyncio.to_thread(_Actor.options(**options).remote)
                answer = await place.actor.open.remote(place.name, self._orders.opener)
                if isinstance(answer, str):
                    await self._attend(place, answer)
                else:
                    await self._refused(place, *answer)
            except (RayError, ValueError) as error:  # ValueError: its name is just being freed.
                if isinstance(error, RuntimeEnvSetupError) or _never_began(error):
                    await self._refused(place, str(error).strip()[-500:], _SAME_PACKAGES)
            await asyncio.sleep(_RETRY_SECONDS)
        place.actor = None

    async def _attend(self, place: _Place, host: str) -> None:
        collect, gateway = place.actor.collect.remote, self._orders.gateway
        place.host, place.refusal, self._lines[host] = host, None, Line(place.actor, host)
        self._changed.set()
        try:
            while (messages := await collect(host, gateway)) is not None:
                if messages:
                    self._gateway.send(messages)
        finally:
            place.host = None
            self._lines.pop(host).close()
            self._changed.set()

    async def _refused(self, place: _Place, why: str, way_out: str) -> None:
        place.refusal = f"The shard {place.name} cannot start. {why}", way_out
        if place.actor:
            await asyncio.to_thread(ray.kill, place.actor)
        self._changed.set()
        await asyncio.sleep(_REFUSED_SECONDS)


def _never_began(error: Exception) -> bool:
    return bool(getattr(error, "actor_init_failed", False))


def main(gateway: Connection, snapshot: IO[bytes]) -> NoReturn:
    orders: DriverConfig = gateway.recv()
    try:
        with as_at_start(orders.runtime_env, snapshot) as runtime_env:
            ray.init(
                orders.address,
                namespace="tenure",
                runtime_env=runtime_env,
                logging_level=logging.ERROR,
            )
    except Exception as error:
        why = f"Ray at {orders.address} cannot be joined: {error}"
        way_out = "Run the gateway on one of its nodes, with its token in RAY_AUTH_TOKEN."
        gateway.send(DriverStatus(refusal=(why, way_out)))
        os._exit(1)
    # Threads that wait for a lost head never end, so the process does not wait for them.
    try:
        asyncio.new_event_loop().run_until_complete(_Driver(gateway, orders).run())
    except ExceptionGroup as errors:
        if errors.split(ConnectionError)[1]:
            traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), os.fdopen(int(sys.argv[2]), "r+b"))
