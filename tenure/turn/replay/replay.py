"""What a replay has still to ask for, and the calls that wait for it to do so.

The next result on record may be one that the agent has not asked for. While a task is in its own
code it may yet ask, for up to `CATCH_UP_TIMEOUT`. Otherwise the code has changed, and `unblocking`
finds the way on.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Iterable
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
from tenure.turn.replay.order import Order

CATCH_UP_TIMEOUT = 3.0
"""How long a replay waits for the next call on record to be asked for."""

_Calls: TypeAlias = "dict[BaseCall, None]"


class _Delivery(Protocol):
    caught_up: bool
    frames: dict[str | None, Frame]

    @property
    def order(self) -> Order: ...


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
        self.undecided: dict[str, _Calls] = {}
        """Calls that could be on record under another task or preview, by family or by name."""
        self.early: _Calls = {}
        self.abandoned: _Calls = {}
        self.new: _Calls = {}
        """The calls that `hold_early`, `hold_abandoned` and `hold_new` are holding."""
        self.refused: BaseCall | None = None
        self.let_go: BaseCall | None = None
        """Of the new ones, one that is to be refused, and one that is to go ahead of the record."""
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
        if not self.new:
            return None
        recorded = map(self._record.calls.__getitem__, self.binding)
        return divergence.left_the_path(next(iter(self.new)), recorded)

    # ---- Holding calls back ----

    async def hold_undecided(self, call: BaseCall, name: str = "") -> None:
        """Waits for other tasks to claim the records that are like this call's."""
        group = name or call.family
        try:
            await _hold(call, self.undecided.setdefault(group, {}))
        finally:
            if not self.undecided.get(group):
                self.undecided.pop(group, None)

    async def hold_abandoned(self, call: BaseCall) -> None:
        await _hold(call, self.abandoned)

    async def hold_early(self, call: BaseCall) -> None:
        """Holds a call back until the results that are committed, which may cancel it, are in."""
        delivery = self._delivery
        while not delivery.caught_up or delivery.order.head() in delivery.order.offered:
            await _hold(call, self.early)

    async def hold_new(self, call: BaseCall, refuse: Callable[[BaseCall], None]) -> None:
        """Holds a new effect back until the replay has asked for all that bound the turn.

        On trial, one that follows an exception also waits for the sleeps and questions on record.
        It could be undoing the turn's work because of a fault that only this version has.
        """
        if self._attempt.on_trial and sys.exception():
            self.binding |= {each.id: None for each in self.unasked() if each.kind != STEP}
        if not self._delivery.caught_up:
            await self.hold_early(call)
        while call.record is None and call is not self.let_go and self._holds_back(call):
            await _hold(call, self.new)
            if call is self.refused:
                refuse(call)
                raise asyncio.CancelledError
        if self._attempt.on_trial and not self._attempt.stopping:
            self._attempt.adopt()

    def _holds_back(self, call: BaseCall) -> bool:
        around = call.parent.path
        return any(within is None or within in around for within in self.binding.values())

    def release(self, claimed: BaseCall | None = None) -> None:
        """Lets go of the calls that have nothing left to wait for."""
        if claimed and self.undecided:
            if not ((ids := claimed.parent.ids) and ids.awaits_claim(claimed.family)):
                _wake(self.undecided.get(claimed.family, ()))
            if not self.approvals.get(claimed.name):
                _wake(self.undecided.get(claimed.name, ()))
        if self.new and next(iter(self.binding.values()), "") is not None:
            _wake(call for call in self.new if not self._holds_back(call))

    def holds_any(self) -> bool:
        return bool(self.undecided or self.early or self.abandoned or self.new)

    def release_early(self) -> bool:
        _wake(self.early)
        return bool(self.early)

    # ---- Waiting for a slower task ----

    def may_yet_ask(self, timeout: float | None = None) -> bool:
        waited = self._attempt.env.now() - self.progress_at
        return waited < (timeout or CATCH_UP_TIMEOUT) and bool(
            self._activity.will_have_results or self._activity.in_own_code()
        )

    def is_behind(self, result: Call) -> bool:
        """Whether a task may yet make a call that the first run had made before this result."""
        first = self._record.calls.get(next(filter(self.is_to_come, self.unclaimed), ""))
        return bool(first and first.seq < result.changed and self.may_yet_ask())

    def is_to_come(self, id: str) -> bool:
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


async def _hold(call: BaseCall, among: _Calls) -> None:
    among[call] = None
    try:
        await call.wait()
    finally:
        among.pop(call, None)


def _wake(calls: Iterable[BaseCall]) -> None:
    for call in list(calls):
        call.wake()
