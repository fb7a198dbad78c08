"""The way on for a replay that can hand nothing over, as happens when its code has changed."""

from __future__ import annotations

from typing import Protocol

from msgspec import UNSET

from tenure.kernel.model import APPROVAL, EFFECT, Call
from tenure.turn import internals
from tenure.turn.activity import Activity
from tenure.turn.base import BaseAttempt
from tenure.turn.frames import BaseCall, Frame, family_of
from tenure.turn.internals import Task
from tenure.turn.replay import divergence
from tenure.turn.replay.identity import (
    Ambiguous,
    delayed_in,
    lookalikes_come_after,
    match_moved,
    owners_of_lookalikes,
    waits_for_io,
)
from tenure.turn.replay.lookalikes import is_opaque
from tenure.turn.replay.order import CANCEL, Next, Order
from tenure.turn.replay.replay import Replay
from tenure.turn.replay.timers import Timeouts

OWN_CODE_TIMEOUT = 30.0
"""How long a replay waits for a task in its own code, before the turn fails or times out."""


class _Delivery(Protocol):
    caught_up: bool
    waiting: dict[str, BaseCall]
    frames: dict[str | None, Frame]

    @property
    def order(self) -> Order: ...
    @property
    def timers(self) -> Timeouts: ...
    def replaying(self) -> Replay: ...


