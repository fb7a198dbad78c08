"""Hands the agent its results one at a time, each once its tasks have gone quiet.

A turn that has nothing to be handed and nothing to do is suspended.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from tenure.kernel.errors import Conflict
from tenure.kernel.events import Payload
from tenure.kernel.model import TIMER, Call
from tenure.turn.activity import Activity
from tenure.turn.base import BaseAttempt
from tenure.turn.channel import AttemptChannel
from tenure.turn.frames import BaseCall, CallIds, Frame
from tenure.turn.record import Record, is_asked_for
from tenure.turn.replay.order import CANCEL, CANCEL_REST, HandOver, Next, NotYet, Order
from tenure.turn.replay.timers import Timeouts

if TYPE_CHECKING:
    from tenure.turn.replay.replay import Replay
    from tenure.turn.replay.unblocking import Unblocker

SUSPEND_AFTER, SUSPEND_OWN_CODE_AFTER = 0.02, 1.0
"""How long a turn waits before it is suspended: as a rule, and with a task in its own code."""

_LOOK_EVERY = 0.1


class Delivery:
    """Decides which result the agent gets next.

    A first run with one call at a time needs no `order` and no `replay`, and makes neither.
    """

    def __init__(
        self, attempt: BaseAttempt, activity: Activity, apply_edits: Callable[[Frame, Call], None]
    ) -> None:
        self._attempt, self._record, self._activity = attempt, attempt.record, activity
        self._apply_edits = apply_edits
        self.time = attempt.spec.started_at
        """When the latest result that the agent has had was committed."""
        self.caught_up = not attempt.record.children
        """The replay has reached the end of the record, or has left its path."""
        self.waiting: dict[str, BaseCall] = {}
        """The open calls, by the call whose result they get."""
        self.replay: Replay | None = None
        self._unblocker: Unblocker | None = None
        self._order: Order | None = None
        self._timers: Timeouts | None = None
        self._last: Call | None = None
        self.frames: dict[str | None, Frame] = {}
        self._probing, self._changed_at = False, 0.0
        self._look: asyncio.TimerHandle | None = None

    @property
    def order(self) -> Order:
        if self._order is None:
            moved = partial(_mark, self._record, self._attempt.channel)
            self._order = Order(self._attempt.spec.attempt, moved)
            if self._last:
                self._order.passed(self._last.id, self._last.changed)
        return self._order

    @property
    def timers(self) -> Timeouts:
        self._timers = self._timers or Timeouts(self._attempt, self._activity, self)
        return self._timers

    @property
    def has_timers(self) -> bool:
        return bool(self._timers and self._timers.running)

    def replaying(self) -> Replay:
        if self.replay is None:
            from tenure.turn.replay.replay import Replay  # A first turn starts sooner without it.

            self.replay = Replay(self._attempt, self._activity, self)
        return self.replay

    # ---- What the agent does ----

    def enter(self, frame: Frame) -> CallIds:
        """A function is about to run, so the results of its calls on record join the order."""
        parent = frame.id if frame.call else None
        ids = frame.ids = CallIds(self._record, parent)
        self.frames[parent] = frame
        if parent in self._record.children:
            self.replaying().unclaim_inside(parent, parent)
            for id in self._record.children[parent]:
                self._expect(frame, id)
        if self._order and not parent:
            self.reconsider()  # A cancel has come before the agent started.
        return ids

    def leave(self, frame: Frame) -> None:
        if frame.ids and self.frames.get(frame.id) is frame:
            del self.frames[frame.id]
            for id in self._record.children.get(frame.id, ()):
                if id not in self.waiting:
                    self.order.drop(id)

    def claimed(self, call: BaseCall) -> None:
        self.waiting[call.target] = call
        if self.replay:
            if self.order.replaying() and call.record is None:
                call.spec.ahead = True
            self.replay.claim(call.id)
            self.replay.release(call)

    def closed(self, call: BaseCall, *, handed_over: bool) -> None:
        if self.waiting.get(call.target) is call:
            del self.waiting[call.target]
        if call.frame and call.frame.ids:
            self.leave(call.frame)
        if self.replay and call.id:
            self.replay.claim_inside(call.target)
            self.replay.release(call)
        if call.id and not handed_over:
            self.order.drop(call.id)
            self._expect(call.parent, call.id)
        if self._activity.calls or (self._order and (self._order.offered or not self.caught_up)):
            self.reconsider()

    def offer(self, id: str, hand_over: HandOver) -> None:
        self.order.offer(id, hand_over)
        self.reconsider()

    def apply(self, frame: Frame, call: Call) -> None:
        """What comes with a result: the call's changes to `turn.state`, and the time."""
        if call.outcome.state and frame.ids and call.id not in frame.ids.applied:
            is_replayed = call.id not in frame.ids.writers and not self._attempt.stopping
            try:
                self._apply_edits(frame, call)
            except Conflict:
                # What the changes build on may be written by a task that is slower this time.
                if is_replayed and (self.replaying().may_yet_ask() or self._let_new_go(call)):
                    raise NotYet from None
                raise
            frame.ids.applied.add(call.id)
        if call.at > self.time:
            self.time = call.at

    def _let_new_go(self, before: Call) -> bool:
        """Hands over a new call's result first, since that task may be waiting for it."""
        new = self.order.first_new()
        call = self._record.target(new) if new else None
        if not (new and call and call.spec.ahead and call is not before):
            return False
        self.order.bring_forward(new)
        return True

    def apply_rest(self, root: Frame) -> None:
        """After the agent has returned, applies the changes of the calls that it left running."""
        assert root.ids
        calls = filter(None, map(self._record.calls.get, root.ids.taken))
        for call in sorted(calls, key=lambda call: call.changed):
            if call.finished:
                self.apply(root, call)

    # ---- What the session says ----

    def changed(self, call: Call) -> None:
        waiting = self.waiting.get(call.id)
        if self.replay:
            self.replay.changed(call)
        if not call.finished:
            self.order.drop(waiting.id if waiting else call.id)
        elif waiting and waiting.can_take_result() and self._is_alone(waiting):
            self._last = call
            if self._order:
                self._order.passed(call.id, call.changed)
            return waiting.hand_over()
        elif is_asked_for(call):
            frame = waiting.parent if waiting else self.frames.get(call.parent)
            for id in (call.id, *self._record.joiners.get(call.id, ())):
                self._expect(frame, id)
        if waiting:
            waiting.wake()
        return self.reconsider()

    def cancel(self, seq: int, time: float, agent: HandOver, rest: HandOver) -> None:
        """The agent's own task is cancelled first, and then those that it did not take with it."""

        def cancel_agent() -> None:
            self.time = max(self.time, time)
            agent()

        self.order.expect(CANCEL, (seq,))
        self.order.expect(CANCEL_REST, (seq, 0))
        self.offer(CANCEL, cancel_agent)
        self.offer(CANCEL_REST, rest)

    def _is_alone(self, call: BaseCall) -> bool:
        """Whether this is the turn's one call, in its one task, so that nothing can come first."""
        if self._activity.tasks or len(self._activity.calls) > 1 or call.id != call.target:
            return False
        queued = self._order and self._order.places
        return self.caught_up and not queued and not self._attempt.channel.suspended

    def _expect(self, frame: Frame | None, id: str) -> None:
        record, call = self._record, self._record.target(id)
        if not (frame and frame.ids and call and call.finished) or frame.over:
            return
        place = record.place_of(id, call)
        if self._is_awaited(frame, id, call):
            if place:
                self.order.expect(id, place, ahead=len(place) == 1 and record.is_ahead(call))
            elif id not in frame.ids.taken:
                self.order.expect_last(id)
            if call.kind == TIMER:
                self.timers.offer(id)
        elif id == call.id and call.outcome.state and id not in frame.ids.applied:
            # No one waits for it, but it has run, so its changes count.
            self.order.expect(id, place or (call.changed,))
            self.offer(id, partial(self._apply_unawaited, frame, call))

    def _is_awaited(self, frame: Frame, id: str, call: Call) -> bool:
        """Whether the agent waits for this result, or is yet to ask for it."""
        assert frame.ids
        if self._record.abandoned_after(id) not in (None, frame.rejoined):
            return False
        if id not in frame.ids.taken:
            superseded = frame.retrying and self._record.superseded(id)
            return not superseded and id not in self.replaying().replaced
        if call.kind == TIMER:
            return id in self.timers.recorded
        return call.id in self.waiting and self.waiting[call.id].id == id

    def _apply_unawaited(self, frame: Frame, call: Call) -> None:
        if self.replay and self.replay.is_behind(call):
            raise NotYet
        try:
            self.apply(frame, call)
        except Conflict as conflict:
            self._attempt.fail(f"Conflict: {conflict}")

    # ---- The next result ----

    def reconsider(self) -> None:
        """Something has changed, so what is to happen next is worked out once the turn is quiet."""
        self._changed_at = self._attempt.env.now()
        self.probe()

    def probe(self) -> None:
        attempt = self._attempt
        at_rest = not self.frames or attempt.stopping or attempt.channel.suspended
        if not (self._probing or at_rest):
            self._probing = True
            self._activity.when_quiet(self._next)

    def release(self) -> None:
        if self._look:
            self._look.cancel()
        self._order = self._timers = self.replay = self._unblocker = None

    def _next(self) -> None:
        attempt, self._probing = self._attempt, False
        if attempt.stopping or attempt.channel.suspended:
            return
        try:
            state = self._advance()
        except NotYet:
            state = Next.WAIT
        if state is Next.GO_ON:
            self.reconsider()
        elif state is Next.WAIT:
            self._look_again(_LOOK_EVERY)
        else:
            self._consider_suspending()

    def _advance(self) -> Next:
        attempt, order, replay = self._attempt, self.order, self.replaying()
        self.timers.review(order.head())
        if not (self.caught_up or order.replaying()):
            self.caught_up = True
            self.timers.record_all()
        if order.head() == CANCEL and replay.still_reaching_cancel():
            return Next.WAIT
        if attempt.on_trial and replay.would_raise_early():
            return Next.WAIT
        if order.advance():
            replay.progress_at = attempt.env.now()
            return Next.GO_ON
        return Next.GO_ON if self.caught_up and replay.release_early() else self._unblock()

    def _unblock(self) -> Next:
        if self._unblocker is None:
            from tenure.turn.replay.unblocking import Unblocker

            self._unblocker = Unblocker(self._attempt, self._activity, self)
        return self._unblocker.unblock()

    def _consider_suspending(self) -> None:
        attempt, activity = self._attempt, self._activity
        at_work = activity.busy or not all(run.may_park for run in attempt.effects)
        if at_work or not activity.calls or attempt.cancelling or attempt.cancelled:
            return
        needed = SUSPEND_OWN_CODE_AFTER if activity.has_work_of_its_own() else SUSPEND_AFTER
        left = needed - (attempt.env.now() - self._changed_at)
        if left > 0:
            self._look_again(min(left, _LOOK_EVERY))
        elif self.timers.review_all():
            self.reconsider()
        else:
            attempt.suspend()

    def _look_again(self, seconds: float) -> None:
        if self._look:
            self._look.cancel()
        self._look = self._attempt.env.hooks.later(seconds, self.probe)


def _mark(record: Record, channel: AttemptChannel, id: str, fact: Payload) -> None:
    record.mark(id, fact)
    channel.note_move(id, fact)
