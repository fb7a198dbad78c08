"""One run: callers and faults for a while, then calm, and then the checker."""

import traceback
from collections import Counter
from contextlib import suppress
from random import Random
from unittest.mock import patch

from tenure import logs
from tenure.actors.wiring import Limits
from tenure.api.service import DEFAULT_TENANT
from tenure.journal.reading import Reader
from tenure.kernel.errors import DependencyUnavailable, TenureError
from tenure.kernel.transaction import Rules
from tenure.ports.store import SessionQuery
from tenure.supervision.supervisor import walk
from tenure.testing.invariants import check
from tenure.testing.load import Load
from tenure.testing.recorder import Recorder, Violation
from tenure.turn.state import nodes
from tests.simulation.process import LEASE_TTL, POISON, Process
from tests.simulation.store import Database, MemoryBlobs, MemoryStore
from tests.simulation.timeline import Timeline

SECONDS_TO_END = 300
STEPS_MAX = 300_000
_LOOK_SECONDS = (0.05, 0.3, 0.8)

_FAULTS = {"kill actor": 8, "crash actor": 2, "kill host": 4, "stop host": 1, "step clock": 1}
_FAULTS |= {"freeze host": 0.5, "cut off host": 2, "lock session": 2}
_CLUSTER_FAULTS = _FAULTS | {"freeze host": 6, "cut off host": 5, "stop host": 3}


class _Injected(Exception):
    pass


