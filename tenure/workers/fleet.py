"""Keeps a host's workers running: starts them, replaces them, reloads them and stops them.

Each number has one worker at a time, which `/workers/<n>` supervises. One that is on its way out
gives its number up at once, and is shown as `/workers/<n>.<pid>` until it has gone. One that a
reload is starting is shown as `/workers/<n>.next`.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

from tenure import logs
from tenure.actors.registry import ignore
from tenure.actors.wiring import Limits
from tenure.bridge import Reply, on_scheduler
from tenure.kernel.errors import CannotStart, DependencyUnavailable, RateLimited, TenureError
from tenure.kernel.events import Payload, SessionKey
from tenure.ports.runtime import Done, Scheduler
from tenure.supervision.actor import Actor, Killed, Ref
from tenure.supervision.supervisor import Child, Intensity, Restart, Supervisor, supervisor_of
from tenure.turn.port import HostPort
from tenure.workers.process import END_SECONDS, WorkerProcess
from tenure.workers.worker import Worker

QUARANTINE = "quarantine"
"""The extra worker on which turns in quarantine run, so that they crash no other."""
OLD_SETS_MAX = 8
"""A reload is refused while this many old workers for each number are still running."""

_QUARANTINE_IDLE_SECONDS = 5.0
_CLOSE_SECONDS = 5.0
_SUPERSEDE_SECONDS = 3.0
"""How long a reload waits for the one before it, whose app may hang as it opens."""
_RESTARTS = Intensity(per_child=True, first_delay=0.05)
_STOPPED = "The runtime has stopped.", "Start it again."


class Fleet:
    """All of a host's workers. But for its coroutines, use it on the scheduler."""

    def __init__(
        self,
        scheduler: Scheduler,
        randomness: Random,
        limits: Limits,
        *,
        spawn: Callable[[str], WorkerProcess],
        launch: Callable[[], Payload],
        host: HostPort,
        requests: dict[str, Callable[..., None]],
        features_off: Callable[[], dict[str, str]],
        on_app: Callable[[Payload, list[str]], None],
        on_tool_calls: Callable[[Worker, Payload], None],
        on_room: Callable[[], None],
        release: Callable[[SessionKey], None],
    ) -> None:
        """`launch` gives the parameters of `initialize`, at the start and at each reload.

        `on_app` is told what the newest workers have loaded, and the versions that can be run,
        whenever either changes. `on_room` is told that a worker may take what none could before.
        The other hooks are for each `Worker`.
        """
        self.scheduler, self._randomness, self.limits = scheduler, randomness, limits
        self._spawn, self._new_launch = spawn, launch
        self._on_app, self._on_room = on_app, on_room
        self.host, self.requests, self.features_off = host, requests, features_off
        self.on_tool_calls, self.release = on_tool_calls, release
        self._launch: Payload = {}
        self._fresh_launch: Payload = {}
        self._names = [str(number + 1) for number in range(limits.workers)]
        self.workers: list[Worker] = []
        """Every one that is not gone."""
        self.slots: dict[str, Worker] = {}
        self.app: Payload = {}
        """What the newest workers have loaded."""
        self._announced: tuple[Payload, list[str]] | None = None
        self._apart: Worker | None = None
        self._failed_at: dict[str, float] = {}
        """When each name's worker could not start, unless one has started since."""
        self._supervisor: Supervisor | None = None
        self._actors: dict[str | Worker, Actor] = {}
        self._fresh: list[Worker] = []
        self._reloads: list[list[Done]] = []
        """Who waits for the reload that is under way, and for the one after it."""
        self._closing, self._all_gone = False, True
        self._emptied: Done = ignore

    # ---- Starting and reloading ----

    async def start(self) -> str:
        """As `reload`, from any loop. An error says that the old workers stay, if there are any."""
        self.scheduler.soon(self.reload, reply := Reply())
        try:
            return str(await reply.future)
        except CannotStart as error:
            if not self.app:
                raise
            stay = f"The new workers could not start, so the old ones stay. {error.message}"
            raise CannotStart(stay, error.suggestion) from None

    def reload(self, done: Done) -> None:
        """Starts a new worker for each number, and switches to them once all are ready.

        `done` is given their version.
        """
        if len(self._reloads) < 2:  # The code may have changed since the last reload read it.
            self._reloads.append([])
            if len(self._reloads) == 2:
                self.scheduler.later(_SUPERSEDE_SECONDS, self._supersede, self._reloads[0])
        self._reloads[-1].append(done)
        if len(self._reloads) == 1:
            self._start_fresh()

    def _supersede(self, waiting: list[Done]) -> None:
        """Gives up a reload that is still under way. Its callers get the next one's outcome."""
        if self._reloads and self._reloads[0] is waiting:
            self._reloads[1] += waiting
            waiting.clear()
            self._reloaded(Killed("A later reload has taken its place."))

    def _start_fresh(self) -> None:
        try:
            if self._closing:
                raise DependencyUnavailable(*_STOPPED)
            if len(self.workers) > (OLD_SETS_MAX + 1) * len(self._names):
                raise RateLimited(
                    "The workers of earlier reloads are still running.",
                    "Wait for their effects to end, or end them with `tenure kill`.",
                )
            self._fresh_launch = self._new_launch()
            for name in self._names:
                self._fresh.append(worker := self._start(name, self._fresh_launch))
                self._show_apart(worker, f"{name}.next")
        except TenureError as error:
            self._reloaded(error)

    def _start(self, name: str, launch: Payload) -> Worker:
        try:
            process = self._spawn(name)
        except OSError as error:
            hint = "Check the limits on processes, memory and open files."
            raise CannotStart(f"A worker cannot be started: {error}.", hint) from None
        self.workers.append(worker := Worker(name, self, process, launch))
        return worker

    def _reloaded(self, error: BaseException | None) -> None:
        fresh, self._fresh = self._fresh, []
        for worker in fresh:
            self._exit(worker, None)
        if error:
            for worker in fresh:
                worker.stop(_CLOSE_SECONDS)
        else:
            self._switch(fresh)
        waiting = self._reloads.pop(0)
        for done in waiting:
            done(None if error else self.app["version"], error)
        if self._reloads:
            self._start_fresh()

    def _switch(self, fresh: list[Worker]) -> None:
        old = [*self.slots.values(), *filter(None, [self._apart])]
        self.slots |= {worker.name: worker for worker in fresh}
        self._apart = None
        self.app, self._launch, self._failed_at = fresh[-1].app, self._fresh_launch, {}
        for worker in old:
            self._show_apart(worker)
            worker.drain()
        self._announce()
        self._on_room()

    def check(self) -> None:
        """The probe of the capability `workers`. Any thread may call it."""
        if all(name in self._failed_at for name in self._names):
            raise DependencyUnavailable("No worker can start.", "`tenure tree` says why.")

    # ---- For the pool ----

    def is_restarting(self, name: str) -> bool:
        """Whether a number has no worker to give turns to, but is likely to have one soon."""
        worker = self.slots.get(name)
        starting = worker is None or worker.status == "starting"
        return starting and name in self._names and name not in self._failed_at

    def quarantine(self) -> Worker | None:
        """The worker for turns in quarantine, which is started on demand. None if it will not."""
        failed_at = self._failed_at.get(QUARANTINE)
        retry = failed_at is None or self.scheduler.monotonic() - failed_at > _RESTARTS.period
        if self._apart is None and retry and not self._closing:
            try:
                self._apart = self._start(QUARANTINE, self._launch)
            except CannotStart:
                return None
            self._show_apart(self._apart, QUARANTINE)
            self._dismiss_if_idle(self._apart, None)
        return self._apart

    def _dismiss_if_idle(self, worker: Worker, started: int | None) -> None:
        attempts = worker.attempts
        if attempts.started == started and worker.status == "serving" and not attempts.running:
            worker.drain()
        if worker is self._apart:
            look = partial(self._dismiss_if_idle, worker, attempts.started)
            self.scheduler.later(_QUARANTINE_IDLE_SECONDS, look)

    # ---- For workers ----

    def welcome(self, worker: Worker) -> None:
        """A worker that restarts loads the code as it is on disk, and the others then follow."""
        if worker in self._fresh:
            if all(each.status == "serving" for each in self._fresh):
                self._reloaded(None)
            return
        self._failed_at.pop(worker.name, None)
        if worker.app["version"] != self.app["version"]:
            logs.warning("workers.code_changed", version=worker.app["version"])
            self.app = self.app if worker is self._apart else worker.app
            self.reload(log_reload)
        self.review(worker)

    def review(self, worker: Worker) -> None:
        if worker.status == "gone":
            self._bury(worker)
        elif worker.status != "serving" and worker in (self._apart, self.slots.get(worker.name)):
            self._replace(worker)
        if self.app:
            self._announce()
            self._on_room()

    def _replace(self, worker: Worker) -> None:
        """Frees the name of a worker that is leaving. One that has crashed keeps it until gone."""
        if worker.app["version"] is None:
            self._failed_at[worker.name] = self.scheduler.monotonic()
        if worker is self._apart:
            self._apart = None
        elif worker.status == "leaving":
            del self.slots[worker.name]
            self._show_apart(worker)
            self._exit(worker.name, Killed(str(worker.cause)))

    def _bury(self, worker: Worker) -> None:
        self.workers.remove(worker)
        self._all_gone &= worker.all_gone
        cause = worker.cause or DependencyUnavailable("The worker was stopped.")
        if worker in self._fresh:
            self._reloaded(cause)
        elif worker is self.slots.get(worker.name):
            del self.slots[worker.name]
            if not self._closing:
                self._exit(worker.name, cause)
        elif worker.name == QUARANTINE and worker.cause:
            logs.warning("worker.ended", worker=worker.name, cause=worker.cause)
        self._exit(worker, None)
        if self._closing and not self.workers:
            self._emptied(None, None)

    def _announce(self) -> None:
        old = (
            worker.app["version"]
            for worker in reversed(self.workers)
            if (worker.status == "draining" and worker.attempts.running)
            or (worker.status == "serving" and worker is self.slots.get(worker.name))
        )
        now = self.app, [*dict.fromkeys([self.app["version"], *old])]
        if now != self._announced and not self._closing:
            self._announced = now
            self._on_app(*now)

    # ---- The tree ----

    def describe(self) -> list[Payload]:
        return [{"name": worker.name, **worker.detail()} for worker in self.workers]

    def start_branch(self, cause: BaseException | None) -> Ref:
        def children() -> list[Child]:
            return [Child(name, partial(self._start_slot, name)) for name in self._names]

        ref = Supervisor.start(self.scheduler, self._randomness, children, intensity=_RESTARTS)
        self._supervisor = supervisor_of(ref)
        return ref

    def _start_slot(self, name: str, cause: BaseException | None) -> Ref:
        def end() -> None:
            if not self._closing and (worker := self.slots.pop(name, None)):
                worker.kill(None, blame=False)

        if name not in self.slots and not self._closing:
            try:
                self.slots[name] = self._start(name, self._launch)
            except CannotStart:
                self._failed_at[name] = self.scheduler.monotonic()
                self.scheduler.soon(self._on_room)
                raise
        return _WorkerActor.start(self.scheduler, self._actors, name, self.slots.get, end)

    def _show_apart(self, worker: Worker, name: str = "") -> None:
        is_fresh = worker in self._fresh

        def end() -> None:
            if not self._closing and is_fresh == (worker in self._fresh):
                worker.kill(None, blame=False)

        start = partial(_WorkerActor.start, self.scheduler, self._actors, worker, _same, end)
        if self._supervisor and worker not in self._actors:
            if not name or self._supervisor.child(name):
                name = f"{worker.name}.{worker.pid}"
            self._supervisor.add(Child(name, lambda cause: start(), Restart.TEMPORARY))

    def _exit(self, whose: str | Worker, cause: BaseException | None) -> None:
        if actor := self._actors.get(whose):
            actor.exit(cause)

    # ---- Stopping ----

    async def drain(self, seconds: float) -> None:
        """Lets the workers' effects finish and their fenced agents unwind."""

        def ask(workers: list[Worker], made: list[Reply]) -> None:
            for worker, reply in zip(workers, made, strict=True):
                worker.ask("worker.drain", {"seconds": seconds}, seconds + 0.7, reply)

        workers = await on_scheduler(self.scheduler, self._begin_stop)
        replies = [Reply() for _ in workers]
        self.scheduler.soon(ask, workers, replies)
        await asyncio.gather(*(reply.future for reply in replies), return_exceptions=True)

    async def close(self) -> bool:
        """Stops every worker, and says whether all their processes were seen gone."""

        def stop() -> None:
            self._begin_stop()
            self._emptied = emptied
            for worker in list(self.workers):
                worker.stop(_CLOSE_SECONDS)
            if not self.workers:
                emptied(None, None)

        emptied = Reply()
        self.scheduler.soon(stop)
        await asyncio.wait([emptied.future], timeout=_CLOSE_SECONDS + END_SECONDS)
        return self._all_gone and not self.workers

    def _begin_stop(self) -> list[Worker]:
        self._closing = True
        if self._reloads:
            self._reloaded(DependencyUnavailable(*_STOPPED))
        at_work = (each for each in self.workers if each.attempts.runs or not each.is_blocked)
        return [each for each in at_work if each.status not in ("starting", "stopping")]


def log_reload(version: str | None, error: BaseException | None) -> None:
    """A `Done` for a reload that has no caller to tell."""
    if error:
        logs.error("workers.reload_failed", error=error)


def _same(worker: Worker) -> Worker:
    return worker


class _WorkerActor(Actor):
    """A worker's node in the tree. Its end is the worker's, and the worker's is its own."""

    def __init__(
        self,
        scheduler: Scheduler,
        actors: dict[Any, Actor],
        whose: str | Worker,
        find: Callable[[Any], Worker | None],
        end: Callable[[], None],
    ) -> None:
        super().__init__(scheduler)
        self._actors, self._whose, self._find, self._end = actors, whose, find, end

    def on_start(self) -> None:
        self._actors[self._whose] = self

    def on_stop(self) -> None:
        del self._actors[self._whose]
        self._end()

    def detail(self) -> dict[str, Any]:
        worker = self._find(self._whose)
        return worker.detail() if worker else {}
