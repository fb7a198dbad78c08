"""The workers of a host, as its sessions see them: chooses a worker for each attempt."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

from tenure.kernel import commands as c
from tenure.kernel.events import Json, SessionKey
from tenure.kernel.model import Call
from tenure.kernel.rules.turns import DEATHS_TO_QUARANTINE
from tenure.kernel.transaction import AttemptSpec, Directive
from tenure.ports.runtime import Done
from tenure.turn.port import CHECK_TIMEOUT, AttemptId
from tenure.workers.fleet import Fleet
from tenure.workers.serving import TICK
from tenure.workers.worker import Worker

AFFINITIES_MAX = 50_000
_UNEVENNESS_MAX = 1.125
"""A busy worker keeps its sessions until it runs this many times as many turns as another."""


class _Unplaced(NamedTuple):
    """An attempt that waits for a worker, and what its session has told it meanwhile."""

    spec: AttemptSpec
    lease: int | None
    told: list[Directive | Call]


class Pool:
    """The `AttemptRunner` of a host that has workers. Use it on the scheduler."""

    def __init__(
        self,
        make_fleet: Callable[..., Fleet],
        traceparent: Callable[[AttemptSpec], str | None] | None,
    ) -> None:
        self.fleet = make_fleet(on_room=self._place_all, release=self._place_one)
        self._traceparent = traceparent
        self._placed: dict[SessionKey, Worker] = {}
        self._unplaced: dict[SessionKey, _Unplaced] = {}
        self._affinity: OrderedDict[int, str] = OrderedDict()
        """The name of the worker that last ran each session. Keys are hashed to save memory."""
        self._last: dict[str, int] = {}
        """When each was last chosen, by a count of choices, so that idle workers take turns."""
        self._choices = count(1)

    def start(self, spec: AttemptSpec, lease: int | None) -> None:
        self._unplaced[spec.key] = _Unplaced(spec, lease, [])
        self._place_one(spec.key)

    def direct(self, key: SessionKey, directive: Directive) -> None:
        if worker := self._placed.get(key):
            worker.direct(key, directive)
        else:
            self._unplaced[key].told.append(directive)

    def changed(self, key: SessionKey, call: Call) -> None:
        if worker := self._placed.get(key):
            worker.attempts.changed(key, call)
        else:
            self._unplaced[key].told.append(call)

    def forget(self, key: SessionKey) -> None:
        if worker := self._placed.pop(key, None):
            worker.attempts.forget(key)
        else:
            del self._unplaced[key]

    def stack(self, key: SessionKey, done: Done) -> None:
        if worker := self._fenced_on(key) or self._placed.get(key):
            worker.stack(key, done)
        else:
            done(["It is waiting for a worker."] if key in self._unplaced else [], None)

    async def drain(self, seconds: float) -> None:
        await self.fleet.drain(seconds)

    async def close(self) -> bool:
        return await self.fleet.close()

    @property
    def typed_agents(self) -> Sequence[str]:
        typed: Sequence[str] = self.fleet.app.get("typed_agents", ())
        return typed

    def check_input(self, agent: str, content: Json, done: Done, waited: float = 0.0) -> None:
        """Asks a worker that has the newest code. If none can answer just now, it waits for one."""
        fleet = self.fleet
        able = [
            worker
            for worker in fleet.slots.values()
            if worker.status == "serving" and worker.responsive
            if worker.app["version"] == fleet.app["version"] and agent in worker.app["typed_agents"]
        ]
        if agent not in self.typed_agents:  # A reload has taken its type away.
            done(None, None)
        elif able:
            least = min(able, key=_load)
            least.ask("input.check", {"agent": agent, "content": content}, CHECK_TIMEOUT, done)
        elif waited < CHECK_TIMEOUT:
            fleet.scheduler.later(TICK, self.check_input, agent, content, done, waited + TICK)

    def _fenced_on(self, key: SessionKey) -> Worker | None:
        for worker in self.fleet.workers:
            if key in worker.attempts.fenced:
                return worker
        return None

    def _place_all(self) -> None:
        for key in list(self._unplaced):
            self._place_one(key)

    def _place_one(self, key: SessionKey) -> None:
        """An attempt starts only once the code of the session's last one has stopped."""
        if key not in self._unplaced or self._fenced_on(key):
            return
        spec, lease, told = self._unplaced[key]
        if (worker := self._choose(spec)) is None:
            if spec.agent not in self.fleet.app["agents"]:  # A reload has taken it away.
                sender = AttemptId(key, spec.root, spec.turn, spec.attempt)
                self.fleet.host.send(sender, [c.Evict(spec.attempt)])
            return
        del self._unplaced[key]
        self._placed[key], self._affinity[hash(key)] = worker, worker.name
        self._last[worker.name] = next(self._choices)
        self._affinity.move_to_end(hash(key))
        if len(self._affinity) > AFFINITIES_MAX:
            self._affinity.popitem(last=False)
        trace = self._traceparent(spec) if self._traceparent and spec.trace_id else None
        worker.start(spec, lease, trace)
        for each in told:
            if isinstance(each, Directive):
                worker.direct(key, each)
            else:
                worker.attempts.changed(key, each)

    def _choose(self, spec: AttemptSpec) -> Worker | None:
        fleet, preferred = self.fleet, self._affinity.get(hash(spec.key))
        if spec.deaths >= DEATHS_TO_QUARANTINE and (apart := fleet.quarantine()):
            return apart if _can_run(spec, "serving", apart) and apart.responsive else None
        if spec.deaths and preferred and fleet.is_restarting(preferred):
            return None  # If it is what crashed that worker, it must not crash another.
        able = [worker for worker in self._able(spec) if worker.responsive]
        if not able:
            return None
        least = min(able, key=lambda worker: (_load(worker), self._last.get(worker.name, 0)))
        for worker in able:
            if worker.name == preferred:
                spare = _load(least) * _UNEVENNESS_MAX >= _load(worker)
                stays = spare or not worker.report["busy"] or _has_server_of(worker, spec.key)
                return worker if stays else least
        return least

    def _able(self, spec: AttemptSpec) -> list[Worker]:
        """The workers of the version that is to run it, or if that has gone, of the newest."""
        fleet = self.fleet
        serving = [*filter(partial(_can_run, spec, "serving"), fleet.slots.values())]
        for version in (spec.run_on, fleet.app["version"]):
            if same := [worker for worker in serving if worker.app["version"] == version]:
                return same
            if version != fleet.app["version"]:
                draining = filter(partial(_can_run, spec, "draining"), fleet.workers)
                if same := [worker for worker in draining if worker.app["version"] == version]:
                    return same
        return serving


def _load(worker: Worker) -> int:
    return len(worker.attempts.running)


def _has_server_of(worker: Worker, key: SessionKey) -> bool:
    """Whether it runs an MCP server for the session, whose memory a move would lose."""
    return any(node.get("session") == key.id for node in worker.tool_calls.values())


def _can_run(spec: AttemptSpec, status: str, worker: Worker) -> bool:
    return worker.status == status and spec.agent in worker.app["agents"]
