"""Hands the agent its results one at a time, each once its tasks have gone quiet.

On a replay the next result may be one that the agent has not asked for. While a task is in its own
code, it may yet ask, and is given `PATIENCE`. Otherwise the code has changed, and `_unblock` takes
the mildest way on. A turn that has nothing to be handed and nothing to do is suspended.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from tenure.kernel.errors import Conflict
from tenure.kernel.model import TIMER, Call
from tenure.turn import divergence
from tenure.turn.frames import Frame
from tenure.turn.identity import Ambiguous, Ids
from tenure.turn.order import HandOver, NotYet, Order, Place
from tenure.turn.record import is_asked_for

if TYPE_CHECKING:
    from tenure.turn.attempt import Attempt
    from tenure.turn.calls import OpenCall

PATIENCE = 3.0
"""How long a replay waits for the next call on record to be asked for."""
SUSPEND_AFTER, SUSPEND_OWN_CODE_AFTER = 0.02, 1.0
"""How long a turn waits before it is suspended: as a rule, and with a task in its own code."""
CANCEL, CANCEL_REST = "cancel", "cancel the rest"

_LOOK_EVERY = 0.1

_Calls = dict["OpenCall", None]


class Delivery:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._record, self._activity = attempt, attempt.record, attempt.activity
        self.order = Order(attempt.spec.attempt, self.moved)
        self.time = attempt.spec.started_at
        """When the latest result that the agent has had was committed."""
        self.caught_up = not attempt.record.children
        """The replay has reached the end of the record, or has left its path."""
        self.waiting: dict[str, OpenCall] = {}
        """The open calls, by the call whose result they get."""
        self._frames: dict[str | None, Frame] = {}
        self._undecided: dict[str, _Calls] = {}
        """Calls that could be on record under another task or preview, by family or by name."""
        self._early: _Calls = {}
        self._abandoned: _Calls = {}
        self._off_path: _Calls = {}
        self._code_changed = self._probing = False
        self._progress_at = self._nudged_at = attempt.runner.now()
        self._look: asyncio.TimerHandle | None = None

    # ---- What the agent does ----

    def start(self, root: Frame) -> None:
        self._progress_at = self._attempt.runner.now()
        self.enter(root)

    def enter(self, frame: Frame) -> Ids:
        """A function is about to run, so the results of its calls on record join the order."""
        parent = frame.id if frame.call else None
        ids = frame.ids = Ids(self._record, parent)
        self._frames[parent] = frame
        if parent:
            self._record.unclaim_inside(parent)
        for id in self._record.children.get(parent, ()):
            self._expect(frame, id)
        return ids

    def leave(self, frame: Frame) -> None:
        if frame.ids and self._frames.get(frame.id) is frame:
            del self._frames[frame.id]
            for id in self._record.children.get(frame.id, ()):
                if id not in self.waiting:
                    self.order.drop(id)

    def claimed(self, call: OpenCall) -> None:
        call.ids.take(call.id)
        self.waiting[call.target] = call
        if self._record.unclaimed:
            self._progress_at = self._attempt.runner.now()
            self._record.claim(call.id)
            self._release(call)
        elif self._undecided:
            self._release(call)

    def closed(self, call: OpenCall, *, finished: bool) -> None:
        if self.waiting.get(call.target) is call:
            del self.waiting[call.target]
        if call.target in self._record.children and call.id:
            if call.frame:
                self.leave(call.frame)
            self._record.claim_inside(call.target)
            self._release(call)
        if not finished and call.id:
            self.order.drop(call.id)
            self._expect(call.parent, call.id)
        if self._activity.calls or self.order.offered or not self.caught_up:
            self.nudge()

    def offer(self, id: str, hand_over: HandOver) -> None:
        self.order.offer(id, hand_over)
        self.nudge()

    def moved(self, id: str, place: Place | None) -> None:
        self._record.mark(id, {"place": place and list(place)})
        self._attempt.channel.note_place(id, place and list(place))

    def apply(self, frame: Frame, call: Call) -> None:
        """What comes with a result: the time, and the call's changes to `turn.state`."""
        if "state" in call.outcome and frame.ids and call.id not in frame.ids.applied:
            try:
                self._attempt.apply_edits(frame, call)
            except Conflict:
                # What the changes build on may be written by a task that is slower this time.
                if call.changed < self._attempt.spec.attempt and self._may_yet_ask():
                    raise NotYet from None
                raise
            frame.ids.applied.add(call.id)
        self.time = max(self.time, call.at)

    # ---- Calls that must wait for the replay ----

    async def hold_undecided(self, call: OpenCall, name: str = "") -> None:
        """Waits for other tasks to claim the records that are like this call's."""
        group = name or call.family
        try:
            await self._hold(call, self._undecided.setdefault(group, {}))
        finally:
            if not self._undecided.get(group):
                self._undecided.pop(group, None)

    async def hold_abandoned(self, call: OpenCall) -> None:
        await self._hold(call, self._abandoned)

    async def hold_early(self, call: OpenCall) -> None:
        """Holds a call back until the results that are committed, which may cancel it, are in."""
        while not self.caught_up or self.order.head() in self.order.offered:
            await self._hold(call, self._early)

    async def hold_new(self, call: OpenCall) -> None:
        """Holds a new effect back until the replay has asked for all that bound the turn."""
        if not self.caught_up:
            await self.hold_early(call)
        while self._record.binding and call.record is None:
            await self._hold(call, self._off_path)

    async def _hold(self, call: OpenCall, among: _Calls) -> None:
        among[call] = None
        try:
            await call.wait()
        finally:
            among.pop(call, None)

    def _release(self, call: OpenCall) -> None:
        if self._undecided:
            if not call.ids.awaits_claim(call.family):
                _wake(self._undecided.get(call.family, ()))
            if not self._record.approvals.get(call.name):
                _wake(self._undecided.get(call.name, ()))
        if not self._record.binding:
            _wake(self._off_path)

    # ---- What the session says ----

    def changed(self, call: Call) -> None:
        waiting, order = self.waiting.get(call.id), self.order
        if not call.finished:
            order.drop(waiting.id if waiting else call.id)
        elif waiting and waiting.wants_result and self._is_alone(waiting):
            order.reached, order.last = (call.changed,), call.id
            return waiting.hand_over()
        elif is_asked_for(call):
            frame = waiting.parent if waiting else self._frames.get(call.parent)
            for id in (call.id, *self._record.joiners.get(call.id, ())) if frame else ():
                self._expect(frame, id)  # type: ignore[arg-type]
            if self._off_path and not self._record.binding:
                _wake(self._off_path)
        if waiting:
            waiting.wake()
        return self.nudge()

    def cancel(self, seq: int, time: float) -> None:
        """The agent's own task is cancelled first, and then those that it did not take with it."""

        def cancel_agent() -> None:
            self.time = max(self.time, time)
            self._attempt.cancel_agent()

        self.order.expect(CANCEL, (seq,))
        self.order.expect(CANCEL_REST, (seq, 0))
        self.offer(CANCEL, cancel_agent)
        self.offer(CANCEL_REST, self._attempt.cancel_calls)

    def _is_alone(self, call: OpenCall) -> bool:
        """With one task in one call, the turn is quiet and nothing else can come first."""
        alone = len(self._activity.calls) == 1 and not self._activity.tasks and self.caught_up
        ordinary = call.id == call.target and not self._attempt.channel.suspended
        return alone and ordinary and not self.order.places

    def _expect(self, frame: Frame, id: str) -> None:
        record, timers = self._record, self._attempt.timers
        call = record.target(id)
        if call is None or not call.finished or id in record.replaced or frame.over:
            return
        if frame.retrying and record.superseded(id):
            return
        assert frame.ids
        place, waiting = record.place_of(id, call), self.waiting.get(call.id)
        is_open = (waiting and waiting.id == id) or id in timers.recorded
        after = record.abandoned_after(id)
        if after in (None, frame.rejoined) and (is_open or id not in frame.ids.taken):
            if place:
                self.order.expect(id, place)
            if call.kind == TIMER:
                timers.offer(id)
        elif id == call.id and "state" in call.outcome and id not in frame.ids.applied:
            # No one waits for it, but it has run, so its changes count.
            self.order.expect(id, place or (call.changed,))
            self.offer(id, partial(self._apply_unawaited, frame, call))

    def _apply_unawaited(self, frame: Frame, call: Call) -> None:
        try:
            self.apply(frame, call)
        except Conflict as conflict:
            self._attempt.fail(f"Conflict: {conflict}")

    def apply_rest(self) -> None:
        """After the agent has returned, applies the changes of the calls that it left running."""
        root = self._frames.get(None)
        for call in sorted(self._record.calls.values(), key=lambda call: call.changed):
            if root and call.finished and not call.parent and call.id in root.ids.taken:  # type: ignore[union-attr]
                self.apply(root, call)

    # ---- The next result ----

    def nudge(self) -> None:
        """Something has changed, so what is to happen next is worked out once the turn is quiet."""
        self._nudged_at = self._attempt.runner.now()
        self.probe()

    def stop(self) -> None:
        if self._look:
            self._look.cancel()
        self._frames.clear()

    def probe(self) -> None:
        attempt = self._attempt
        if not (self._probing or attempt.stopping or attempt.channel.suspended):
            self._probing = True
            attempt.runner.hooks.when_quiet(self._activity, self._next)

    def _next(self) -> None:
        attempt, order, self._probing = self._attempt, self.order, False
        if attempt.stopping or attempt.channel.suspended:
            return None
        attempt.timers.review(order.head())
        if not self.caught_up and not order.replaying():
            return self._catch_up()
        if order.head() == CANCEL and self._still_reaching_cancel():
            return self._look_again(_LOOK_EVERY)
        try:
            if order.advance():
                self._progress_at = attempt.runner.now()
                return self.nudge()
        except NotYet:
            return self._look_again(_LOOK_EVERY)
        if self.caught_up and self._early:
            _wake(self._early)
            return self.nudge()
        if self._is_blocked():
            return self._unblock()
        return self._consider_suspending()

    def _catch_up(self) -> None:
        self.caught_up = True
        self._attempt.timers.record_all()
        self.nudge()

    def _still_reaching_cancel(self) -> bool:
        """A replay is cancelled where the first run was, and not before it has got there."""
        if not (self._attempt.spec.cancelled or self._record.unclaimed):
            return False
        arrived = not self._record.unclaimed and self._activity.calls
        return not arrived and self._may_yet_ask()

    def _may_yet_ask(self) -> bool:
        return self._waited() < PATIENCE and self._activity.in_own_code()

    def _is_blocked(self) -> bool:
        held = self._undecided or self._early or self._abandoned or self._off_path
        return bool(held or self.order.offered or self._attempt.timers.unrecorded)

    def _unblock(self) -> None:
        order, activity = self.order, self._activity
        head, new = order.head(), order.first_new()
        target = self._record.target(head) if head else None
        if target and (waiting := self.waiting.get(target.id)) and waiting.id == head:
            return None
        certain = not (activity.busy or activity.in_own_code())
        patient = not certain and self._waited() < PATIENCE
        if new and new not in (CANCEL, CANCEL_REST):
            own_task = self._record.task_of(new) == self._record.task_of(str(head))
            if own_task or self._code_changed or not patient:
                self._code_changed |= not own_task
                self._progress_at = self._attempt.runner.now() if own_task else self._progress_at
                order.bring_forward(new)
                return self.nudge()
        if self._code_changed and (plain := self._undecided_with_data()):
            self._decide(plain, certain)
            return self.nudge()
        if patient or (activity.busy and CANCEL not in order.offered):
            return self._look_again(_LOOK_EVERY)
        if self._undecided:
            self._decide(list(self._undecided), certain)
        elif self._early or self._attempt.timers.unrecorded:
            self._catch_up()
        elif order.offered:
            order.skip()
        elif self._abandoned:
            for call in list(self._abandoned):
                call.revive()
                call.wake()
        elif all(call in self._off_path or call.frame for call in activity.calls):
            return self._attempt.fail(divergence.left_the_path(self._record, self._off_path))
        else:
            return self._consider_suspending()
        self._code_changed = True
        return self.nudge()

    def _undecided_with_data(self) -> list[str]:
        firsts = {group: next(iter(calls)) for group, calls in self._undecided.items()}
        return [group for group, call in firsts.items() if not call.id and call.has_data]

    def _decide(self, groups: list[str], certain: bool) -> None:
        """The records that the undecided calls waited on will not be claimed by anyone else."""
        held = (self._early, self._off_path, *self._undecided.values())
        open_calls = self._activity.calls.keys() - {call for each in held for call in each}
        waiting = {call.task for call in open_calls}
        families = [group for group in groups if not next(iter(self._undecided[group])).id]
        for group in families or groups:
            calls = list(self._undecided[group])
            try:
                if families:
                    calls[0].ids.match_moved(calls, waiting, certain)
                else:
                    self._replace(calls)
            except Ambiguous:
                return self._attempt.fail(divergence.cannot_tell(calls[0]))
            _wake(calls)
        return None

    def _replace(self, approvals: list[OpenCall]) -> None:
        for call in approvals:
            call.about["replaces"] = divergence.replaced_by(call, self._record)
            for id in call.about["replaces"]:
                self.order.drop(id)

    def _consider_suspending(self) -> None:
        attempt, activity = self._attempt, self._activity
        if activity.busy or not activity.calls or attempt.cancelling:
            return None
        if not all(run.may_park for run in attempt.effects):
            return None
        needed = SUSPEND_OWN_CODE_AFTER if activity.in_own_code() else SUSPEND_AFTER
        left = needed - (attempt.runner.now() - self._nudged_at)
        if left > 0:
            return self._look_again(min(left, _LOOK_EVERY))
        if attempt.timers.review_all():
            return self.nudge()
        return attempt.suspend()

    def _waited(self) -> float:
        return self._attempt.runner.now() - self._progress_at

    def _look_again(self, seconds: float) -> None:
        if self._look:
            self._look.cancel()
        self._look = self._attempt.runner.hooks.later(seconds, self.probe)


def _wake(calls: Iterable[OpenCall]) -> None:
    for call in list(calls):
        call.wake()
