"""Worlds that add a shared limit, a schedule or deploys, and the choice of a world by its seed."""

from contextlib import contextmanager, suppress
from itertools import accumulate, pairwise
from math import inf
from unittest.mock import patch

from tenure import TenureError
from tenure.actors import shared_limit
from tenure.actors.wiring import Observer
from tenure.api.service import DEFAULT_TENANT
from tenure.kernel.events import SessionKey
from tenure.testing import scripted
from tenure.testing.invariants import log_of
from tenure.testing.recorder import Violation
from tenure.turn.frames import current
from tenure.turn.turn import Turn
from tests.simulation.world import World

LIMITED = ("read", "flaky", "act", "put", "try", "doubt", "tool")
MINUTE = 1.0
"""A short one, so that a run reaches `per_minute`."""
_SECONDS_TO_RETURN = 20


def world_of(seed):
    """Of every 25 seeds, one has a shared limit, one a schedule, and two have deploys."""
    kinds = {0: LimitedWorld, 1: ScheduledWorld, 2: DeployedWorld, 3: DeployedWorld}
    return kinds.get(seed % 25, World)(seed)


class DeployedWorld(World):
    """Each start of a host is a new version of the app. Its code is the same, and holds no turn."""

    deploys = True


class LimitedWorld(World):
    """The scripted agent's steps and effects are under one shared limit."""

    def __init__(self, seed):
        super().__init__(seed, hosts=1 + seed % 3)
        self.quota = {"concurrency": self.random.choice([1, 2]), "per_minute": 4}
        max_waiting = self.random.choice([0, 1, 1000])
        self.limits = self.limits._replace(limits={"api": self.quota}, max_waiting=max_waiting)
        self._sessions, self._acts_left = [f"s{number}" for number in range(1, 5)], 8
        self.runs, self.deaths = [], {}

    def run(self):
        with (
            patch.multiple(
                Turn, step=_under_the_limit(Turn.step), effect=_under_the_limit(Turn.effect)
            ),
            patch.dict(scripted._WEIGHTS, program=0),
            patch.object(shared_limit, "MINUTE", MINUTE),
        ):
            return super().run()

    def observers(self, host):
        @contextmanager
        def around(kind, name, spec):
            run = [host, self.timeline.now, inf]
            if kind != "turn" and name in LIMITED and not current.get().call.parent.call:
                self.runs.append(run)
            try:
                yield
            finally:
                run[2] = self.timeline.now

        return [Observer(around_code=around)]

    def kill(self, host):
        self.deaths.setdefault(host, self.timeline.now)
        super().kill(host)

    def _look(self):
        """A host that was cut off needs a moment to find that it has lost its sessions."""
        super()._look()
        if self._ended and self.timeline.now < self._calm_since + _SECONDS_TO_RETURN:
            self._ended = not self._left_over()

    def _left_over(self):
        systems = [host.system for host in self._hosts.values() if host and host.system]
        uses = [use for system in systems for use in system.shares.describe().values()]
        return [use for use in uses if use["in_use"] or use["waiting"]]

    def _judge(self):
        self.spans = [
            (start, min(end, self.deaths.get(host, inf))) for host, start, end in self.runs
        ]
        self.counts["calls under a limit"] = len(self.runs)
        return super()._judge() + [
            Violation("a limit holds", "", each) for each in self._breaches()
        ]

    def _breaches(self):
        """A host that is taken for dead while it runs can go past a limit, as the docs say."""
        if left := self._left_over():
            yield f"Shares were left over: {left}"
        if self.faults["freeze host"] or any("lease.lapsed" in str(what) for _, what in self.trace):
            return
        if self.clustered and self.faults["cut off host"]:
            return
        changes = [each for start, end in self.spans for each in ((start, 1), (end, -1))]
        most = max(accumulate(change for _, change in sorted(changes)), default=0)
        if most > self.quota["concurrency"]:
            yield f"{most} calls ran at once."
        if self.faults["step clock"] and (self.deaths or self.clustered):
            return  # The count that passes from host to host goes by the wall clock.
        starts = [start for start, _ in self.spans]
        gaps = [later - earlier for earlier, later in zip(starts, starts[4:], strict=False)]
        if min(gaps, default=inf) < MINUTE - 1e-6:
            yield "Too many calls began in one minute."


def _under_the_limit(method):
    def call(turn, name, *args, **options):
        return method(turn, name, *args, **options, limit="api" if name in LIMITED else None)

    return call


class ScheduledWorld(World):
    """Its hosts keep setting one schedule, as start-up code does, until the faults are spent."""

    def __init__(self, seed):
        super().__init__(seed, hosts=1 + seed % 2)
        self.missed = self.random.choice(["latest", "all", "skip"])
        self.timing = self.random.choice([{"every": 0.4}, {"every": 0.4}, {"cron": "* * * * *"}])

    def _look(self):
        if host := self._ready_host():
            if self._calm_since is None:
                host.call(self._set)
            elif self.reader.schedules(DEFAULT_TENANT, ("", ""), 1, None):
                host.call(self._remove)
        super()._look()

    async def _set(self, runtime):
        with suppress(TenureError):
            await runtime.schedule(
                "n", scripted.TICK, session="s0", missed=self.missed, **self.timing
            )

    async def _remove(self, runtime):
        with suppress(TenureError):
            await runtime.unschedule("n")

    def _judge(self):
        log = log_of(self.reader, SessionKey(DEFAULT_TENANT, "s0"))
        story = [event for event in log if event.type.startswith("schedule.")]
        self.ticks = [event.payload for event in story if event.type == "schedule.ticked"]
        breaches = [Violation("a schedule holds", "s0", each) for each in self._breaches(story)]
        return super()._judge() + breaches

    def _breaches(self, story):
        if any(earlier["at"] >= later["at"] for earlier, later in pairwise(self.ticks)):
            yield "Its ticks are out of order."
        for before, event in pairwise(story):
            if event.type == "schedule.set" and before.type != "schedule.removed":
                yield f"Setting it again as it was changed it, at seq {event.seq}."
        if self.missed == "all" and any(t.keys() & {"missed_from", "outcome"} for t in self.ticks):
            yield "A tick was missed, though all were to run."
