"""A host under load that kills its own actors, and takes orders from its arena, a line each.

The first line is its job. `fail-store SECONDS` makes its store fail for a while. `rest` ends the
load and the faults; it then exits once all work has ended.
"""

from __future__ import annotations

import asyncio
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf
from pathlib import Path
from random import Random
from typing import Any, TextIO, cast

from pydantic_core import from_json

from tenure.actors.system import System
from tenure.actors.wiring import Ports
from tenure.api.service import DEFAULT_TENANT
from tenure.bridge import in_worker
from tenure.kernel.errors import TenureError
from tenure.kernel.events import Payload
from tenure.kernel.states import State
from tenure.kernel.views import Summary
from tenure.ports.store import Append, Store, StoreDown
from tenure.supervision.supervisor import walk
from tenure.testing import scripted
from tenure.testing.load import Load
from tenure.testing.runtime import JumpingClock, WitnessedHost, scratch_settings
from tenure.testing.witness import FileWitness, Witness
from tenure.turn.port import Agents

_SESSIONS = 12
_SECONDS_A_GENERATION = 15
"""Sessions are left for new ones this often, so that they leave memory and stay small."""
_CRASHES = ("actor.crashed", "attempt.crashed", "call_failed", "callback_failed", "system.failed")


def main(load_app: Callable[[str], Agents]) -> None:
    """The imports are done before the job comes, so that a spare process takes over at once."""
    orders = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if line := orders.readline():
        job = from_json(line)
        try:
            asyncio.run(_Victim(job, load_app(job["app"]) if job["app"] else None).live(orders))
        except TenureError as error:
            sys.exit(str(error))


class _Victim:
    def __init__(self, job: Payload, agents: Agents | None) -> None:
        self._job, self._random = job, Random(job["name"])
        self._witness, self._clock = FileWitness(Path(job["notes"])), JumpingClock()
        content = (lambda id: Random(id).choice(job["inputs"])) if agents else None
        self._load = Load(self._witness, self._random, job["name"], content)
        settings = scratch_settings(job["home"], job["settings"])
        luck = self._random
        if settings.backend == "ray" and not agents:
            # Gateways share shards only if their agents, and the folders that they send, are alike.
            luck, empty = Random(job["notes"]), self._witness.folder.with_name("code")
            empty.mkdir(exist_ok=True)
            os.chdir(empty)
        agents = agents or scripted.agents(self._witness, luck)
        self._host = WitnessedHost(agents, settings, self._adapt, self._witness)
        if self._host.shards:
            self._host.shards.prepare = partial(_watch_shard, self._witness)
        self._store = _FailingStore(self._random)
        self._resting = False
        logging.getLogger("tenure").addHandler(_Crashes(self._witness))

    def _adapt(self, ports: Ports) -> Ports:
        self._store.real = ports.store
        self._witness.note("up", "", pid=os.getpid())
        return replace(ports, store=cast(Store, self._store), clock=self._clock)

    async def live(self, orders: TextIO) -> None:
        threading.Thread(target=self._obey, args=[orders], daemon=True).start()
        async with self._host, asyncio.TaskGroup() as tasks:
            self._runtime = self._host.runtime()
            self._witness.note("ready", "", pid=os.getpid())
            self._store.may_fail = True
            operator = tasks.create_task(self._operate())
            callers = (self._call() for _ in range(self._job["callers"]))
            await asyncio.gather(self._kill_actors(), self._take_pulse(), *callers)
            await self._come_to_rest()
            operator.cancel()

    def _obey(self, orders: TextIO) -> None:
        for order in orders:
            match order.split():
                case ["fail-store", seconds]:
                    self._store.down_until = time.monotonic() + float(seconds)
                case ["rest"]:
                    self._resting = True
        os._exit(1)  # The arena is gone.

    async def _call(self) -> None:
        while True:
            generation = int(time.time() / _SECONDS_A_GENERATION) % 10_000
            await self._load.act(
                self._runtime, f"g{generation}-{self._random.randrange(_SESSIONS)}"
            )
            if self._resting:
                return
            await asyncio.sleep(self._random.random() * self._job["pause"])

    async def _operate(self) -> None:
        while True:
            await self._load.attend(self._runtime)
            await asyncio.sleep(0.1)
            if self._resting:
                await self._skip_long_sleeps()

    async def _kill_actors(self) -> None:
        while not self._resting:
            nodes = [node for node in walk(await self._runtime.tree()) if node.status == "running"]
            sessions = [node for node in nodes if "waiting_for" in node.detail]
            others = [node for node in nodes if node not in sessions]
            node = self._random.choice(
                sessions if sessions and self._random.random() < 0.6 else others
            )
            with suppress(TenureError):
                await self._runtime.kill(node.path)
                kind = "session" if node in sessions else node.path
                self._witness.note("fault", "", fault="kill actor", actor=kind)
            await asyncio.sleep(self._random.random() * 2 / self._job["kills_a_second"])

    async def _take_pulse(self) -> None:
        while not self._resting:
            tasks, objects = len(asyncio.all_tasks()), sys.getallocatedblocks()
            self._witness.note("pulse", "", tasks=tasks, objects=objects)
            await asyncio.sleep(1)

    async def _come_to_rest(self) -> None:
        while True:
            with suppress(StoreDown):
                if not await self._unfinished():
                    return
            await asyncio.sleep(0.2)

    async def _skip_long_sleeps(self) -> None:
        """Only when nothing else is left to do, lest an approval expire unanswered."""
        with suppress(StoreDown):
            left = await self._unfinished()
            if left and not any(each.active or each.pending for each in left):
                wait = min(each.wake_at or inf for each in left) - self._clock.now()
                if 2 < wait < inf:
                    await self._clock.advance(self._host.system, wait)

    async def _unfinished(self) -> list[Summary]:
        ports = self._host.system.ports
        listed = await in_worker(
            ports.readers, lambda: ports.store.sessions(DEFAULT_TENANT, "", 2**31 - 1)
        )
        return [
            each
            for _, each in listed
            if each.active or each.pending or each.wake_at or each.state == State.PAUSED
        ]


def _watch_shard(witness: Witness, system: System) -> None:
    witness.watch(system)
    witness.note("shard", "", pid=os.getpid())
    logging.getLogger("tenure").addHandler(_Crashes(witness))


class _FailingStore:
    real: Store

    def __init__(self, random: Random) -> None:
        self._random = random
        self.may_fail, self.down_until = False, 0.0

    def __getattr__(self, name: str) -> Any:
        def call(*args: object) -> Any:
            if self._down():
                raise StoreDown("The store is down, by order of tenure chaos.")
            return getattr(self.real, name)(*args)

        return call

    def append(self, appends: Sequence[Append]) -> list[bool]:
        if not self._down():
            return self.real.append(appends)
        fate = self._random.choice(["refused", "lost on the way", "stored, and its answer lost"])
        if fate.startswith("stored"):
            self.real.append(appends)
        raise StoreDown(f"The commit was {fate}.", maybe_written=fate != "refused")

    def _down(self) -> bool:
        return self.may_fail and time.monotonic() < self.down_until


class _Crashes(logging.Handler):
    """Chaos only ever kills. An actor that dies of an exception has a fault of its own."""

    def __init__(self, witness: Witness) -> None:
        super().__init__(logging.ERROR)
        self._witness = witness

    def emit(self, record: logging.LogRecord) -> None:
        if any(crash in record.getMessage() for crash in _CRASHES):
            self._witness.note("wrong", "", detail=record.getMessage())
