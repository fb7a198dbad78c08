"""One simulated host: a real `System`, on ports that are slow, fail and die by the seed's word."""

import asyncio
from collections import deque
from functools import partial
from types import CoroutineType

from tenure.actors.wiring import Cluster, Observer, Ports
from tenure.host.system import System
from tenure.kernel.errors import DependencyUnavailable
from tenure.ports.store import StoreDown
from tenure.testing import scripted
from tests.simulation.store import MemoryStore
from tests.support.systems import runtime_of

EPOCH = 1_700_000_000
LEASE_TTL = 2.0
POISON = "poison"


class Process:
    """It is also its own system's clock, ids and bus."""

    def __init__(self, world, name):
        self.world, self.name, self.loop = world, name, world.timeline.new_loop()
        self.id = self.new()
        self.system = self.runtime = None
        self.stopping = False
        self.cut_off_until = 0.0
        self.calls = []
        self.scheduler = _Scheduler(self)

    async def start(self):
        world = self.world
        workers = _Workers(self, self.loop)
        # A statement that has left for a database server lands even if its sender dies.
        writers = _Workers(self, world.outside) if world.clustered else workers
        leases = _Flaky(self, world.database.leases)
        cluster = Cluster(leases, self, workers, LEASE_TTL, self.name, world.spread)
        ports = Ports(
            store=_FlakyStore(self, MemoryStore(world.database)),
            blobs=_Flaky(self, world.blobs),
            clock=self,
            ids=self,
            randomness=world.random,
            scheduler=self.scheduler,
            writers=writers,
            readers=workers,
            threads=_Workers(self, self.loop, slow=0.3),
            cluster=cluster if world.clustered else None,
        )
        agents = scripted.agents(world.recorder, world.random, versions=1 if world.deploys else 2)
        world.counts["deploys"] += world.deploys and len(world.timeline.loops) > 1 + len(world.skew)
        observers = [
            Observer(on_failure=world.timeline.errors.append),
            world.recorder.observer(world.limits.cancel_timeout, self.loop.time),
            *world.observers(self),
        ]
        self.system = System(
            ports,
            {**agents, POISON: self._poison},
            world.rules,
            world.limits,
            observers=observers,
            host=self.id,
            app_version=self.id if world.deploys else None,
        )
        await self.system.start()
        self.runtime = runtime_of(self.system)

    async def _poison(self, turn):
        """An agent that takes down whichever host runs it, after the seconds in its input."""

        async def crash():
            await asyncio.sleep(turn.inputs[0])
            self.world.faults["poison turn"] += 1
            self.world.kill(self)

        await turn.step("crash", crash)

    def call(self, act, *args):
        """Runs `act(runtime, *args)` in this process, as a caller's connection would."""
        self.calls.append(self.loop.create_task(act(self.runtime, *args)))

    def now(self):
        return EPOCH + self.world.timeline.now + self.world.skew[self.name]

    def new(self):
        return f"{self.world.random.getrandbits(48):012x}"

    def listen(self, host, hear):
        self.world.ears[host] = self.loop, hear

    def send(self, host, message):
        world = self.world
        if world.timeline.now < self.cut_off_until:
            raise DependencyUnavailable("The bus is cut off.")
        loop, hear = world.ears[host]
        for _ in range(world.random.choice([0, 0, 2]) if world.chance(world.bus_trouble) else 1):
            loop.call_later(world.latency(), hear, message)

    def trouble(self):
        """Whether this call to the store fails."""
        world = self.world
        return world.timeline.now < self.cut_off_until or world.chance(world.store_trouble)


class _Scheduler:
    """As the real one, it runs work on the spot, unless another thread happens to hold it."""

    def __init__(self, process):
        self._loop, self._random = process.loop, process.world.random
        self._queue, self._taken = deque(), False
        self.monotonic = process.loop.time

    def soon(self, fn, /, *args):
        self._queue.append((fn, args))
        if not self._taken:
            self._taken = True
            if asyncio._get_running_loop() is self._loop:
                self._run()
            else:
                self._loop.call_soon(self._run)

    def defer(self, fn, /, *args):
        self._queue.append((fn, args))
        if not self._taken:
            self._taken = True
            self._loop.call_soon(self._run)

    def later(self, delay, fn, /, *args):
        timer = _Timer(fn, args)
        timer.handle = self._loop.call_later(delay, self.soon, timer.fire)
        return timer

    def _run(self):
        queue = self._queue
        try:
            while queue and self._random.random() < 0.8:
                fn, args = queue.popleft()
                fn(*args)
        finally:
            self._taken = bool(queue)
            if queue:
                self._loop.call_soon(self._run)


class _Timer:
    def __init__(self, fn, args):
        self._call = partial(fn, *args)

    def cancel(self):
        self._call = None
        self.handle.cancel()

    def fire(self):
        if self._call:
            self._call()


class _Workers:
    """Work is done at some later moment, and heard of at a later one still."""

    def __init__(self, process, doer, slow=0.0):
        self._process, self._doer, self._slow = process, doer, slow

    def submit(self, work, done):
        world = self._process.world
        delay = world.random.random() if world.random.random() < self._slow else world.latency()
        self._doer.call_later(delay, self._do, work, done)

    def _do(self, work, done):
        try:
            outcome = work(), None
        except Exception as error:
            outcome = None, error
        match outcome:
            case (CoroutineType() as coroutine, _), _:
                self._process.world.timeline.returned.append((coroutine, self._process.loop))
        self._process.loop.call_later(self._process.world.latency(), done, *outcome)


class _Flaky:
    def __init__(self, process, real):
        self._process, self._real = process, real

    def __getattr__(self, name):
        def call(*args):
            if self._process.trouble():
                raise StoreDown("It is down, as simulated.")
            return getattr(self._real, name)(*args)

        setattr(self, name, call)
        return call


class _FlakyStore(_Flaky):
    def append(self, appends):
        world = self._process.world
        if any(world.timeline.now < world.locked.get(each.key.id, 0) for each in appends):
            raise StoreDown("Another client holds a session's row.", busy=True)
        if not self._process.trouble():
            return self._commit(appends)
        fate = world.random.choice(["refused", "lost on the way", "answer lost", "late"])
        overdue = fate != "refused" and world.random.random() < 0.2
        world.faults[f"commit {fate}"] += 1
        if fate == "answer lost":
            self._commit(appends)
        elif fate == "late":
            doer = world.outside if world.clustered else self._process.loop
            doer.call_later(world.random.random(), self._commit, appends)
        raise StoreDown(f"The commit was {fate}.", maybe_written=fate != "refused", busy=overdue)

    def _commit(self, appends):
        world, written = self._process.world, self._real.append(appends)
        for append, taken in zip(appends, written, strict=True):
            if taken:
                epoch, _, owner, _ = append.head
                world.recorder.note("commit", append.key.id, epoch=epoch, owner=owner)
                world.tell(append)
        return written
