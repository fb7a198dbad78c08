"""A supervisor: starts its children in order, restarts them by rule, and stops them in reverse."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from heapq import nlargest
from random import Random
from typing import NamedTuple

from tenure import logs
from tenure.ports.runtime import Cancellable, Scheduler
from tenure.supervision.actor import Actor, Killed, Node, Ref, actor_of, monitor


class Strategy(StrEnum):
    """Who restarts with a child: no one, all its siblings, or those that start after it."""

    ONE_FOR_ONE = "one_for_one"
    ONE_FOR_ALL = "one_for_all"
    REST_FOR_ONE = "rest_for_one"


class Restart(StrEnum):
    """When a child is started again: always, only after a failure, or never."""

    PERMANENT = "permanent"
    TRANSIENT = "transient"
    TEMPORARY = "temporary"


class Child(NamedTuple):
    """A child specification: how a supervisor starts one actor, and when it does so again."""

    name: str
    start: Callable[[BaseException | None], Ref]
    """Calls an actor's `start`, given what the incarnation before died of."""
    restart: Restart = Restart.PERMANENT


class Intensity(NamedTuple):
    """The restart intensity: more than `crashes` within `period` seconds end the supervisor.

    With `per_child`, nothing escalates: a child that keeps crashing only waits longer each time.
    """

    crashes: int = 10
    period: float = 10.0
    per_child: bool = False
    first_delay: float = 0.01
    longest_delay: float = 5.0


class Escalated(Exception):
    """A supervisor's children crashed more often than it tolerates."""


def backoff(failures: int, first: float, longest: float, randomness: Random) -> float:
    """A delay that doubles with each failure, with jitter so that retries do not come together."""
    return min(longest, first * 2.0 ** min(failures, 32)) * (1 + randomness.random()) / 2


@dataclass(slots=True, eq=False)
class _Slot:
    """What a supervisor knows of one child, across its incarnations."""

    child: Child
    actor: Actor | None = None
    started_at: float = 0.0
    restarts: int = 0
    streak: int = 0
    cause: BaseException | None = None
    last_error: str | None = None
    due: bool = False
    """It is down, and is to be started again."""


@dataclass(slots=True)
class _Stopping:
    """A shutdown under way: who is yet to be asked, and how many were asked and still run."""

    unasked: list[_Slot] = field(default_factory=list)
    asked: int = 0


