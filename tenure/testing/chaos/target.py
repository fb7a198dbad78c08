"""A process under chaos: a host under load, which kills its own actors.

The harness sends it commands on stdin, one a line. The first line is its job. `fail-store SECONDS`
makes its store fail for a while. `drain` ends the load and the faults; it then exits once all work
has ended.
"""

from __future__ import annotations

import asyncio
import logging
import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from math import inf
from pathlib import Path
from random import Random
from typing import Any, TextIO, cast

from pydantic_core import from_json

from tenure.actors.wiring import Observer, Ports
from tenure.api.service import DEFAULT_TENANT
from tenure.bridge import in_worker
from tenure.host.apps import open_app
from tenure.host.host import Host
from tenure.host.settings import Settings
from tenure.kernel.errors import TenureError
from tenure.kernel.events import Payload, RecoveryCompleted, TurnSuspended
from tenure.kernel.states import State
from tenure.kernel.views import Summary
from tenure.ports.store import Append, SessionQuery, Store, StoreDown
from tenure.supervision.supervisor import walk
from tenure.testing import scripted
from tenure.testing.chaos import worker
from tenure.testing.load import Load
from tenure.testing.recorder import FileRecorder, Recorder
from tenure.testing.runtime import JumpingClock, scratch_settings
from tenure.turn.port import Agents

_SESSIONS = 12
_SECONDS_A_GENERATION = 15
"""Sessions are left for new ones this often, so that they leave memory and stay small."""
_SCHEDULES, _MISSED = ("first", "second"), ("latest", "skip")
_CRASHES = ("actor.crashed", "attempt.crashed", "call_failed", "callback_failed", "system.failed")
_TURN_OR_RECOVERY = ("turn.", "session.recovery.")
_BY_CHAOS = (
    "Its process died of SIGKILL.",
    "The worker died of SIGKILL as it started.",
    "blocked for longer than worker_block_timeout",
)
"""What a host logs of a worker that was killed, or that it killed for being frozen."""


def main() -> None:
    """Waits for a job and runs it. The imports come first, so a spare process starts at once."""
    commands = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if line := commands.readline():
        job = from_json(line)
        try:
            asyncio.run(_run(job, commands))
        except TenureError as error:
            sys.exit(str(error))


async def _run(job: Payload, commands: TextIO) -> None:
    if job["settings"].get("workers"):
        os.environ[worker.NOTES] = job["notes"]
        return await _Target(job, job["app"] or f"{worker.__name__}:app").run(commands)
    async with open_app(job["app"]) if job["app"] else nullcontext() as agents:
        return await _Target(job, agents).run(commands)


