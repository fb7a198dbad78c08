"""The host's end of the port to one worker: the attempts and the effects that the worker has."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tenure.kernel import commands as c
from tenure.kernel.events import Json, Payload, SessionKey
from tenure.kernel.model import Call
from tenure.kernel.transaction import AttemptSpec, Directive
from tenure.turn.port import AttemptId, CheckRun, HostPort, RunEnded, UseLimit
from tenure.workers import wire
from tenure.workers.link import Link


@dataclass(slots=True)
class _Run:
    """A run of an effect, from its `Begin` to its `RunEnded`."""

    sender: AttemptId
    call: str
    allowed: bool = False
    """Its check has passed. Until then, its function is sure not to have started."""
    stuck: bool = False


@dataclass(slots=True)
class _Fenced:
    """An attempt whose code has yet to stop."""

    sender: AttemptId
    time_is_up: bool
    """Its turn has used up `cancel_timeout`, so its effects must stop too."""
    stuck: bool = False


class RemoteAttempts:
    """Passes messages between sessions and one worker, and knows what its loss would cut off.

    `release` is told when the code of a session's fenced attempt has stopped.
    """

    def __init__(self, link: Link, host: HostPort, release: Callable[[SessionKey], None]) -> None:
        self._link, self._host, self._release = link, host, release
        self.in_memory: dict[SessionKey, AttemptId] = {}
        self.running: set[SessionKey] = set()
        """The sessions whose attempts are not suspended."""
        self.fenced: dict[SessionKey, _Fenced] = {}
        self.runs: dict[tuple[SessionKey, str], _Run] = {}
        self._kept_shares: dict[tuple[AttemptId, int], UseLimit] = {}
        """The shares of limits that threads hold, which their attempts' end does not free."""
        self.started = 0
        self.may_act = True
        """Whether an effect may still start."""
        self._moving = self._lost = False

    @property
    def is_empty(self) -> bool:
        """Whether nothing is left but code that is stuck."""
        unwinding = any(not each.stuck for each in self.fenced.values())
        return not (self.in_memory or unwinding or self._in_effects())

    def _in_effects(self) -> set[AttemptId]:
        return {run.sender for run in self.runs.values() if not run.stuck}

    # ---- From sessions ----

    def start(self, spec: AttemptSpec, lease: int | None, traceparent: str | None) -> None:
        key = spec.key
        self.in_memory[key] = AttemptId(key, spec.root, spec.turn, spec.attempt)
        self.running.add(key)
        self.started += 1
        params = {"spec": wire.pack_spec(spec), "lease": lease, "traceparent": traceparent}
        self._link.send("attempt.start", params)

    def direct(self, key: SessionKey, directive: Directive) -> None:
        self._link.send("attempt.direct", {"key": key, "directive": wire.pack_directive(directive)})
        if directive.verb == "resume":
            self.running.add(key)
        elif directive.verb == "fence" and not self._lost:
            self.fenced[key] = _Fenced(self.in_memory[key], bool(directive.cancelled))

    def changed(self, key: SessionKey, call: Call) -> None:
        self._link.send("attempt.changed", {"key": key, "call": wire.pack_call(call)})

    def forget(self, key: SessionKey) -> None:
        self._link.send("attempt.forget", {"key": key})
        del self.in_memory[key]
        self.running.discard(key)

    # ---- From the worker ----

    def pass_on(self, id: int | None, attempt: Json, messages: list[Payload]) -> None:
        sender, taken = wire.unpack_attempt(attempt), [*map(wire.unpack_message, messages)]
        last, key = taken[-1], sender.key
        kind = type(last)
        if kind is CheckRun:
            run = self.runs[key, last.run]
            run.allowed = self.may_act and self.in_memory.get(key) == sender
            return self._link.answer(id, run.allowed)
        if kind is c.Begin and last.run:
            self.runs[key, last.run] = _Run(sender, last.spec.call)
        elif kind is RunEnded:
            self.runs.pop((key, last.run), None)
        elif kind is UseLimit and last.verb == "keep" and not last.run:
            self._kept_shares[sender, last.share] = last
        elif kind is UseLimit and last.verb == "return":
            self._kept_shares.pop((sender, last.share), None)
        self._host.send(sender, taken, None if id is None else partial(self._reply, id, kind))
        if kind is c.Suspend and self.in_memory.get(key) == sender:
            self.running.discard(key)
            if self._moving:
                self._evict(sender)
        return None

    def _reply(self, id: int, kind: type, value: Any, error: BaseException | None) -> None:
        self._link.answer(id, wire.pack_reply(kind, value), error)

    def unwinding(self, sender: AttemptId) -> _Fenced | None:
        fenced = self.fenced.get(sender.key)
        return fenced if fenced and fenced.sender == sender else None

    def gone(self, sender: AttemptId) -> None:
        if self.unwinding(sender):
            del self.fenced[sender.key]
            self._release(sender.key)

    def give_up_on(self, sender: AttemptId, run: str | None) -> bool:
        """Stops waiting for an attempt's code, or one run. Says whether its turn's time is up."""
        fenced = None if run else self.unwinding(sender)
        if fenced:
            fenced.stuck = True
        time_is_up = bool(fenced and fenced.time_is_up)
        for (_, id), each in self.runs.items():
            each.stuck |= each.sender == sender and (time_is_up or id == run)
        return time_is_up

    # ---- Emptying the worker ----

    def move_all(self) -> None:
        """Has each attempt leave at its next safe point. A suspended one is at one already."""
        self._moving = True
        for key, sender in list(self.in_memory.items()):
            if key in self.running:
                self.direct(key, Directive("move"))
            else:
                self._evict(sender)

    def evict_all_but_effects(self) -> None:
        in_effects = self._in_effects()
        for sender in [each for each in self.in_memory.values() if each not in in_effects]:
            self._evict(sender)

    def evict_waiting(self) -> None:
        for sender in [each for key, each in self.in_memory.items() if key not in self.running]:
            self._evict(sender)

    def _evict(self, sender: AttemptId) -> None:
        self._host.send(sender, [c.Evict(sender.attempt)])

    def lose(self, *, blame: bool, may_still_land: bool) -> None:
        """Tells each session what it has lost with the worker."""
        lost: dict[AttemptId, list[str]] = {sender: [] for sender in self.in_memory.values()}
        for (_, id), run in self.runs.items():
            lost.setdefault(run.sender, []).append(id)
            if not run.allowed:
                self._host.send(run.sender, [c.EffectEnded(run.call, id, "unstarted", {})])
        for sender, runs in lost.items():
            loss = c.Lost(sender.attempt, frozenset(runs), blame, may_still_land)
            self._host.send(sender, [loss], partial(self._end_runs, sender, runs))
        for (sender, _), kept in self._kept_shares.items():
            self._host.send(sender, [kept._replace(verb="return")])
        fenced, self.fenced, self.runs, self._lost = self.fenced, {}, {}, True
        for key in fenced:
            self._release(key)

    def _end_runs(self, sender: AttemptId, runs: list[str], *_: object) -> None:
        """Only once the loss is committed, or a session that restarts would guess at it."""
        for run in runs:
            self._host.send(sender, [RunEnded(run)])
