"""What a replay has still to ask for, the calls that wait for it, and the way on if it never does.

The next result on record may be one that the agent has not asked for. While a task is in its own
code it may yet ask, for up to `CATCH_UP_TIMEOUT`. Otherwise the code has changed, and `unblock`
takes the mildest way on.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Iterable
from enum import Enum, auto
from itertools import accumulate
from typing import Protocol, TypeAlias

from tenure.kernel.identity import call_family
from tenure.kernel.model import (
    ACTING,
    APPROVAL,
    CLEARED,
    COMPLETED,
    EFFECT,
    FAILED,
    QUESTION,
    RECEIVE,
    SLEEP,
    STARTED,
    STEP,
    TIMER,
    Call,
)
from tenure.turn.activity import Activity
from tenure.turn.base import BaseAttempt
from tenure.turn.frames import BaseCall, Frame, family_of
from tenure.turn.replay import divergence
from tenure.turn.replay.identity import Ambiguous, delayed_in, lookalikes_come_after, match_moved
from tenure.turn.replay.lookalikes import is_opaque
from tenure.turn.replay.order import CANCEL, Order
from tenure.turn.replay.timers import Timeouts

CATCH_UP_TIMEOUT = 3.0
"""How long a replay waits for the next call on record to be asked for."""
OWN_CODE_TIMEOUT = 30.0
"""The same, for a task that is seen to be in its own code, before the turn fails or times out."""

_Calls: TypeAlias = "dict[BaseCall, None]"


class Next(Enum):
    GO_ON = auto()
    WAIT = auto()
    """Something that is under way may yet help."""
    IDLE = auto()
    """Only the session can help."""


class _Delivery(Protocol):
    caught_up: bool
    waiting: dict[str, BaseCall]
    frames: dict[str | None, Frame]

    @property
    def order(self) -> Order: ...
    @property
    def timers(self) -> Timeouts: ...


class Replay:
    """How far an attempt has come through its record, and the calls that it holds back."""

    def __init__(self, attempt: BaseAttempt, activity: Activity, delivery: _Delivery) -> None:
        self._attempt, self._record = attempt, attempt.record
        self._activity, self._delivery = activity, delivery
        self.unclaimed: dict[str, None] = {}
        """Calls on record that this run has not asked for yet."""
        self.binding: dict[str, str | None] = {}
        """Those of them that bound the turn, and so hold back every new effect. Where a step's next
        try has to ask again, they hold back only effects inside that step, which is the value."""
        self._overruled: dict[str, Call] = {}
        """Denials that a new approval has taken the place of, by that approval."""
        self.approvals: dict[str, dict[str, None]] = {}
        """Those of them that are approvals, by name."""
        self.replaced: set[str] = set()
        """Approvals that were asked again with another preview, and answered."""
        self._asked_again: dict[str, Call] = {}
        """For each approval that was asked again, answered or not, the latest to stand for it."""
        self._undecided: dict[str, _Calls] = {}
        """Calls that could be on record under another task or preview, by family or by name."""
        self._early: _Calls = {}
        self._abandoned: _Calls = {}
        self._off_path: _Calls = {}
        self._refused: BaseCall | None = None
        self._was_kept_waiting = False
        self.code_changed = False
        """The code is known to differ from the record, so a new result need not wait for it."""
        self.progress_at = attempt.env.now()
        for call in self._record.calls.values():
            self.changed(call)

    # ---- What has been asked for ----

    def claim(self, id: str) -> None:
        if id in self.unclaimed:
            del self.unclaimed[id]
            self.binding.pop(id, None)
            self.progress_at = self._attempt.env.now()
            if (call := self._record.calls.get(id)) and call.kind == APPROVAL:
                self.approvals[call.name].pop(id, None)

    def claim_inside(self, id: str) -> None:
        """A call that has ended answers for the calls that it made."""
        for child in self._record.children.get(id, ()):
            self.pass_over(child)

    def pass_over(self, id: str) -> None:
        self.claim(id)
        self.claim_inside(id)

    def unclaim_inside(self, id: str | None, within: str | None = None) -> None:
        for child in self._record.children.get(id, ()):
            call = self._record.calls.get(child)
            if call and call.kind != TIMER and child not in self.replaced:
                self.unclaimed[child] = None
                if self._binds(call):
                    self.binding.setdefault(child, within)
                if call.kind == APPROVAL:
                    self.approvals.setdefault(call.name, {})[child] = None
            self.unclaim_inside(child, within)

    def changed(self, call: Call) -> None:
        if call.id in self.unclaimed and self._binds(call):
            self.binding[call.id] = None
        if call.kind == APPROVAL:
            self._note_asked_again(call)
        if call.kind == APPROVAL and call.finished:
            for id in call.spec.replaces or ():
                self.replaced.add(id)
                self.claim(id)
                if (old := self._record.calls.get(id)) and divergence.is_denial(old):
                    self._overruled[call.id] = old
            self.release()

    def _binds(self, call: Call) -> bool:
        if call.kind == APPROVAL:
            # For other code, it must make no difference whether the answer has come yet.
            return call.finished or (self._attempt.on_trial and call.status == STARTED)
        if call.kind in (QUESTION, RECEIVE):
            return self._attempt.on_trial and call.status in (STARTED, COMPLETED)
        return call.kind in ACTING and (call.kind != EFFECT or call.status != CLEARED)

    def _note_asked_again(self, approval: Call) -> None:
        for id in approval.spec.replaces or ():
            if self._asked_again.setdefault(id, approval).seq < approval.seq:
                self._asked_again[id] = approval

    def askings_of(self, id: str) -> list[str]:
        """The ids under which an approval has been asked, the latest first.

        One that this run has asked for already has turned out to be another question.
        """
        latest = self._asked_again.get(id)
        if not (latest and latest.id in self.unclaimed):
            family, earlier = family_of(id), (latest and latest.spec.replaces) or ()
            latest = self._record.calls.get(next((v for v in earlier if v.startswith(family)), id))
        return [latest.id, *(latest.spec.replaces or ())] if latest else [id]

    def doubt_about(self, effect: BaseCall) -> str | None:
        for id, denial in self._overruled.items():
            if not divergence.is_covered(effect, self._record.calls[id], self._record):
                return divergence.may_be_denied(denial)
        return None

    def unasked(self, inside: str | None = None, *, given_up_too: bool = False) -> list[Call]:
        """The calls of earlier attempts that this one has neither asked for nor gone past."""
        record, attempt, found = self._record, self._attempt.spec.attempt, []
        for id in self.unclaimed:
            call, mark = record.calls[id], record.marks.get(id, {})
            is_wanted = given_up_too or not ("abandoned" in mark or call.status == CLEARED)
            is_passed = mark.get("skipped") and id not in self.binding
            if is_wanted and not is_passed and call.seq < attempt:
                found += [call] if inside is None or inside in call.spec.inside else []
        return found

    def check_end(self, call: BaseCall | None, error: BaseException | None) -> None:
        """On trial: the agent or a call's function has ended, and must not be short of its record.

        To return without a step or a wait is harmless, as it is to return before a task that was
        left running has caught up. To raise before one is not.
        """
        ended = call.target if call else None
        unasked = self.unasked(ended)
        if not error:
            binding = (each for each in unasked if each.id in self.binding)
            unasked = [each for each in binding if not self._is_left_running(each, ended)]
        if unasked and not self._attempt.cancelling:
            self._attempt.fail(divergence.ended_early(call, error, unasked, self._record))

    def _is_left_running(self, call: Call, ended: str | None) -> bool:
        """Whether a call is to come from a task that the function of `ended` has not waited for,
        or from one that such a task has yet to start."""
        way = [*call.spec.inside, call.id]
        task = self._record.task_of(way[way.index(ended) + 1 if ended else 0]) or ""
        frame = self._delivery.frames.get(ended)
        if not (frame and frame.ids):
            return False
        paths = accumulate(task.rstrip("!").split("/"), "{}/{}".format)
        return any(
            branch.task and branch.task is not frame.task and not branch.task.done()
            for branch in filter(None, map(frame.ids.paths.get, paths))
        )

    def passes(self, sleep: BaseCall) -> bool:
        """Whether a new sleep's task had come further than this in an earlier attempt.

        It had if it has yet to ask for a call that binds the turn, or for a sleep that has ended.
        The new one then stands for that sleep.
        """

        def is_own(call: Call) -> bool:
            return (call.task, call.spec.inside) == (sleep.task, sleep.spec.inside)

        unasked = [*filter(is_own, self.unasked())]
        if any(self.binding.get(each.id, "") is None for each in unasked):
            return True
        if not (ended := [each for each in unasked if each.kind == SLEEP and each.finished]):
            return False
        before = self._attempt.spec.attempt
        asked = (each for each in self._record.calls.values() if each.id not in self.unclaimed)
        reached = max((each.seq for each in asked if each.seq < before and is_own(each)), default=0)
        if edited := next((each for each in ended if each.seq > reached), None):
            self.pass_over(edited.id)
        return edited is not None

    def was_an_effect(self, step: BaseCall) -> bool:
        """Whether a new step has the name and data of an unasked effect, which it would repeat."""
        return f"{call_family(step.parent.id, EFFECT, step.name, step.identity)}.0" in self.binding

    def missed_effects(self) -> list[Call]:
        """The unasked effects that a cancelled replay must get past to find its clean-up.

        It enters no effect again, nor a step whose result came after the cancel, so those inside
        one are not among them.
        """

        def is_not_entered(id: str) -> bool:
            call = self._record.calls.get(id)
            is_answered = call and call.finished and id not in self.unclaimed
            return bool(is_answered or (call and call.kind == EFFECT))

        return [
            each
            for each in self.unasked()
            if each.kind == EFFECT and self.binding.get(each.id, "") is None
            if not (each.spec.in_cleanup or any(map(is_not_entered, each.spec.inside)))
        ]

    def off_path(self) -> str | None:
        """How the replay differs, if a new call is held back."""
        if not self._off_path:
            return None
        recorded = map(self._record.calls.__getitem__, self.binding)
        return divergence.left_the_path(next(iter(self._off_path)), recorded)

    # ---- Holding calls back ----

    async def hold_undecided(self, call: BaseCall, name: str = "") -> None:
        """Waits for other tasks to claim the records that are like this call's."""
        group = name or call.family
        try:
            await _hold(call, self._undecided.setdefault(group, {}))
        finally:
            if not self._undecided.get(group):
                self._undecided.pop(group, None)

    async def hold_abandoned(self, call: BaseCall) -> None:
        await _hold(call, self._abandoned)

    async def hold_early(self, call: BaseCall) -> None:
        """Holds a call back until the results that are committed, which may cancel it, are in."""
        delivery = self._delivery
        while not delivery.caught_up or delivery.order.head() in delivery.order.offered:
            await _hold(call, self._early)

    async def hold_new(self, call: BaseCall, refuse: Callable[[BaseCall], None]) -> None:
        """Holds a new effect back until the replay has asked for all that bound the turn.

        On trial, one that follows an exception also waits for the sleeps and questions on record.
        It could be undoing the turn's work because of a fault that only this version has.
        """
        if self._attempt.on_trial and sys.exception():
            self.binding |= {each.id: None for each in self.unasked() if each.kind != STEP}
        if not self._delivery.caught_up:
            await self.hold_early(call)
        while call.record is None and self._holds_back(call):
            await _hold(call, self._off_path)
            if call is self._refused:
                refuse(call)
                raise asyncio.CancelledError
        if self._attempt.on_trial and not self._attempt.stopping:
            self._attempt.adopt()

    def _holds_back(self, call: BaseCall) -> bool:
        around = call.parent.path
        return any(within is None or within in around for within in self.binding.values())

    def release(self, claimed: BaseCall | None = None) -> None:
        """Lets go of the calls that have nothing left to wait for."""
        if claimed and self._undecided:
            if not ((ids := claimed.parent.ids) and ids.awaits_claim(claimed.family)):
                _wake(self._undecided.get(claimed.family, ()))
            if not self.approvals.get(claimed.name):
                _wake(self._undecided.get(claimed.name, ()))
        if self._off_path and next(iter(self.binding.values()), "") is not None:
            _wake(call for call in self._off_path if not self._holds_back(call))

    def release_early(self) -> bool:
        _wake(self._early)
        return bool(self._early)

    # ---- The way on ----

    def may_yet_ask(self, timeout: float | None = None) -> bool:
        waited = self._attempt.env.now() - self.progress_at
        return waited < (timeout or CATCH_UP_TIMEOUT) and bool(
            self._activity.will_have_results or self._activity.in_own_code()
        )

    def is_behind(self, result: Call) -> bool:
        """Whether a task may yet make a call that the first run had made before this result."""
        first = self._record.calls.get(next(filter(self._is_to_come, self.unclaimed), ""))
        return bool(first and first.seq < result.changed and self.may_yet_ask())

    def _is_to_come(self, id: str) -> bool:
        """A call is not if a replay has gone past it, or if one around it has its result."""
        call = self._record.target(id)
        around = map(self._record.calls.get, call.spec.inside if call else ())
        is_answered = any(outer and outer.finished for outer in around)
        return not (is_answered or self._record.marks.get(id, {}).get("skipped"))

    def would_raise_early(self) -> bool:
        """Whether the next result is an error or a timeout, and a slower task is behind it.

        If that ended the agent, its code would seem to lack the task's calls.
        """
        order = self._delivery.order
        head = order.head()
        call = self._record.target(head) if head in order.offered else None
        return bool(call and (call.status == FAILED or call.kind == TIMER) and self.is_behind(call))

    def still_reaching_cancel(self) -> bool:
        """A replay is cancelled where the first run was, and not before it has got there."""
        if not (self._attempt.spec.cancelled or self.unclaimed):
            return False
        timeout = self._attempt.env.cancel_timeout / 2
        return not (self._activity.calls and not self.unclaimed) and self.may_yet_ask(timeout)

    def unblock(self) -> Next:
        """Nothing can be handed over. Tries the ways on, from those that cannot go wrong."""
        order, timers = self._delivery.order, self._delivery.timers
        held = self._undecided or self._early or self._abandoned or self._off_path
        if not (held or self._result_is_awaited() or timers.unrecorded):
            return Next.IDLE
        head = order.head()
        if head and self._is_on_its_way(head):
            return Next.WAIT
        if head and self._pass_known_gap(head):
            return Next.GO_ON
        if self._is_kept_waiting():
            return Next.IDLE
        may_wait = self.may_yet_ask()
        if self._bring_forward(str(head), may_wait):
            return Next.GO_ON
        if self.code_changed and (plain := self._undecided_with_data()):
            self._decide(plain)
            return Next.GO_ON
        if may_wait:
            return Next.WAIT
        # A new step that is still running may only end by its timeout, and may lead back.
        if timers.record_stalled(anyway=not self.may_yet_ask(OWN_CODE_TIMEOUT)):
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
            self.progress_at = self._attempt.env.now()
        self._was_kept_waiting = is_kept
        return is_kept

    def _result_is_awaited(self) -> bool:
        """The changes of a call that was given up on are offered too, but no one waits for them."""
        return any(id not in self.unclaimed for id in self._delivery.order.offered)

    def _is_on_its_way(self, head: str) -> bool:
        """It has been asked for, and its call is about to wait for it."""
        call = self._record.target(head)
        waiting = call and self._delivery.waiting.get(call.id)
        return bool(waiting and waiting.id == head)

    def _pass_known_gap(self, head: str) -> bool:
        """No one is to ask for this result, or an unrecorded timeout came before it."""
        if not self._is_to_come(head):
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
            self.progress_at = self._attempt.env.now()
        elif (may_wait and not self.code_changed) or self._has_gone_past(head):
            return False
        else:
            self.code_changed = True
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
            if id not in self.unclaimed and (call := record.target(id))
            if call.changed < self._attempt.spec.attempt
        )

    def _leave_the_record(self) -> Next:
        """Takes one step off the recorded path. Each may make those after it needless."""
        delivery = self._delivery
        if groups := [each for each in self._undecided if not self._must_wait_for_results(each)]:
            self._decide(groups)
        elif self._undecided and not self._result_is_awaited():
            self._decide(list(self._undecided))
        elif self._early:
            delivery.caught_up = True
        elif self._result_is_awaited():
            delivery.order.skip(self._may_have_moved)
        elif self._abandoned:
            for call in list(self._abandoned):
                call.revive()
                call.wake()
        elif self._delivery.timers.unrecorded or self._owner_may_yet_ask():
            return Next.WAIT
        elif all(call in self._off_path or call.frame for call in self._activity.calls):
            self._stop_at(next(iter(self._off_path)))
        else:
            return Next.IDLE  # An answer could still lead back to the path.
        self.code_changed = True
        return Next.GO_ON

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
            self._refused = call
            call.wake()
        else:
            self._attempt.fail(str(self.off_path()))

    def _owner_may_yet_ask(self) -> bool:
        """Whether a task that made one of the binding calls is alive, and in its own code."""
        ids = (root := self._delivery.frames.get(None)) and root.ids
        if not ids or not self.may_yet_ask(OWN_CODE_TIMEOUT):
            return False
        owners = {str(self._record.calls[id].task).rstrip("!") for id in self.binding}
        return any(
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
        activity, held = self._activity, (self._early, self._off_path, *self._undecided.values())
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
            _wake(calls)

    def _replace(self, approvals: list[BaseCall]) -> None:
        for call in approvals:
            unasked = self.approvals.get(call.name, {})
            old = divergence.replaced_by(call, divergence.latest_askings(unasked, self._record))
            call.spec.replaces = [old.id, *(old.spec.replaces or ())] if old else []
            for id in call.spec.replaces:
                unasked.pop(id, None)
                self._delivery.order.drop(id)


async def _hold(call: BaseCall, among: _Calls) -> None:
    among[call] = None
    try:
        await call.wait()
    finally:
        among.pop(call, None)


def _wake(calls: Iterable[BaseCall]) -> None:
    for call in list(calls):
        call.wake()