class Supervisor(Actor):
    """An actor that owns others. `children` is called as it starts, and `add` starts more.

    As in OTP, starting and killing a child take effect at once, ahead of any mailbox.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        randomness: Random,
        children: Callable[[], Iterable[Child]],
        strategy: Strategy = Strategy.ONE_FOR_ONE,
        intensity: Intensity = Intensity(),  # noqa: B008 - it is immutable
    ) -> None:
        super().__init__(scheduler)
        self._randomness, self._children = randomness, children
        self.strategy, self._intensity = strategy, intensity
        self._slots: dict[str, _Slot] = {}
        self._crashes: deque[float] = deque()
        self._group_restart: Cancellable | None = None
        self._stopping: _Stopping | None = None
        self.on_restart: Callable[[str, BaseException], None] = lambda path, cause: None
        """Told of each restart at any depth below this, with the path from here and the cause."""

    def on_start(self) -> None:
        for child in list(self._children()):
            self.add(child)

    def on_stop(self) -> None:
        for slot in reversed(list(self._slots.values())):
            self._terminate(slot, "Its supervisor ended.")

    def add(self, child: Child) -> None:
        """Starts a child, unless one of its name is already there."""
        if self.alive and not self._stopping and child.name not in self._slots:
            slot = self._slots[child.name] = _Slot(child)
            self._launch(slot)

    def child(self, name: str) -> Actor | None:
        slot = self._slots.get(name)
        return slot.actor if slot else None

    def shut_down(self) -> None:
        if not self._stopping:
            self._stopping = _Stopping(list(self._slots.values()))
            self.tell(self._stop_next)

    def kill(self, path: str, incarnation: str | None = None) -> bool:
        """Ends the actor at a path below this one, if it is that `incarnation` or none is named.

        Returns whether there is such an actor.
        """
        found = self._find(path)
        if incarnation and not (found and found.actor and found.actor.incarnation == incarnation):
            return False
        if found and found.actor:
            found.actor.exit(Killed("It was killed by an operator."))
        return found is not None

    def nodes(self, prefix: str, limit: int | None, toward: str | None) -> list[Node]:
        """If not all fit, those that are down or have restarted are the ones shown."""
        if toward is not None:
            rest = toward.removeprefix(f"{prefix}/")
            slot = self._slots.get(rest) or self._slots.get(rest.partition("/")[0])
            return [self._node(slot, prefix, limit, toward)] if slot and rest != toward else []
        slots = list(self._slots.values())
        if limit is not None and len(slots) > limit:
            slots = nlargest(limit, slots, key=lambda slot: (slot.actor is None, slot.restarts))
        return [self._node(slot, prefix, limit, None) for slot in slots]

    def count(self) -> int:
        return len(self._slots)

    # ---- Restarting ----

    def _exited(self, slot: _Slot, actor: Actor | None, cause: BaseException | None) -> None:
        if slot.actor is not actor:
            return None  # This supervisor ended it.
        slot.actor, slot.cause = None, cause
        if cause:
            slot.last_error = logs.redact(f"{type(cause).__name__}: {cause}")
        if self._stopping:
            self._stopping.asked -= slot not in self._stopping.unasked
            return self.tell(self._stop_next)
        restart = slot.child.restart
        if restart is Restart.TEMPORARY or (restart is Restart.TRANSIENT and cause is None):
            del self._slots[slot.child.name]
            return None
        delay = 0.0
        if not isinstance(cause, Killed):
            logs.error("actor.crashed", actor=slot.child.name, exc_info=cause)
            if self._too_many_crashes():
                return self.exit(Escalated(f"{slot.child.name} kept ending: {slot.last_error}"))
            delay = self._delay(slot)
        return self._restart_after(delay, slot)

    def _restart_after(self, delay: float, failed: _Slot) -> None:
        failed.due = True
        if self.strategy is Strategy.ONE_FOR_ONE:
            self.after(delay, partial(self._start_due, [failed]))
            return
        slots = list(self._slots.values())
        first = 0 if self.strategy is Strategy.ONE_FOR_ALL else slots.index(failed)
        for slot in reversed(slots[first:]):
            self._terminate(slot, f"Its sibling {failed.child.name} ended.")
            slot.due = True
            if slot.child.restart is Restart.TEMPORARY:
                del self._slots[slot.child.name]
        # One timer for all that are down, so that they come back in order.
        if self._group_restart:
            self._group_restart.cancel()
        self._group_restart = self.after(delay, lambda: self._start_due([*self._slots.values()]))

    def _start_due(self, slots: list[_Slot]) -> None:
        for slot in slots:
            if slot.due and self.alive and not self._stopping:
                slot.restarts += 1
                self._launch(slot)
                if slot.due:
                    return  # It died as it started, and has set the next restart going.

    def _too_many_crashes(self) -> bool:
        if self._intensity.per_child:
            return False
        now = self.scheduler.monotonic()
        self._crashes.append(now)
        while self._crashes[0] < now - self._intensity.period:
            self._crashes.popleft()
        return len(self._crashes) > self._intensity.crashes

    def _delay(self, slot: _Slot) -> float:
        intensity = self._intensity
        settled = self.scheduler.monotonic() - slot.started_at > intensity.period
        slot.streak = 1 if settled else slot.streak + 1
        first, longest = intensity.first_delay, intensity.longest_delay
        return backoff(slot.streak - 1, first, longest, self._randomness)

    def _launch(self, slot: _Slot) -> None:
        slot.due, slot.started_at = False, self.scheduler.monotonic()
        try:
            if slot.cause:
                self.on_restart(slot.child.name, slot.cause)
            ref = slot.child.start(slot.cause)
        except Exception as error:
            self._exited(slot, None, error)
        else:
            slot.actor = actor_of(ref)
            if isinstance(slot.actor, Supervisor):
                slot.actor.on_restart = partial(self._restarted_below, slot.child.name)
            monitor(ref, partial(self._exited, slot, slot.actor))

    def _restarted_below(self, name: str, path: str, cause: BaseException) -> None:
        self.on_restart(f"{name}/{path}", cause)

    def _terminate(self, slot: _Slot, why: str) -> None:
        actor, slot.actor = slot.actor, None
        if actor:
            slot.cause = Killed(why)
            actor.exit(slot.cause)

    # ---- Stopping ----

    def _stop_next(self) -> None:
        """Children that are counted apart do not depend on each other, and stop together."""
        stopping = self._stopping
        assert stopping
        while stopping.unasked and (not stopping.asked or self._intensity.per_child):
            if actor := stopping.unasked.pop().actor:
                stopping.asked += 1
                actor.actor_ref.stop(block=False)
        if not stopping.asked:
            self.exit()

    # ---- The tree ----

    def _find(self, path: str) -> _Slot | None:
        """A leaf's name may itself hold slashes."""
        if path in self._slots:
            return self._slots[path]
        name, _, rest = path.partition("/")
        below = self.child(name)
        return below._find(rest) if isinstance(below, Supervisor) else None

    def _node(self, slot: _Slot, prefix: str, limit: int | None, toward: str | None) -> Node:
        path, actor = f"{prefix}/{slot.child.name}", slot.actor
        if actor is None:
            status = "stopped" if self._stopping else "restarting"
            return Node(path, status, slot.restarts, last_error=slot.last_error)
        node = describe(actor, path, limit, toward)
        node.restarts, node.last_error = slot.restarts, slot.last_error
        node.uptime = self.scheduler.monotonic() - slot.started_at
        if self._stopping:
            node.status = "stopping"
        return node


def supervisor_of(ref: Ref) -> Supervisor | None:
    """The supervisor behind a reference, while it lives."""
    actor = actor_of(ref)
    return actor if isinstance(actor, Supervisor) else None


def describe(actor: Actor, path: str, limit: int | None = None, toward: str | None = None) -> Node:
    """The tree below an actor, with at most `limit` children to a branch.

    With `toward`, it has only the actors on the way to that path.
    """
    node = Node(path, "running", mailbox=actor.backlog(), detail=actor.detail())
    node.incarnation = actor.incarnation
    if isinstance(actor, Supervisor):
        node.strategy = actor.strategy.value
        node.children = actor.nodes(path.rstrip("/"), limit, toward)
        node.hidden = actor.count() - len(node.children)
    return node


def walk(node: Node) -> Iterator[Node]:
    """A node and all below it, parents first."""
    yield node
    for child in node.children:
        yield from walk(child)
