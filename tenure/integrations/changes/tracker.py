"""Finds which call made which edit, and records the edits with that call.

Their record travels in the call's result. A call that fails has none, so then it travels in
`turn.state`, which is recorded either way, and is taken out of that as the call returns.
"""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from uuid import uuid4

from tenure import logs
from tenure.integrations.changes import ordering, sharing
from tenure.integrations.changes.ambiguous import _AmbiguousEdits, miscount, new_claim, summary
from tenure.integrations.changes.carry_over import _GivenData
from tenure.integrations.changes.edits import Difference, Replayer
from tenure.integrations.changes.shapes import Shape, shape_of, snapshot
from tenure.integrations.changes.stepping import _Stepped
from tenure.integrations.changes.watch import _Watch
from tenure.integrations.context import setting
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json, Payload
from tenure.kernel.identity import digest
from tenure.turn.turn import Turn
from tenure.values.data import copy_of

CHANGES = "$changes"
"""The key of a record in a call's result, beside `"result"`."""
PREFIX = f"{CHANGES}:"
"""Begins the keys of `turn.state` that records travel in."""

_CALLS_REMEMBERED = 10_000

_changed: OrderedDict[str, list[object]] = OrderedDict()
"""The containers that each run of a call changed in this process, until its turn ends.

One that outlives a replay, such as a global, must not be changed a second time.
"""

_enclosing: ContextVar[_TrackedCall | None] = ContextVar("tenure_tracked_call", default=None)


class _TrackedCall:
    """A recorded call from when it is made until it returns, whether it runs or is replayed."""

    def __init__(self, name: str, slot: str) -> None:
        self.name, self.key, self.parent = name, PREFIX + slot, _enclosing.get()
        self.edits: list[Payload] = []
        self.own: list[Payload] = []
        """Those of its edits that no call inside it has on record."""
        self.made: list[Json] = []
        """A summary of each edit that its own function made, or may have made, in this attempt."""
        self.steps: set[str] = set()
        self.changed: list[object] = []
        self.problems: list[str] = []
        self.token: str | None = None
        """Names the edits that its function made in this attempt."""
        self.inner: list[str] = []
        """The tokens of the calls inside it, whose edits it has too."""
        self.record: Payload | None = None
        """What was recorded with it, once it has returned."""
        self.is_concurrent = False
        self.work: _Stepped | None = None

    @property
    def in_background(self) -> bool:
        return bool(self.work and self.work.in_background)

    def is_within(self, other: _TrackedCall) -> bool:
        return self is other or (self.parent is not None and self.parent.is_within(other))

    def result_of(self, recorded: Json) -> Json:
        """Splits the record of changes off a result. Call it inside `Tracker.around`."""
        if not has_changes(recorded):
            return recorded
        self.record = copy_of(recorded[CHANGES])
        return recorded["result"]


def has_changes(recorded: Json) -> bool:
    return isinstance(recorded, dict) and recorded.keys() == {CHANGES, "result"}


