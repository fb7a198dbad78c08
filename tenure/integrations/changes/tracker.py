"""Finds which call made which edit, and records the edits with that call.

They travel in `turn.state`, which is recorded with a call whether it succeeds or fails, and are
taken out of it as the call returns.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from uuid import uuid4
from weakref import WeakSet

from tenure.integrations.changes.doubts import _Doubts
from tenure.integrations.changes.edits import Difference, Replayer
from tenure.integrations.changes.shapes import shapes_in, snapshot
from tenure.kernel.errors import Conflict, InvalidArgument
from tenure.kernel.events import Json, Payload
from tenure.turn.turn import Turn
from tenure.values.data import copy_of

PREFIX = "$changes:"
"""Begins the keys of `turn.state` that edits travel in."""

_CALLS_REMEMBERED = 10_000
_HAND_OFFS = {
    "to_thread",
    "AsyncIOBackend.run_sync_in_worker_thread",
    "run_in_executor",
    "wait_for",
    "wait",
}

_changed: OrderedDict[str, list[object]] = OrderedDict()
"""The containers that each run of a call changed in this process, until its turn ends.

One that outlives a replay, such as a global, must not be changed a second time.
"""

_trackers: WeakSet[Tracker] = WeakSet()
"""Those of the turns that are in memory."""
_trackers_lock = threading.Lock()

_enclosing: ContextVar[_TrackedCall | None] = ContextVar("tenure_tracked_call", default=None)


class _TrackedCall:
    """A recorded call from when it is made until it returns, whether it runs or is replayed."""

    def __init__(self, name: str, slot: str) -> None:
        self.name, self.key, self.parent = name, PREFIX + slot, _enclosing.get()
        self.edits: list[Payload] = []
        self.made: list[Payload] = []
        """The edits that its own function made, or may have made, in this attempt."""
        self.changed: list[object] = []
        self.problems: list[str] = []
        self.token: str | None = None
        """Names the edits that its function made in this attempt."""
        self.is_concurrent = False
        self.in_background = False
        """It waits for a thread or a task, which may change the data at any moment."""

    def is_within(self, other: _TrackedCall) -> bool:
        return self is other or (self.parent is not None and self.parent.is_within(other))


class Tracker:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._roots: dict[str, object] = {}
        self._seen, self._replayer = snapshot(self._roots), Replayer(self._roots)
        self._open: list[_TrackedCall] = []
        self._running: list[_TrackedCall] = []
        self._anyone = _TrackedCall("", "")
        """Has the edits that any running call may have made. The next to end records them."""
        self._tokens: list[str] = []
        self._tick = 0
        self._doubts = _Doubts()
        self._given: dict[int, object] = {}
        """By id. Each is held here, so that its id stays its own."""
        self._shared: set[int] = set()
        """The ids of the containers that another session was given too. They are not recorded."""

    def track(self, roots: dict[str, object]) -> None:
        for name, root in roots.items():
            if root is not None and self._roots.get(name) is not root:
                self._roots[name] = root
                shape = snapshot({name: root}).items[name]
                self._seen.items[name] = shape
                self._replayer.start.items[name] = shape
                self._claim({id(each.value): each.value for _, each in shapes_in(shape)})

    def _claim(self, given: dict[int, object]) -> None:
        with _trackers_lock:
            self._given |= given
            for other in _trackers:
                if other._turn.session_id != self._turn.session_id:
                    both = given.keys() & other._given.keys()
                    self._shared |= both
                    other._shared |= both
            _trackers.add(self)

    def forget(self) -> None:
        """The turn has ended, so no replay will come."""
        with _trackers_lock:
            _trackers.discard(self)
        for token in self._tokens:
            _changed.pop(token, None)

    @contextmanager
    def around(self, name: str, slot: str) -> Iterator[_TrackedCall]:
        """Goes around a recorded call. If that was on record, its edits are applied at the end."""
        call = _TrackedCall(name, slot)
        for other in self._open:
            if not call.is_within(other):
                call.is_concurrent = other.is_concurrent = True
        self._open.append(call)
        self._doubts.returned.pop(call.key, None)
        try:
            yield call
        except Exception:
            self._restore(call)
            raise
        else:
            self._restore(call)
        finally:
            self._open.remove(call)

    async def run(self, call: _TrackedCall, work: Callable[[], Awaitable[Json]]) -> Json:
        """Runs the call's function, inside the recorded call."""
        if not self._roots:
            return await work()
        self._catch_up()
        self._running.append(call)
        token = _enclosing.set(call)
        try:
            value = await _Stepped(self, call, work())
        except Exception:
            self._record(call)
            raise
        else:
            doubled = self._record(call)
        finally:
            self._running.remove(call)
            with suppress(ValueError):  # The collector closes a coroutine in another context.
                _enclosing.reset(token)
        if call.problems:
            raise InvalidArgument(
                f"{call.name!r} has run, but its change to {call.problems[0]}, cannot be recorded.",
                "Keep only data there: JSON values, dates, sets, dataclasses and models.",
            )
        if doubled:
            place = ".".join(map(str, doubled[0]["in"]))
            raise Conflict(
                f"{call.name!r} has run again, and its change in {place} may now count twice. "
                "Another tool ran beside it in a thread or a task, and either may have made it.",
                "Keep that data in turn.state, or change it only in the body of an async tool.",
            )
        return value

    def before_step(self, call: _TrackedCall) -> None:
        if not self._is_alone():
            self._catch_up()
        call.in_background = False

    def after_step(self, call: _TrackedCall, is_first: bool) -> None:
        if is_first or not self._is_alone() or call.key in self._doubts:
            edits = self._collect(call)
            if any(each.in_background and not call.is_within(each) for each in self._running):
                self._anyone.edits += (edit | {"of": call.key} for edit in edits)

    def _is_alone(self) -> bool:
        """Whether each running call is inside the one before."""
        return all(self._running[-1].is_within(call) for call in self._running)

    def _catch_up(self) -> None:
        """Credits what has changed while no call's own code was seen to run."""
        busy = [call for call in self._running if call.in_background]
        if not self._running:
            self._seen = snapshot(self._roots)  # It was the agent's own code, which replays.
        elif self._is_alone():
            last = self._running[-1]
            self._collect(last, unsure=not busy and last is not _enclosing.get())
        elif busy and all(busy[-1].is_within(call) for call in busy):
            self._collect(busy[-1])
        else:
            for edit in self._collect(self._anyone, unsure=not busy):
                edit["any"] = [call.key for call in busy]
                for call in busy:
                    call.made.append(edit)

    def _collect(self, call: _TrackedCall, *, unsure: bool = False) -> list[Payload]:
        """An `unsure` edit may be a hook's, which a replay makes again by itself."""
        old, self._seen = self._seen, snapshot(self._roots)
        found = Difference(old, self._seen, self._shared)
        marks = {"tick": self._next_tick()} | ({"unsure": True} if unsure else {})
        edits = [edit | marks for edit, _ in found.edits]
        call.edits += edits
        call.made += [] if unsure else edits
        call.changed += (container for _, container in found.edits)
        call.problems += found.problems
        return edits

    def _next_tick(self) -> int:
        """By the clock, so that a call that runs again shares no tick with one on record."""
        self._tick = max(self._tick + 1, time.time_ns() // 1000)
        return self._tick

    def _record(self, call: _TrackedCall) -> list[Payload]:
        """Returns the edits on record that the call may have made a second time."""
        self._collect(call)
        lacking, doubled = self._doubts.settle(call.key, call.made)
        if lacking:
            self._replayer.apply(lacking, [])
            self._collect(call)
        anyone, self._anyone = self._anyone, _TrackedCall("", "")
        call.problems += anyone.problems
        edits = [*call.edits, *(edit for edit in anyone.edits if edit.get("of") != call.key)]
        if call.is_concurrent:
            edits = [v | {"concurrent": True, "start": self._replayer.start_of(v)} for v in edits]
        if edits:
            call.token = uuid4().hex
            edits.sort(key=lambda edit: edit["tick"])
            self._turn.state[call.key] = {"token": call.token, "edits": edits}
            _changed[call.token] = [*{id(v): v for v in (*call.changed, *anyone.changed)}.values()]
            if len(_changed) > _CALLS_REMEMBERED:
                _changed.popitem(last=False)
        return doubled

    def _restore(self, call: _TrackedCall) -> None:
        is_recorded = self._turn._attempt.state and call.key in self._turn.state
        self._doubts.returned[call.key] = self._take_record(call) if is_recorded else []
        if lacking := self._doubts.lacking():
            self._replay(lacking, [])

    def _replay(self, edits: list[Payload], changed: list[object]) -> None:
        self._catch_up()
        self._replayer.apply(edits, changed)
        self._seen = snapshot(self._roots)

    def _take_record(self, call: _TrackedCall) -> list[Payload]:
        record = copy_of(self._turn.state[call.key])
        del self._turn.state[call.key]
        token, edits = record["token"], record["edits"]
        changed, is_replayed = _changed.get(token, []), token != call.token
        self._tokens.append(token)
        if is_replayed or self._replayer.early:
            self._doubts.read(replayed := edits if is_replayed else [])
            self._replay([edit for edit in replayed if "of" not in edit], changed)
            self._tick = max(self._tick, edits[-1]["tick"])
        if call.parent:
            # Replayed edits come after what the enclosing call has just done again.
            ticks = {edit["tick"]: self._next_tick() for edit in edits if is_replayed}
            call.parent.edits += (v | {"tick": ticks.get(v["tick"], v["tick"])} for v in edits)
            call.parent.changed += changed
        return list(edits)


class _Stepped:
    """Awaits some work, and tells the tracker each time that the work's own code runs."""

    def __init__(self, tracker: Tracker, call: _TrackedCall, work: Awaitable[Json]) -> None:
        self._tracker, self._call, self._work = tracker, call, work

    def __await__(self) -> Generator[Any, Any, Json]:
        tracker, call, steps = self._tracker, self._call, self._work.__await__()
        error: BaseException | None = None
        is_first = True
        while True:
            try:
                awaited = steps.throw(error) if error else steps.send(None)
            except StopIteration as end:
                return end.value
            call.in_background = _is_background(awaited, self._work)
            tracker.after_step(call, is_first)
            error, is_first = None, False
            try:
                yield awaited
            except GeneratorExit:
                steps.close()
                raise
            except BaseException as thrown:
                error = thrown
            tracker.before_step(call)


def _is_background(awaited: object, work: Any) -> bool:
    """Whether a suspended coroutine waits for a task or a thread, going by what it has called."""
    while code := getattr(work, "cr_code", None):
        if code.co_qualname in _HAND_OFFS:
            return True
        work = work.cr_await
    return isinstance(awaited, asyncio.Task) or hasattr(awaited, "_children")
