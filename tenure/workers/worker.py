"""The life of one worker, as its host directs it.

A worker is `starting` until it has opened the app, and then `serving`. After a reload it is
`draining`: its running turns go on, and it gets only turns of its own version. One that is
`leaving` has its turns move at their next safe point. It is then `stopping`, and is `gone` once its
processes are. Only then do its sessions learn what they have lost.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any, Literal, Protocol, TypedDict

from msgspec import convert

from tenure import logs
from tenure.actors.wiring import Limits
from tenure.kernel.errors import CannotStart, DependencyUnavailable, TenureError
from tenure.kernel.events import Json, Payload, SessionKey
from tenure.kernel.transaction import AttemptSpec, Directive
from tenure.ports.runtime import Done, Scheduler
from tenure.turn.port import AttemptId, HostPort
from tenure.workers import wire
from tenure.workers.attempts import RemoteAttempts
from tenure.workers.link import Link
from tenure.workers.process import WorkerProcess
from tenure.workers.serving import TICK

START_SECONDS = 120.0
LAST_SECONDS = 3.0
"""What code still gets once its turn has used up `cancel_timeout`."""
_UNRESPONSIVE_SECONDS = 0.7
_STACK_SECONDS, _DUMP_SECONDS = 1.0, 0.2


class _App(TypedDict):
    """What is relied on in a worker's answer to `initialize`."""

    version: str
    agents: list[str]
    memory: int


class _Pool(Protocol):
    scheduler: Scheduler
    limits: Limits
    host: HostPort
    requests: dict[str, Callable[..., None]]
    """What else a worker may ask, each a function of a `Done` and the parameters."""
    release: Callable[[SessionKey], None]
    """Is told when the code of a session's fenced attempt has stopped."""
    features_off: Callable[[], dict[str, str]]
    """Gives the features that a lost capability bars, each with that capability."""
    on_tool_calls: Callable[[Worker, Payload], None]

    def welcome(self, worker: Worker) -> None:
        """The worker has opened the app."""

    def review(self, worker: Worker) -> None:
        """The worker's status has changed, or it may take what it could not before."""


