"""Finds which call made which edit, and records the edits with that call.

They travel in `turn.state`, which is recorded with a call whether it succeeds or fails, and are
taken out of it as the call returns.
"""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from uuid import uuid4

from tenure.integrations.changes.edits import Difference, Replayer
from tenure.integrations.changes.shapes import snapshot
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json, Payload
from tenure.turn.turn import Turn
from tenure.values.data import copy_of

PREFIX = "$changes:"
"""Begins the keys of `turn.state` that edits travel in."""

_CALLS_REMEMBERED = 10_000

_changed: OrderedDict[str, list[object]] = OrderedDict()
"""The containers that each run of a call changed in this process, until its turn ends.

One that outlives a replay, such as a global, must not be changed a second time.
"""

_running: ContextVar[_Run | None] = ContextVar("tenure_tracked_run", default=None)


class _Run:
    """One run of a call's function."""

    def __init__(self, name: str) -> None:
        self.name, self.parent = name, _running.get()
        self.edits: list[Payload] = []
        self.changed: list[object] = []
        self.problems: list[str] = []
        self.is_concurrent = False
        self.in_background = False
        """It waits for a thread or a task, which may change the data at any moment."""

    def is_within(self, other: _Run | None) -> bool:
        return self is other or (self.parent is not None and self.parent.is_within(other))

    def take(self, other: _Run) -> None:
        self.edits += other.edits
        self.changed += other.changed
        self.problems += other.problems


class Tracker:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._roots: dict[str, object] = {}
        self._seen, self._replayer = snapshot(self._roots), Replayer(self._roots)
        self._open: list[_Run] = []
        self._unsure = _Run("")
        """Edits that any open run may have made. The next to end records them."""
        self._own: set[str] = set()
        self._tokens: list[str] = []
        self._tick = 0

    def track(self, roots: dict[str, object]) -> None:
        for name, root in roots.items():
            if root is not None and self._roots.get(name) is not root:
                self._roots[name] = root
                self._seen.items[name] = snapshot({name: root}).items[name]

    def forget(self) -> None:
        """The turn has ended, so no replay will come."""
        for token in self._tokens:
            _changed.pop(token, None)

    async def run(self, name: str, slot: str, work: Callable[[], Awaitable[Json]]) -> Json:
        """Runs inside the recorded call. `slot` is what `restore` then finds the edits by."""
        if not self._roots:
            return await work()
        run = _Run(name)
        self._catch_up()
        self._mark_concurrent(run)
        self._open.append(run)
        token = _running.set(run)
        try:
            value = await _Stepped(self, run, work())
        except Exception:
            self._record(run, slot)
            raise
        else:
            self._record(run, slot)
        finally:
            self._open.remove(run)
            with suppress(ValueError):  # The collector closes a coroutine in another context.
                _running.reset(token)
        if run.problems:
            raise InvalidArgument(
                f"{name!r} has run, but its change to {run.problems[0]}, cannot be recorded.",
                "Keep only data there: JSON values, dates, sets, dataclasses and models.",
            )
        return value

    def restore(self, slot: str) -> None:
        """Runs as the call returns. If the call was on record, its edits are applied now."""
        if not self._turn._attempt.state or PREFIX + slot not in self._turn.state:
            return
        record = copy_of(self._turn.state[PREFIX + slot])
        del self._turn.state[PREFIX + slot]
        token, edits, outer = record["token"], record["edits"], _running.get()
        self._tokens.append(token)
        changed = _changed.get(token, [])
        if token not in self._own or self._replayer.early:
            self._catch_up()
            self._replayer.apply([] if token in self._own else edits, changed)
            self._seen = snapshot(self._roots)
            self._tick = max(self._tick, *(edit["tick"] for edit in edits))
            for run in self._open:
                run.is_concurrent |= not (outer and outer.is_within(run))
        if outer:
            outer.edits += edits
            outer.changed += changed

    def before_step(self, run: _Run) -> None:
        if not self._is_alone():
            others = [each for each in self._open if each.in_background]
            self._collect(others[0] if len(others) == 1 else self._unsure, unsure=True)
        run.in_background = False

    def after_step(self, run: _Run, is_first: bool) -> None:
        if is_first or not self._is_alone():
            is_sure = not any(each.in_background and not run.is_within(each) for each in self._open)
            self._collect(run if is_sure else self._unsure)

    def _is_alone(self) -> bool:
        """Whether each open run is inside the one before, so that no two are concurrent."""
        return all(self._open[-1].is_within(run) for run in self._open)

    def _catch_up(self) -> None:
        """Credits the changes so far, before another call makes some."""
        last = self._open[-1] if self._open else None
        self._collect(last if self._is_alone() else self._unsure, unsure=last is not _running.get())

    def _mark_concurrent(self, run: _Run) -> None:
        for other in self._open:
            if not run.is_within(other):
                run.is_concurrent = other.is_concurrent = True

    def _collect(self, run: _Run | None, *, unsure: bool = False) -> None:
        """Credits what has changed to `run`. None is the agent's own code, which replays."""
        old, self._seen = self._seen, snapshot(self._roots)
        if run is None:
            return
        found = Difference(old, self._seen)
        # By the clock, so that a call that runs again shares no tick with one that is on record.
        self._tick = max(self._tick + 1, time.time_ns() // 1000)
        marks = {"tick": self._tick} | ({"unsure": True} if unsure or run is self._unsure else {})
        run.edits += (edit | marks for edit, _ in found.edits)
        run.changed += (container for _, container in found.edits)
        run.problems += found.problems

    def _record(self, run: _Run, slot: str) -> None:
        self._collect(run)
        run.take(self._unsure)
        self._unsure = _Run("")
        if not run.edits:
            return
        token, marks = uuid4().hex, {"concurrent": True} if run.is_concurrent else {}
        edits = sorted((edit | marks for edit in run.edits), key=lambda edit: edit["tick"])
        self._turn.state[PREFIX + slot] = {"token": token, "edits": edits}
        self._own.add(token)
        _changed[token] = list({id(each): each for each in run.changed}.values())
        if len(_changed) > _CALLS_REMEMBERED:
            _changed.popitem(last=False)


class _Stepped:
    """Awaits some work, and tells the tracker each time that the work's own code runs."""

    def __init__(self, tracker: Tracker, run: _Run, work: Awaitable[Json]) -> None:
        self._tracker, self._run, self._work = tracker, run, work

    def __await__(self) -> Generator[Any, Any, Json]:
        tracker, run, steps = self._tracker, self._run, self._work.__await__()
        error: BaseException | None = None
        is_first = True
        while True:
            try:
                awaited = steps.throw(error) if error else steps.send(None)
            except StopIteration as end:
                return end.value
            run.in_background = _is_background(awaited, self._work)
            tracker.after_step(run, is_first)
            error, is_first = None, False
            try:
                yield awaited
            except GeneratorExit:
                steps.close()
                raise
            except BaseException as thrown:
                error = thrown
            tracker.before_step(run)


def _is_background(awaited: object, work: Any) -> bool:
    """Whether a suspended coroutine waits for a task or a thread, going by what it has called."""
    while code := getattr(work, "cr_code", None):
        if any(word in code.co_name for word in ("thread", "executor", "wait_for", "_wait")):
            return True
        work = work.cr_await
    return isinstance(awaited, asyncio.Task) or hasattr(awaited, "_children")