class Unblocker:
    """Gets a replay moving again, and leaves as little of the record as it can."""

    def __init__(self, attempt: BaseAttempt, activity: Activity, delivery: _Delivery) -> None:
        self._attempt, self._record = attempt, attempt.record
        self._activity, self._delivery, self._replay = activity, delivery, delivery.replaying()
        self._undecided = self._replay.undecided
        self._was_kept_waiting = False

    def unblock(self) -> Next:
        """Nothing can be handed over. Tries the ways on, from those that cannot go wrong."""
        order, timers = self._delivery.order, self._delivery.timers
        if not (self._replay.holds_any() or self._result_is_awaited() or timers.unrecorded):
            return Next.IDLE
        head = order.head()
        if head and self._is_on_its_way(head):
            return Next.WAIT
        if head and self._pass_known_gap(head):
            return Next.GO_ON
        if self._is_kept_waiting():
            return Next.IDLE
        may_wait = self._replay.may_yet_ask()
        if self._bring_forward(str(head), may_wait):
            return Next.GO_ON
        if self._replay.code_changed and (plain := self._undecided_with_data()):
            self._decide(plain)
            return Next.GO_ON
        if may_wait:
            return Next.WAIT
        # A new step that is still running may only end by its timeout, and may lead back.
        if timers.record_stalled(anyway=not self._replay.may_yet_ask(OWN_CODE_TIMEOUT)):
            return Next.GO_ON
        if self._activity.will_have_results and CANCEL not in order.offered:
            return Next.WAIT
        return self._leave_the_record()

    def _is_kept_waiting(self) -> bool:
        """A function that may not run yet cannot ask for its calls, and that time does not count.

        After a cancel it never will, so the replay must go on without it.
        """
        is_kept = self._activity.keeps_a_function_waiting and not self._attempt.cancelling
        if self._was_kept_waiting:
            self._replay.progress_at = self._attempt.env.now()
        self._was_kept_waiting = is_kept
        return is_kept

    def _result_is_awaited(self) -> bool:
        """The changes of a call that was given up on are offered too, but no one waits for them."""
        return any(id not in self._replay.unclaimed for id in self._delivery.order.offered)

    def _is_on_its_way(self, head: str) -> bool:
        """It has been asked for, and its call is about to wait for it."""
        call = self._record.target(head)
        waiting = call and self._delivery.waiting.get(call.id)
        return bool(waiting and waiting.id == head)

    def _pass_known_gap(self, head: str) -> bool:
        """No one is to ask for this result, or an unrecorded timeout came before it."""
        if not self._replay.is_to_come(head):
            self._delivery.order.set_aside(head)
            return True
        call = self._record.target(head)
        return bool(call and call.task is None and self._delivery.timers.fire_unrecorded(call.at))

    def _bring_forward(self, head: str, may_wait: bool) -> bool:
        """A new result goes at once if the next on record is for its own task to ask for.

        That task may instead have lost a step, if it is past it and the result is not a new call's.
        """
        order = self._delivery.order
        new = order.first_new()
        if new is None or not (call := self._record.target(new)):  # A cancel has no call.
            return False
        if self._share_a_task(new, head) and (call.spec.ahead or not self._has_gone_past(head)):
            self._replay.progress_at = self._attempt.env.now()
        elif (may_wait and not self._replay.code_changed) or self._has_gone_past(head):
            return False
        else:
            self._replay.code_changed = True
        order.bring_forward(new)
        return True

    def _share_a_task(self, new: str, head: str) -> bool:
        """Each frame has its own tree of tasks, so equal paths alone do not say so."""
        record, waiting = self._record, self._delivery.waiting
        call, first, task = record.target(new), record.target(head), record.task_of(head)
        if not (call and first and record.task_of(new) == task):
            return False
        around = filter(None, map(waiting.get, call.spec.inside))
        return call.parent == first.parent or any(
            each.task == task and each.spec.inside == first.spec.inside for each in around
        )

    def _has_gone_past(self, head: str) -> bool:
        """Whether its task, or one under it, already waits for a later result on record."""
        record, first = self._record, self._record.target(head)
        if first is None:
            return False
        depth, task = len(first.spec.inside), f"{record.task_of(head)}/"

        def is_past(id: str, call: Call) -> bool:
            way = [*call.spec.inside, id]  # A call inside a step counts for that step's task.
            is_beside = len(way) > depth and way[:depth] == [*first.spec.inside]
            return is_beside and f"{record.task_of(way[depth])}/".startswith(task)

        return any(
            not record.is_ahead(call) and is_past(id, call)
            for id in self._delivery.order.offered
            if id not in self._replay.unclaimed and (call := record.target(id))
            if call.changed < self._attempt.spec.attempt
        )

    def _leave_the_record(self) -> Next:
        """Takes one step off the recorded path. Each may make those after it needless."""
        delivery, replay = self._delivery, self._replay
        if self._undecided and (head := delivery.order.head()) and self._is_removed(head):
            delivery.order.skip(lambda id: not self._is_removed(id))
        elif self._lookalike_may_yet_be_claimed():
            return Next.WAIT
        elif groups := [each for each in self._undecided if not self._must_wait_for_results(each)]:
            self._decide(groups)
        elif self._undecided and not self._result_is_awaited():
            self._decide(list(self._undecided))
        elif replay.early:
            delivery.caught_up = True
        elif self._result_is_awaited():
            delivery.order.skip(self._may_have_moved)
        elif replay.abandoned:
            for call in list(replay.abandoned):
                call.revive()
                call.wake()
        elif holder := self._may_hold_the_lock():
            replay.let_go = holder
            holder.wake()
        elif delivery.timers.unrecorded or self._owner_may_yet_ask():
            return Next.WAIT
        elif all(call in replay.new or call.frame for call in self._activity.calls):
            self._stop_at(next(iter(replay.new)))
        else:
            return Next.IDLE  # An answer could still lead back to the path.
        replay.code_changed = True
        return Next.GO_ON

    def _is_removed(self, id: str) -> bool:
        """Whether the task that made a call itself waits for a later result on record.

        That result may lead it to a record that an undecided call would otherwise take. Any other
        task may be waiting for an undecided call, and ask for this one after it.
        """
        call, offered = self._record.target(id), self._delivery.order.offered
        if call is None or self._may_have_moved(id):
            return False
        place = self._record.task_of(id), call.spec.inside
        waiting = (each for each in self._activity.calls if each.id in offered)
        is_waiting = any((each.task, each.spec.inside) == place for each in waiting)
        return is_waiting and self._has_gone_past(id)

    def _lookalike_may_yet_be_claimed(self) -> bool:
        """Whether only slow I/O keeps a task from a record that an undecided call could take.

        A cancelled turn has no time to wait for that, and can start no effect but its clean-up.
        """
        if self._attempt.cancelling:
            return False
        calls = (call for group in self._undecided.values() for call in group if not call.id)
        return self._replay.may_yet_ask(OWN_CODE_TIMEOUT) and waits_for_io(
            owners_of_lookalikes(calls), self._activity
        )

    def _must_wait_for_results(self, group: str) -> bool:
        """Whether undecided calls could take the records of tasks that a result is yet to start."""
        return bool(head := self._next_before_lookalikes(group)) and not self._lead_to(group, head)

    def _are_new(self, group: str) -> bool:
        """Whether they come before a result that all their lookalikes on record came after."""
        return bool(head := self._next_before_lookalikes(group)) and self._lead_to(group, head)

    def _next_before_lookalikes(self, group: str) -> str:
        order, call = self._delivery.order, next(iter(self._undecided[group]))
        if (head := order.head()) is None or call.id or self._may_have_moved(head):
            return ""
        return head if lookalikes_come_after(call, order.places[head][0]) else ""

    def _lead_to(self, group: str, result: str) -> bool:
        """Whether a result is of a task that one of the calls is in, or of one under that."""
        task = f"{self._record.task_of(result)}/"
        return any(task.startswith(f"{call.task}/") for call in self._undecided[group])

    def _may_have_moved(self, id: str) -> bool:
        """Whether an undecided call could turn out to be the one on record under this id."""
        call = self._record.target(id)
        is_approval = call and call.kind == APPROVAL and call.name in self._undecided
        return bool(is_approval or family_of(id) in self._undecided)

    def _stop_at(self, call: BaseCall) -> None:
        """Ends a new effect that keeps the replay from what is on record.

        A task whose I/O is quicker this time can be inside a `try` that the cancel had kept it out
        of. Its clean-up is refused, so that the clean-up on record can go on.
        """
        if self._attempt.cancelled and call.in_cleanup:
            self._replay.refused = call
            call.wake()
        else:
            self._attempt.fail(str(self._replay.off_path()))

    def _may_hold_the_lock(self) -> BaseCall | None:
        """A new effect that can go first, since the tasks of all binding calls wait for locks.

        I/O has given it a lock before them this time. Its key says that it is none of theirs.
        """
        if self._attempt.is_other_code or self._attempt.on_trial or self._attempt.cancelling:
            return None
        keyed = (c for c in self._replay.new if c.kind == EFFECT and c.spec.key is not UNSET)
        owners = map(self._task_to_ask_for, self._replay.binding)
        are_locked_out = all(task and internals.waits_for_lock(task) for task in owners)
        return next(keyed, None) if are_locked_out else None

    def _task_to_ask_for(self, id: str) -> Task | None:
        """The task that is to make a call on record, or the next one on the way to it."""
        way = [*self._record.calls[id].spec.inside, id]
        for parent, child in reversed([*zip([None, *way], way, strict=False)]):
            if frame := self._delivery.frames.get(parent):
                return frame.task_leading_to(self._record.task_of(child) or "")
        return None

    def _owner_may_yet_ask(self) -> bool:
        """Whether a task that made one of the binding calls is alive, and in its own code."""
        root = self._delivery.frames.get(None)
        if not (root and (ids := root.ids) and self._replay.may_yet_ask(OWN_CODE_TIMEOUT)):
            return False
        owners = {str(self._record.calls[id].task).rstrip("!") for id in self._replay.binding}
        tasks = set(filter(None, map(root.task_leading_to, owners)))
        return waits_for_io(tasks, self._activity) or any(
            branch.task
            and not branch.open_calls
            and not self._activity.waits_for_the_turn(branch.task)
            for path, branch in ids.paths.items()
            if any(f"{owner}/".startswith(f"{path}/") for owner in owners)
        )

    def _undecided_with_data(self) -> list[str]:
        """The families of calls that are all data, so that any record of one will do."""
        return [
            group
            for group, calls in self._undecided.items()
            if all(not call.id and call.has_data and not is_opaque(call.given) for call in calls)
        ]

    def _decide(self, groups: list[str]) -> None:
        """The records that the undecided calls waited on will not be claimed by anyone else."""
        activity, replay = self._activity, self._replay
        held = (replay.early, replay.new, *self._undecided.values())
        certain = not (activity.will_have_results or activity.in_own_code())
        others = activity.calls.keys() - {call for calls in held for call in calls}
        waiting = {call.task for call in others if not call.finished}
        families = [group for group in groups if not next(iter(self._undecided[group])).id]
        for group in families or groups:
            calls = list(self._undecided[group])
            frame = calls[0].parent
            try:
                if families:
                    delayed = {""} if self._are_new(group) else delayed_in(frame, activity.calls)
                    match_moved(calls, waiting, delayed, certain)
                else:
                    self._replace(calls)
            except Ambiguous:
                self._attempt.fail(divergence.cannot_tell(calls[0]))
                return
            for call in calls:
                call.wake()

    def _replace(self, approvals: list[BaseCall]) -> None:
        for call in approvals:
            unasked = self._replay.approvals.get(call.name, {})
            old = divergence.replaced_by(call, divergence.latest_askings(unasked, self._record))
            call.spec.replaces = [old.id, *(old.spec.replaces or ())] if old else []
            for id in call.spec.replaces:
                unasked.pop(id, None)
                self._delivery.order.drop(id)