class Worker:
    """One worker process. Use it on the scheduler."""

    def __init__(self, name: str, pool: _Pool, process: WorkerProcess, launch: Payload) -> None:
        self.name, self._pool, self._process = name, pool, process
        self._scheduler = pool.scheduler
        self.link = Link(process.connection, lambda: self._scheduler.soon(self.link.flush))
        self.status: Literal["starting", "serving", "draining", "leaving", "stopping", "gone"]
        self.status = "starting"
        self.app: Payload = {"version": None, "agents": []}
        """What it has loaded: its answer to `initialize`."""
        self.report: Payload = {"busy": False, "memory": 0, "cpu": 0.0}
        """Its latest `worker.status`."""
        self.attempts = RemoteAttempts(self.link, pool.host, pool.release)
        self.tool_calls: Payload = {}
        self._features_off: dict[str, str] = {}
        self.cause: Exception | None = None
        """Why it is ending, unless it was only replaced."""
        self.all_gone = False
        self._silent = self._idle = 0.0
        self._deadline = self._scheduler.monotonic() + START_SECONDS
        self._has_stuck_code = self._crashed = False
        self._patient = False
        """It is only being replaced, and is waited for as long as it has effects."""
        self._blame = True
        """Whether its end counts as a crash of the turns that are still running."""
        self._blame_stragglers = False
        """The same, for when it is killed because they have not moved in time."""
        self.methods: dict[str, Callable[..., None]] = {
            "attempt.gone": lambda attempt: self.attempts.gone(wire.unpack_attempt(attempt)),
            "attempt.stuck": self._attempt_stuck,
            "worker.status": self._reported,
            "worker.leave": lambda: self.retire("It was sent SIGTERM."),
            "tools.running": partial(pool.on_tool_calls, self),
            "log": logs.relay,
        }
        threading.Thread(target=self._read, name="tenure-link", daemon=True).start()
        self.link.send("initialize", launch, self._initialized)
        self._timer = self._scheduler.later(TICK, self._tick)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def responsive(self) -> bool:
        return self._silent < _UNRESPONSIVE_SECONDS

    @property
    def is_blocked(self) -> bool:
        """It has been silent for so long that no more is to be expected of it."""
        return self._silent > LAST_SECONDS

    def detail(self) -> Payload:
        attempts = self.attempts
        return {
            "pid": self.pid or None,
            "phase": self.status,
            "version": self.app["version"],
            "memory": self.report["memory"],
            "turns": len(attempts.running),
            "waiting_turns": len(attempts.in_memory) - len(attempts.running),
            "effects": len(attempts.runs),
            "turns_started": attempts.started,
            "cpu_seconds": round(self.report["cpu"], 2),
            "blocked_seconds": None if self.responsive else round(self._silent, 1),
        }

    # ---- To the worker ----

    def start(self, spec: AttemptSpec, lease: int | None, traceparent: str | None) -> None:
        self._tell_features()
        self.attempts.start(spec, lease, traceparent)

    def direct(self, key: SessionKey, directive: Directive) -> None:
        """Checks on an attempt whose time is up, since a blocked loop cannot say it is stuck."""
        self.attempts.direct(key, directive)
        if directive.verb == "fence" and directive.cancelled:
            self._scheduler.later(LAST_SECONDS, self._check_gone, self.attempts.in_memory[key])

    def ask(self, method: str, params: Payload, seconds: float, done: Done) -> None:
        """A request that is answered with an error if the worker takes longer than `seconds`."""
        waiting = [done]

        def settle(value: Json, error: BaseException | None) -> None:
            if waiting:
                waiting.pop()(value, error)

        late = DependencyUnavailable(f"Worker {self.name} (pid {self.pid}) does not answer.")
        self._scheduler.later(0 if self.status == "gone" else seconds, settle, None, late)
        self.link.send(method, params, settle)

    def stack(self, key: SessionKey, done: Done) -> None:
        """A worker that cannot answer is made to dump its threads, which needs no GIL."""

        def answered(lines: list[str], error: BaseException | None) -> None:
            if error is None:
                return done(lines, None)
            self._process.ask_for_stacks()
            self._scheduler.later(_DUMP_SECONDS, dumped, error)
            return None

        def dumped(error: BaseException) -> None:
            lines = self._process.stacks()
            why = "These are all the turns that it is running." if lines else "It may be frozen."
            done([f"{error} {why}", *lines], None)

        self.ask("attempt.stack", {"key": key}, _STACK_SECONDS, answered)

    # ---- From the worker ----

    def _read(self) -> None:
        """The thread that reads the link, and then waits for the processes to go."""
        self._process.read_pid()
        try:
            for batch in self.link.batches():
                self._scheduler.soon(self._take, batch)
        except (ValueError, RecursionError) as error:
            self._scheduler.soon(self._broke_protocol, error)
        self._scheduler.soon(self._disconnected)
        self._scheduler.soon(self._ended, *self._process.wait())

    def _take(self, batch: list[Any]) -> None:
        try:
            for frame in batch:
                if frame.method == "attempt.send":
                    self.attempts.pass_on(frame.id, **frame.params)
                elif not frame.method:
                    self.link.settle(frame)
                elif method := self.methods.get(frame.method):
                    method(**frame.params)
                elif request := self._pool.requests.get(frame.method):
                    request(partial(self.link.answer, frame.id), **frame.params)
        except Exception as error:
            self._broke_protocol(error)

    def _broke_protocol(self, error: Exception) -> None:
        logs.error("worker.unreadable", worker=self.name, exc_info=error)
        self.kill(DependencyUnavailable(f"It sent what cannot be read: {type(error).__name__}."))

    def _initialized(self, app: Payload, error: BaseException | None) -> None:
        if self.status != "starting":
            return None
        if not error:
            convert(app, _App)
        limit = self._pool.limits.worker_memory_max
        if not error and limit and app["memory"] > limit:
            error = CannotStart(
                f"A worker needs {app['memory']:,} bytes to start, which is over the limit.",
                "Raise worker_memory_max.",
            )
        if isinstance(error, Exception):
            return self.kill(error)
        self.app, self.status, self._deadline, self._silent = app, "serving", inf, 0.0
        self.report["memory"] = app["memory"]
        return self._pool.welcome(self)

    def _tell_features(self) -> None:
        if (off := self._pool.features_off()) != self._features_off:
            self._features_off = off
            self.link.send("features.off", {"features": off})

    def _reported(self, blocked: float, busy: bool, cpu: float, memory: int) -> None:
        report = {"busy": busy, "cpu": float(cpu), "memory": int(memory)}
        was_responsive, self._silent, self.report = self.responsive, float(blocked), report
        limit = self._pool.limits.worker_memory_max
        if limit and report["memory"] > limit and self.attempts.started:
            self.retire(f"It used {report['memory']:,} bytes, over worker_memory_max.", blame=True)
        if self.responsive and not was_responsive:
            self._pool.review(self)

    def _attempt_stuck(self, attempt: Json, run: str | None = None) -> None:
        sender = wire.unpack_attempt(attempt)
        tenant, session = sender.key
        logs.warning("worker.stuck", worker=self.name, tenant=tenant, session=session)
        self._has_stuck_code = True
        if self.attempts.give_up_on(sender, run) or not self._patient:
            self.retire(f"Code of session {session!r} outlived cancel_timeout.")
        elif not run:  # Others' effects may keep this worker for long, and the turn need not wait.
            self.attempts.gone(sender)

    def _check_gone(self, sender: AttemptId) -> None:
        if (fenced := self.attempts.unwinding(sender)) and not fenced.stuck:
            self._attempt_stuck(sender)

    # ---- Ending ----

    def drain(self) -> None:
        """Lets its running turns end here, for up to `reload_timeout`."""
        if self.status == "starting":
            self.kill(None)
        elif self.status == "serving":
            self.status, self._patient, self._idle = "draining", True, 0.0
            self._deadline = self._scheduler.monotonic() + self._pool.limits.reload_timeout
            self._wind_down()

    def retire(self, reason: str, *, blame: bool = False) -> None:
        """Has its turns move. It is killed once they have, or after `shutdown_timeout`."""
        if self.status in ("serving", "draining", "leaving") and not self.cause:
            self.cause, self._patient = DependencyUnavailable(reason), False
            self._blame_stragglers = blame
            self._deadline = self._scheduler.monotonic() + self._pool.limits.shutdown_timeout
            logs.warning("worker.retiring", worker=self.name, pid=self.pid, reason=reason)
            self._leave()

    def stop(self, seconds: float) -> None:
        """Lets it close the app and exit. It is killed if that takes longer than `seconds`."""
        if self.status == "starting" or self._has_stuck_code or self.is_blocked:
            self.kill(None, blame=False)
        elif self.status not in ("stopping", "gone"):
            self.status, self._deadline = "stopping", self._scheduler.monotonic() + seconds
            self._blame = False
            self.link.send("worker.stop", {})
            self._pool.review(self)

    def kill(self, cause: Exception | None, *, blame: bool = True) -> None:
        self._process.kill()
        self.attempts.may_act = False
        if self.status not in ("stopping", "gone"):
            self.status, self.cause, self._blame = "stopping", cause or self.cause, blame
            self._pool.review(self)

    def _leave(self) -> None:
        if self.status != "leaving":
            self.status = "leaving"
            self._pool.review(self)
            self.attempts.move_all()

    def _tick(self) -> None:
        """Silence is counted in ticks and not in time, since it may be the host that was frozen."""
        self._timer = self._scheduler.later(TICK, self._tick)
        self._silent += TICK
        self._idle = 0.0 if self.attempts.running else self._idle + TICK
        overdue = self._scheduler.monotonic() > self._deadline
        if self.status == "starting":
            if overdue:
                slow = f"The worker did not open the app within {START_SECONDS:g} s."
                self.kill(CannotStart(slow, "See what the app does as it is imported."))
        elif self.status == "stopping":
            if overdue:
                self._process.kill()
        elif self._silent > (limit := self._pool.limits.worker_block_timeout):
            blocked = f"Its loop was blocked for longer than worker_block_timeout, {limit:g} s."
            self.kill(DependencyUnavailable(blocked))
        else:
            self._tell_features()
            self._wind_down(overdue)

    def _wind_down(self, overdue: bool = False) -> None:
        if self.status == "draining":
            if overdue:
                self._leave()
            elif not self.attempts.running:
                self._pool.review(self)
                self.attempts.evict_waiting()
                if self._idle > TICK:  # By now, no turn that was given its version is on its way.
                    self._leave()
        if self.status != "leaving":
            return
        if self.attempts.is_empty:
            self.stop(self._pool.limits.shutdown_timeout)
        elif self._patient:
            if overdue:
                self.attempts.evict_all_but_effects()
        elif overdue or (self._has_stuck_code and self.is_blocked):
            self.kill(None, blame=self._blame_stragglers)

    def _disconnected(self) -> None:
        if self.status != "stopping":
            self.status, self._crashed = "stopping", True
            self._pool.review(self)

    def _ended(self, status: int | None, all_gone: bool) -> None:
        self._timer.cancel()
        self._process.close()
        if self._crashed:
            self.cause = _crash(status, started=self.app["version"] is not None)
        self.status, self.all_gone = "gone", all_gone
        if not all_gone:
            logs.error("worker.not_gone", worker=self.name, pid=self.pid)
        self.link.close(DependencyUnavailable(f"Worker {self.name} has ended."))
        self._pool.on_tool_calls(self, {})
        self.attempts.lose(blame=self._blame, may_still_land=not all_gone)
        self._pool.review(self)


def _crash(status: int | None, *, started: bool) -> TenureError:
    how = "was lost" if status is None else f"exited with status {status}"
    with suppress(ValueError):
        how = f"died of {signal.Signals(-(status or 0)).name}"
    if started:
        return DependencyUnavailable(f"Its process {how}.")
    return CannotStart(f"The worker {how} as it started.", "The host's stderr may say why.")