class Tracker:
    """Watches one turn's data, and gives each change to the call that made it."""

    def __init__(self, turn: Turn) -> None:
        self._turn, self._id = turn, uuid4().hex[:12]
        self._roots: dict[str, object] = {}
        self._seen, self._replayer = snapshot(self._roots), Replayer(self._roots)
        self._watch: _Watch | None = None
        self._has_changed = False
        self.given: _GivenData | None = None
        self._open: list[_TrackedCall] = []
        self._running: list[_TrackedCall] = []
        self._unattributed = _TrackedCall("", "")
        """Has the edits that any running call may have made. The next to end records them."""
        self._tokens: list[str] = []
        self._built_on: dict[str, str] = {}
        """The calls whose unrecorded edit an edit on record builds on, each with its place."""
        self._tick = self._steps_under_way = 0
        self._ambiguous = _AmbiguousEdits()
        self._sharing = sharing._SharedData(turn, self._running)

    def track(self, roots: dict[str, object], *, is_given: bool = False) -> None:
        """Starts to watch these objects. `is_given` marks the turn's own `deps` or context."""
        for name, root in roots.items():
            if root is not None and self._roots.get(name) is not root:
                self._roots[name] = root
                shape = shape_of(root)
                self._seen.items[name], self._watch = shape, None
                self._replayer.start.items[name] = shape
                self._sharing.add(shape)
                if is_given:
                    self.given = _GivenData(name, shape)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Goes around the agent's run. If that returns, no replay will come."""
        try:
            yield
        finally:
            self._leave()
        for token in self._tokens:
            _changed.pop(token, None)

    def _leave(self) -> None:
        self._sharing.leave(self._seen if self._has_changed else None)

    @contextmanager
    def around(self, call: _TrackedCall) -> Iterator[None]:
        """Goes around a recorded call. If that was on record, its edits are applied at the end."""
        for other in self._open:
            if not call.is_within(other):
                call.is_concurrent = other.is_concurrent = True
        self._open.append(call)
        self._ambiguous.returned.pop(call.key, None)
        try:
            yield
        except Exception:
            self._restore(call)
            raise
        else:
            self._restore(call)
        finally:
            self._open.remove(call)

    async def run(self, call: _TrackedCall, work: Callable[[], Awaitable[Json]]) -> Json:
        """Runs the call's function, inside the recorded call, and gives what is to be recorded."""
        if not self._roots:
            return await work()
        if place := self._built_on.get(call.key):
            raise ordering.cannot_run_again(call.name, place)
        self._catch_up()
        self._running.append(call)
        try:
            with setting(_enclosing, call):
                call.work = _Stepped(work(), partial(self._step, call))
                value = await call.work
        except Exception:
            self._fail(call, self._record(call)[0])
            raise
        else:
            record, miscounted = self._record(call)
        finally:
            self._running.remove(call)
            if self._sharing.has_left:
                self._leave()
        if call.problems or miscounted:
            self._fail(call, record)
            raise _refusal(call) if call.problems else miscount(miscounted[0])
        return {CHANGES: record, "result": value} if record else value

    # ---- Finding edits ----

    @contextmanager
    def _step(self, call: _TrackedCall, work: _Stepped) -> Iterator[None]:
        """Goes around one step of a call, and takes snapshots if authors could be confused."""
        if work.steps and self._needs_each_step(call):
            self._catch_up()
        is_whole = not work.steps or self._needs_each_step(call)
        self._steps_under_way += 1
        self._sharing.note_activity()
        try:
            yield
        finally:
            self._steps_under_way -= 1
            if work.has_ended or is_whole or self._needs_each_step(call):
                self._end_step(call, digest(work.lines)[:8], is_whole)

    def _needs_each_step(self, call: _TrackedCall) -> bool:
        is_in_doubt = call.is_concurrent or call.key in self._ambiguous
        return is_in_doubt or bool(self._sharing.peers) or not self._is_alone()

    def _end_step(self, call: _TrackedCall, step: str, is_whole: bool) -> None:
        """Credits a step's edits to its call. Unless `is_whole`, some may be from earlier."""
        call.steps.add(step)
        edits = self._collect(call, step=step, in_step=is_whole)
        if call.work and call.work.in_thread:
            call.made += (summary(edit, None) for edit in edits)
        if busy := [v for v in self._running if v.in_background and not call.is_within(v)]:
            self._mark_ambiguous(edits, busy)
            self._unattributed.edits += (edit | {"of": call.key, "step": step} for edit in edits)

    def _mark_ambiguous(self, edits: list[Payload], busy: list[_TrackedCall]) -> None:
        for edit in edits:
            edit |= {"any": [call.key for call in busy], "doubt": f"{self._id} {edit['tick']}"}
            for call in busy:
                call.made.append(summary(edit, None))

    def _is_alone(self) -> bool:
        """Whether each running call is inside the one before."""
        return all(self._running[-1].is_within(call) for call in self._running)

    def _catch_up(self) -> None:
        """Finds an author for what changed while no call's own code was seen to run."""
        busy = [call for call in self._running if call.in_background]
        if not self._running:
            self._take_snapshot()  # It was the agent's own code, which replays.
        elif self._is_alone():
            last = self._running[-1]
            self._collect(last, unsure=not busy and last is not _enclosing.get())
        elif busy and all(busy[-1].is_within(call) for call in busy):
            self._collect(busy[-1])
        else:
            self._mark_ambiguous(self._collect(self._unattributed, unsure=not busy), busy)

    def _take_snapshot(self) -> None:
        self._seen = self._snapshot()
        self._sharing.was_undisturbed(False)

    def _snapshot(self) -> Shape:
        if self._watch is None or self._watch.snapshot is not self._seen:
            self._watch = _Watch(self._seen)
        return self._seen if self._watch.is_unchanged() else snapshot(self._roots)

    def _collect(
        self,
        call: _TrackedCall,
        *,
        unsure: bool = False,
        step: str | None = None,
        in_step: bool = False,
    ) -> list[Payload]:
        """Credits the latest edits to a call. An `unsure` one may be a hook's, which replays."""
        found, tick = self._difference(in_step or self._steps_under_way > 0), self._next_tick()
        for edit, container in found.edits:
            edit |= {"tick": tick} | ({"unsure": True} if unsure else {})
            if "shared" in edit:
                edit["shared"] = tick
                sharing.is_latest(edit, container)
        edits = [edit for edit, _ in found.edits]
        call.edits += edits
        call.own += [] if unsure else edits
        call.made += [] if unsure else (summary(edit, step) for edit in edits)
        call.changed += (container for _, container in found.edits)
        call.problems += found.problems
        return edits

    def _difference(self, in_step: bool) -> Difference:
        """What has changed since the last snapshot, less what another session may have done."""
        old, self._seen = self._seen, self._snapshot()
        is_own = self._sharing.was_undisturbed(in_step)
        found = Difference(old, self._seen, self._sharing.shared, with_shared=is_own)
        self._has_changed |= bool(found.edits or found.left_out)
        may_be_own = is_own or in_step or any(call.in_background for call in self._running)
        if found.left_out and may_be_own:
            logs.warning("changes.not_recorded", session=self._turn.session_id, at=found.left_out)
        return found

    def _next_tick(self) -> int:
        """The next tick. It follows the clock, so no later attempt repeats one on record."""
        self._tick = max(self._tick + 1, time.time_ns() // 1000)
        return self._tick

    # ---- Records ----

    def _record(self, call: _TrackedCall) -> tuple[Payload | None, list[Payload]]:
        """The call's record, if any, and the recorded edits that its run may have miscounted."""
        claim = new_claim(self._id, call.steps, call.made)
        lacking, miscounted = self._ambiguous.settle(call.key, claim)
        if lacking:
            self._replayer.apply(lacking, [])
            self._collect(call, in_step=True)
        unattributed, self._unattributed = self._unattributed, _TrackedCall("", "")
        call.problems += unattributed.problems
        edits = [*call.edits, *(edit for edit in unattributed.edits if edit.get("of") != call.key)]
        if call.is_concurrent:
            edits = [v | {"concurrent": True, "start": self._replayer.start_of(v)} for v in edits]
        if not (edits or claim["made"]):
            return None, miscounted
        call.token = uuid4().hex
        edits.sort(key=lambda edit: edit["tick"])
        _remember(call.token, [*call.changed, *unattributed.changed])
        record: Payload = {"token": call.token, "edits": edits}
        if call.is_concurrent or claim["settled"]:
            record |= {"claim": claim, "key": call.key}
        if built_on := self._built_on_by(call):
            record["built_on"] = built_on
        if call.inner:
            record["has"] = call.inner
        if self.given:
            record |= self.given.describe(edits, self._sharing.shared)
        return record, miscounted

    def _built_on_by(self, call: _TrackedCall) -> dict[str, str]:
        """The running calls whose unrecorded edits this one builds on. Appends do not count."""
        edits = [edit for edit in call.own if edit["verb"] != "insert" and "shared" not in edit]
        last = max((edit["tick"] for edit in edits), default=0)
        found = {}
        for other in self._running if edits else ():
            earlier = (edit for edit in other.own if edit["tick"] < last)
            if not call.is_within(other):
                found[other.key] = ordering.overlap(edits, earlier)
        return {key: place for key, place in found.items() if place}

    def _fail(self, call: _TrackedCall, record: Payload | None) -> None:
        """Leaves a failed call's record in `turn.state`, since it has no result."""
        if record:
            self._turn.state[call.key] = record

    def _restore(self, call: _TrackedCall) -> None:
        """Takes in the record of a call that has returned, and settles its ambiguous edits."""
        if self._turn._attempt.state and call.key in self._turn.state:
            call.record = call.record or copy_of(self._turn.state[call.key])
            del self._turn.state[call.key]
        if call.record:
            self._take(call, call.record)
        self._built_on.pop(call.key, None)
        self._ambiguous.returned[call.key] = call.record and copy_of(call.record.get("claim"))
        lacking, miscounted = self._ambiguous.settle_returned()
        if lacking:
            self._replay(lacking, [])
        if miscounted:
            raise miscount(miscounted[0])

    def _replay(self, edits: list[Payload], changed: list[object]) -> list[object]:
        self._catch_up()
        reached, self._has_changed = self._replayer.apply(edits, changed), True
        self._take_snapshot()
        return reached

    def _take(self, call: _TrackedCall, record: Payload) -> None:
        """Applies a replayed record's edits, and passes any record on to the enclosing call."""
        token, edits = record["token"], record["edits"]
        changed, is_replayed = _changed.get(token, []), token != call.token
        self._tokens.append(token)
        if is_replayed:
            self._ambiguous.read(edits)
            built_on = record.get("built_on", {})
            self._built_on |= {
                key: built_on[key] for key in built_on.keys() - self._ambiguous.returned
            }
            reached = self._replay([edit for edit in edits if "of" not in edit], changed)
            _remember(token, changed := [*reached, *(changed if self._replayer.early else ())])
            self._tick = max([self._tick, *(edit["tick"] for edit in edits)])
        elif self._replayer.early:
            self._replay([], [])
        if call.parent:
            # Replayed edits come after what the enclosing call has just done again.
            ticks = {edit["tick"]: self._next_tick() for edit in edits if is_replayed}
            call.parent.edits += (v | {"tick": ticks.get(v["tick"], v["tick"])} for v in edits)
            call.parent.changed += changed
            call.parent.inner += [token, *record.get("has", ())]


def _remember(token: str, containers: list[Any]) -> None:
    _changed[token] = [*{id(each): each for each in containers}.values()]
    if len(_changed) > _CALLS_REMEMBERED:
        _changed.popitem(last=False)


def _refusal(call: _TrackedCall) -> InvalidArgument:
    return InvalidArgument(
        f"{call.name!r} has run, but its change to {call.problems[0]}, cannot be recorded.",
        "Keep only data there: JSON values, dates, sets, dataclasses and models. Put a secret in a "
        "SecretStr, and text that is none in a dataclass with no name or method like a client's.",
    )