class _Target:
    def __init__(self, job: Payload, agents: Agents | str | None) -> None:
        self._job, self._random = job, Random(job["name"])
        self._recorder, self._clock = FileRecorder(Path(job["notes"])), JumpingClock()
        content = (lambda id: Random(id).choice(job["inputs"])) if job["app"] else None
        self._load = Load(self._recorder, self._random, job["name"], content)
        settings = scratch_settings(job["home"], job["settings"])
        agent_random = self._random
        if settings.backend == "ray" and not agents:
            # Gateways share shards only if their agents, and the folders that they send, are alike.
            agent_random, empty = Random(job["notes"]), self._recorder.folder.with_name("code")
            empty.mkdir(exist_ok=True)
            os.chdir(empty)
        agents = agents or scripted.agents(self._recorder, agent_random, limited=True)
        self._host = Host(
            agents,
            settings,
            self._adapt,
            observers=[self._recorder.observer(settings.cancel_timeout)],
            shard_observer=partial(_watch_shard, self._recorder),
            worker_observer=f"{worker.__name__}:observer",
        )
        self._draining, self._reloads_due = False, 0
        logging.getLogger("tenure").addHandler(_CrashHandler(self._recorder))

    def _adapt(self, ports: Ports) -> Ports:
        self._store = _FailingStore(ports.store, self._random)
        self._recorder.note("up", "", pid=os.getpid())
        return replace(ports, store=cast(Store, self._store), clock=self._clock)

    async def run(self, commands: TextIO) -> None:
        threading.Thread(target=self._read_commands, args=[commands], daemon=True).start()
        async with self._host, asyncio.TaskGroup() as tasks:
            self._runtime = self._host.runtime()
            self._recorder.note("ready", "", pid=os.getpid())
            self._store.may_fail = True
            operator = tasks.create_task(self._operate())
            callers = (self._call() for _ in range(self._job["callers"]))
            chores = self._kill_actors(), self._sample_usage(), self._reload(), self._schedule()
            await asyncio.gather(*chores, *callers)
            await self._wait_until_drained()
            operator.cancel()

    def _read_commands(self, commands: TextIO) -> None:
        for command in commands:
            match command.split():
                case ["fail-store", seconds]:
                    self._store.down_until = time.monotonic() + float(seconds)
                case ["reload"]:
                    self._reloads_due += 1
                case ["drain"]:
                    self._draining = True
        os._exit(1)  # The harness is gone.

    async def _call(self) -> None:
        while True:
            await self._load.act(self._runtime, self._some_session())
            if self._draining:
                return
            await asyncio.sleep(self._random.random() * self._job["pause"])

    def _some_session(self) -> str:
        generation = int(time.time() / _SECONDS_A_GENERATION) % 10_000
        return f"g{generation}-{self._random.randrange(max(_SESSIONS, self._job['callers']))}"

    async def _schedule(self) -> None:
        """Keeps setting a few schedules, which so move from one session to another."""
        random = self._random
        while not (self._draining or self._job["app"]):
            how: Any = {"every": random.choice([0.5, 2]), "missed": random.choice(_MISSED)}
            with suppress(TenureError):
                name, session = random.choice(_SCHEDULES), self._some_session()
                await self._runtime.schedule(name, scripted.TICK, session=session, **how)
            await asyncio.sleep(random.random() * 2)

    async def _operate(self) -> None:
        while True:
            await self._load.operate(self._runtime)
            await asyncio.sleep(0.1)
            if self._draining:
                for name in _SCHEDULES:
                    with suppress(TenureError):
                        await self._runtime.unschedule(name)
                await self._interrupt_turns_at_the_crash_limit()
                await self._skip_long_sleeps()

    async def _kill_actors(self) -> None:
        while not self._draining:
            nodes = [node for node in walk(await self._runtime.tree()) if node.status == "running"]
            sessions = [node for node in nodes if "waiting_for" in node.detail]
            others = [node for node in nodes if "waiting_for" not in node.detail]
            weights = [self._job["weights"].get(node.path, 1) for node in others]
            if self._random.random() < self._job["session_share"]:
                chosen = self._random.sample(sessions, min(len(sessions), self._job["at_once"]))
            else:
                chosen = self._random.choices(others, weights)
            for node in chosen:
                with suppress(TenureError):
                    await self._runtime.kill(node.path)
                    kind = "session" if "waiting_for" in node.detail else node.path
                    self._recorder.note("fault", "", fault="kill actor", actor=kind)
            await asyncio.sleep(self._random.random() * 2 / self._job["kills_a_second"])

    async def _reload(self) -> None:
        while not self._draining:
            if self._reloads_due:
                self._reloads_due = 0
                with suppress(TenureError):  # A new worker may be killed as it starts.
                    await self._runtime.reload()
                    self._recorder.note("fault", "", fault="reload")
            await asyncio.sleep(0.1)

    async def _sample_usage(self) -> None:
        while not self._draining:
            tasks, objects = len(asyncio.all_tasks()), sys.getallocatedblocks()
            self._recorder.note("usage", "", tasks=tasks, objects=objects)
            await asyncio.sleep(1)

    async def _wait_until_drained(self) -> None:
        while True:
            with suppress(StoreDown):
                if not await self._unfinished():
                    return
            await asyncio.sleep(0.2)

    async def _interrupt_turns_at_the_crash_limit(self) -> None:
        """Such a turn waits for the answer to its question, which a program may never get."""
        with suppress(TenureError):
            for question in await self._runtime.pending():
                if isinstance(question.preview, dict) and question.preview.get("says") == "nothing":
                    session = self._runtime.session(question.session_id)
                    types = [event.type async for event in session.events()]
                    of_turns = [each for each in types if each.startswith(_TURN_OR_RECOVERY)]
                    if of_turns[-2:] == [TurnSuspended.TYPE, RecoveryCompleted.TYPE]:
                        await session.interrupt()

    async def _skip_long_sleeps(self) -> None:
        """Jumps the clock, but only when no work is left, lest an approval expire unanswered."""
        with suppress(StoreDown):
            left = await self._unfinished()
            if left and not any(each.active or each.pending for each in left):
                wait = min(each.wake_at or inf for each in left) - self._clock.now()
                if 2 < wait < inf:
                    await self._clock.advance(self._host, wait)

    async def _unfinished(self) -> list[Summary]:
        ports = self._host.ports
        listed = await in_worker(
            ports.readers, lambda: ports.store.sessions(DEFAULT_TENANT, SessionQuery(), 2**31 - 1)
        )
        return [
            each
            for _, each, _ in listed
            if each.active or each.pending or each.wake_at or each.state == State.PAUSED
        ]


def _watch_shard(recorder: Recorder, settings: Settings) -> Observer:
    recorder.note("shard", "", pid=os.getpid())
    logging.getLogger("tenure").addHandler(_CrashHandler(recorder))
    return recorder.observer(settings.cancel_timeout)


class _FailingStore:
    """Wraps a store, and fails its calls until `down_until`."""

    def __init__(self, real: Store, random: Random) -> None:
        self.real, self._random = real, random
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


class _CrashHandler(logging.Handler):
    """Notes each logged crash as a bug: chaos kills actors, but never makes them raise."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(logging.ERROR)
        self._recorder = recorder

    def emit(self, record: logging.LogRecord) -> None:
        line = record.getMessage()
        if any(each in line for each in _CRASHES) and not any(each in line for each in _BY_CHAOS):
            self._recorder.note("wrong", "", detail=line)