class World:
    deploys = False

    def __init__(self, seed, hosts=None):
        random = self.random = Random(seed)
        self.seed, self.timeline, self.recorder = seed, Timeline(), Recorder()
        self.outside = self.timeline.new_loop()
        """The loop of all that is not a host, which no fault touches."""
        self.database, self.blobs, self.ears = Database(self.outside.time), MemoryBlobs(), {}
        self.reader = Reader(MemoryStore(self.database), self.blobs)
        self.faults, self.counts, self.trace = Counter(), Counter(), []
        self.locked = {}
        """For a session's id, the time until which the store turns its writes down."""

        names = "abc"[: hosts or random.choices([1, 2, 3], [14, 5, 1])[0]]
        self.clustered, self.spread = len(names) > 1, random.random() < 0.3
        self.rules = Rules(
            queue_max=random.choice([2, 32]), coalesce_quiet=random.choice([0, 0, 0.1])
        )
        self.limits = Limits(
            max_active=random.choice([1, 2, 500]),
            cancel_timeout=random.choice([0.1, 10]),
            shutdown_timeout=random.choice([0.2, 30]),
            idle_timeout=random.choice([0, 0.01, 0.3, 30]),
        )
        self.store_trouble = random.choice([0, 0, 0.02, 0.15])
        self.bus_trouble = random.choice([0, 0.3])
        self._slowness = random.choice([0, 0.02, 0.1])
        self._sessions = [f"s{number}" for number in range(random.randint(1, 2))]
        self._acts_left, self._faults_left = random.randint(2, 7), random.randint(1, 9)
        self._load = Load(self.recorder, random, str(seed))
        self.skew, self._most_skew = dict.fromkeys(names, 0.0), 0.0
        self._hosts = dict.fromkeys(names)
        self._calm_since, self._busy_at, self._ended = None, 0.0, False

    def run(self):
        """Returns the violations."""
        names = Random(self.seed)
        with (
            patch.multiple(logs, warning=self._logged, error=self._logged),
            patch.object(nodes, "token_urlsafe", lambda size: names.randbytes(size).hex()),
        ):
            try:
                self._play()
                return self._judge()
            finally:
                self.recorder.note = lambda *args, **fields: None
                self.timeline.close()

    def observers(self, host):
        """What a subclass watches a host with."""
        return []

    def chance(self, of):
        return self._calm_since is None and of and self.random.random() < of

    def latency(self):
        return self.random.random() * (1.5 if self.chance(self._slowness) else 0.004)

    # ---- The run ----

    def _play(self):
        for name in self._hosts:
            self._start(name)
        self.outside.call_later(0.02, self._act)
        self.outside.call_later(self.random.random(), self._look)
        step, steps = self.timeline.step, 0
        # Faults are spaced by callbacks and not by time, so that they fall where the work is.
        while not self._ended and steps < STEPS_MAX:
            gap = int(self.random.expovariate(1 / self.random.choice([8, 60, 150]))) + 1
            for _ in range(gap):
                if not step() or self._ended:
                    return
            steps += gap
            if self._faults_left and self._calm_since is None:
                self._faults_left -= 1
                self._inject()

    def _act(self):
        if host := self._ready_host():
            self._acts_left -= 1
            closes = not self._acts_left and self.random.random() < 0.1
            act = self._load.close if closes else self._load.act
            host.call(act, self.random.choice(self._sessions))
            if self.chance(0.02):
                host.call(self._send_poison, f"{POISON}{self._acts_left}")
        if self._acts_left:
            self.outside.call_later(self.random.choice([0, 0.003, 0.02, 0.1, 0.5]), self._act)

    async def _send_poison(self, runtime, session_id):
        """With a budget, every attempt commits a charge for its time before it crashes."""
        budget = self.random.choice([None, {"seconds": 1e6}])
        session = runtime.session(session_id, agent=POISON, budget=budget)
        with suppress(TenureError):
            await session.send(self.random.choice([0, 0.1, 4]))

    def _look(self):
        """Plays the operator, calms the faults once they are spent, and sees the end."""
        now, store = self.timeline.now, self.reader.store
        summaries = [row for _, row, _ in store.sessions(DEFAULT_TENANT, SessionQuery(), 1000)]
        needs_help = any(row.pending or row.state == "PAUSED" for row in summaries)
        if needs_help and (host := self._ready_host()):
            host.call(self._load.operate)
        working = any(row.active or row.wake_at is not None for row in summaries)
        busy = needs_help or working or self._acts_left or self._unanswered()
        if self._calm_since is None:
            if not self._acts_left and (not self._faults_left or not busy or now > 20):
                self._calm_since = now
                self.skew = dict.fromkeys(self.skew, self._most_skew)
        else:
            settled = not busy and now > self._busy_at and all(map(_ready, self._hosts.values()))
            self._ended = settled or now > self._calm_since + SECONDS_TO_END
        self.outside.call_later(self.random.choice(_LOOK_SECONDS), self._look)

    def _unanswered(self):
        hosts = [host for host in self._hosts.values() if host]
        return [task for host in hosts for task in host.calls if not task.done()]

    def _judge(self):
        violations = check(self.reader, self.recorder.notes)
        if not self._ended:
            violations.append(Violation("all work ends", "", "The run never came to rest."))
        # With real threads a fence can fall just after the last check, so only here is this wrong.
        for note in self.recorder.notes:
            if note["saw"] == "late":
                detail = f"Effect {note['what']!r} started after its agent had ended."
                violations.append(Violation("a fence holds", note["session"], detail))
        for task in self._unanswered():
            violations.append(Violation("all work ends", "", f"A call hangs in {_where(task)}."))
        # The agent's own tasks raise as scripted, and a kill may come before it hears of that.
        failed = [
            t for t in self.timeline.failures() if not (_is_the_agents(t) or _is_a_callers(t))
        ]
        for error in self.timeline.errors + [task.exception() for task in failed]:
            text = error if isinstance(error, str) else "".join(traceback.format_exception(error))
            violations.append(Violation("nothing crashes by itself", "", text))
        return violations

    def _logged(self, event, **fields):
        error = fields.pop("exc_info", None)
        if error and not isinstance(error, _Injected):
            self.timeline.errors.append(error)
        self.tell(f"log {event} {fields}")

    def tell(self, what):
        self.trace.append((self.timeline.now, what))

    # ---- Hosts ----

    def _ready_host(self):
        ready = [host for host in self._hosts.values() if _ready(host)]
        return self.random.choice(ready) if ready else None

    def _start(self, name):
        async def start():
            try:
                await host.start()
            except DependencyUnavailable:
                self.kill(host)

        host = self._hosts[name] = Process(self, name)
        self.tell(f"start {name} as {host.id}")
        host.loop.create_task(start())

    def kill(self, host):
        host.loop.killed = True
        if self._hosts[host.name] is host:
            self._hosts[host.name] = None
            self._later(self.random.choice([0, 0.01, 0.5, 2 * LEASE_TTL]), self._start, host.name)
        # Behind a pooler nothing tells that it died, and its lease has to run out.
        if self.random.random() < 0.7:
            self._later(self.random.random(), self.database.leases.leave, host.id)

    def _later(self, delay, fn, *args):
        self._busy_at = max(self._busy_at, self.timeline.now + delay)
        self.outside.call_later(delay, fn, *args)

    # ---- Faults ----

    def _inject(self):
        random = self.random
        hosts = [host for host in self._hosts.values() if host and host.system]
        if not hosts:
            self._faults_left += 1
            return
        host = random.choice(hosts)
        faults = _CLUSTER_FAULTS if self.clustered else _FAULTS
        [fault] = random.choices(list(faults), list(faults.values()))
        seconds = random.choice([0.1, LEASE_TTL, 1.5 * LEASE_TTL])
        self.faults[fault] += 1
        self.faults["during recovery"] += host.runtime is None
        self.tell(f"{fault} {host.name} ({seconds} s)")
        if fault in ("kill actor", "crash actor"):
            host.scheduler.soon(self._end_actor, host, fault == "crash actor")
        elif fault == "kill host":
            self.kill(host)
        elif fault == "stop host" and _ready(host):
            host.stopping = True
            host.loop.create_task(host.system.stop()).add_done_callback(lambda _: self.kill(host))
        elif fault == "step clock":
            self.skew[host.name] += random.choice([-3600, -1, 1, 3600])
            self._most_skew = max(self._most_skew, self.skew[host.name])
        elif fault == "freeze host":
            host.loop.freeze()
            self._later(seconds, host.loop.thaw)
        elif fault == "cut off host":
            host.cut_off_until = self.timeline.now + seconds
            self._later(seconds, lambda: None)
        elif fault == "lock session":
            self.locked[random.choice(self._sessions)] = self.timeline.now + 3 * seconds
            self._later(3 * seconds, lambda: None)
        if self.clustered and fault in ("freeze host", "cut off host") and seconds > 1:
            # Others are called once its lease is out, and then it is called as if nothing had been.
            session = random.choice(self._sessions)
            self._later(seconds - 0.05, self._call, session, lambda each: each is not host)
            self._later(seconds, self._call, session, lambda each: each is host)

    def _call(self, session, wanted):
        if hosts := [host for host in self._hosts.values() if _ready(host) and wanted(host)]:
            self.random.choice(hosts).call(self._load.act, session)

    def _end_actor(self, host, crash):
        paths = [node.path for node in walk(host.system.tree.describe())]
        path = self.random.choices(paths, [1 + 3 * (path.count("/") > 2) for path in paths])[0]
        self.tell(f"  at {path}")
        if crash and path != "/":
            if actor := host.system.tree.root._find(path[1:]).actor:
                actor.exit(_Injected())
        else:
            host.system.tree.kill(path)


def _ready(host):
    return bool(host and host.runtime and not host.stopping)


def _is_a_callers(task):
    """A command that needs a read makes it in a task, whose refusal goes to the caller."""
    is_read = task.get_coro().__qualname__ == "LocalService._prepared_command"
    return is_read and isinstance(task.exception(), TenureError)


def _is_the_agents(task):
    code = task.get_coro().cr_code
    return "_ScriptLines" in code.co_qualname or "/testing/programs/" in code.co_filename


def _where(task):
    names, coroutine = [], task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        names.append(f"{frame.f_code.co_name}:{frame.f_lineno}")
        coroutine = coroutine.cr_await
    return " > ".join(names)
