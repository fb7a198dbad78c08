"""What every recorded call does: claim an id, pass the gate, and wait for its result's turn."""

from __future__ import annotations

import asyncio
from types import TracebackType
from typing import Any, NoReturn

from msgspec.structs import replace

from tenure.kernel import commands as c
from tenure.kernel import events as e
from tenure.kernel import reopening
from tenure.kernel.errors import (
    ERROR_BY_CODE,
    ChildFailed,
    Conflict,
    EffectFailed,
    InvalidArgument,
    RateLimited,
)
from tenure.kernel.events import CallSpec, Json, Payload
from tenure.kernel.identity import call_family
from tenure.kernel.model import (
    APPROVAL,
    CHILD,
    CLEANUP,
    CLEARED,
    COMPLETED,
    QUESTION,
    RECEIVE,
    SLEEP,
    STEP,
    Call,
)
from tenure.kernel.rules.effects import Instruction
from tenure.turn.attempt import Attempt
from tenure.turn.frames import BaseCall, CallIds
from tenure.turn.record import CALLS_MAX
from tenure.turn.replay import causes
from tenure.turn.replay.identity import claim
from tenure.turn.replay.lookalikes import Fingerprint
from tenure.turn.scope import in_cleanup
from tenure.values import exceptions
from tenure.values.data import clean_text
from tenure.values.returns import Returns

NAME_MAX = 256
SHOW_STEPS_AFTER = 5.0
"""How long a step's start waits for a commit to ride with. Operators must see a step that hangs."""
_SMALLEST_TIME_CHARGE = 0.05
_NEVER_JOINED = (APPROVAL, QUESTION, RECEIVE, SLEEP, CLEANUP)


class OpenCall(BaseCall):
    """A call from the moment the agent makes it until it returns. Use it in a `with`."""

    attempt: Attempt

    def __init__(
        self, attempt: Attempt, kind: str, name: str, identity: Json, given: Fingerprint = ()
    ) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= NAME_MAX:
            raise InvalidArgument(
                f"A {kind}'s name must be text of 1 to {NAME_MAX} characters, not {name!r:.80}.",
                "The name is the first argument.",
            )
        parent = self.parent = attempt.frame()
        if len(attempt.record.calls) >= CALLS_MAX:
            raise RateLimited(
                f"A turn may make at most {CALLS_MAX:,} recorded calls.", "Go on in another turn."
            )
        if attempt.state:
            attempt.state.check()
        self.attempt, self.kind, self.name, self.given = attempt, kind, clean_text(name), given
        self.family, self.identity = call_family(parent.id, kind, self.name, identity), identity
        self.branch, self.in_cleanup = parent.branch(), in_cleanup()
        self.id = self.target = ""
        self.frame = None
        self.waits = 0
        self.abandoned = False
        self.committing = False
        """It is a step whose result is on its way to the session."""
        self.wants_result = self._announced = self._idle = self._woken = False
        self._waiter: asyncio.Future[bool] | None = None
        self.spec = CallSpec("", kind, self.name, list(parent.path), self.in_cleanup)

    def __enter__(self) -> OpenCall:
        self.attempt.activity.open(self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        attempt = self.attempt
        attempt.activity.close(self)
        if kind is asyncio.CancelledError and self.id and not attempt.stopping:
            self._abandon()
        attempt.delivery.closed(self, handed_over=kind is None)
        self.frame = None

    @property
    def ids(self) -> CallIds:
        return self.parent.ids or self.attempt.delivery.enter(self.parent)

    # ---- Claiming an id ----

    def allow_for_added_fields(self, value: object) -> None:
        """Takes the identity that it has on record, if models in `value` have gained fields."""
        parent, ids, replay = self.parent.id, self.ids, self.attempt.delivery.replaying()
        if not ids.on_record or self.family in ids.families:
            return

        def is_on_record(identity: Json) -> bool:
            return call_family(parent, self.kind, self.name, identity) in ids.families

        left = filter(None, map(self.attempt.record.calls.get, replay.unclaimed))
        if self.family not in ids.older and any(each.name == self.name for each in left):
            from tenure.turn.replay import added_fields  # Only a changed call needs it.

            ids.older[self.family] = added_fields.as_recorded(value, self.identity, is_on_record)
        if (older := ids.older.get(self.family)) is not None:
            self.family, self.identity = call_family(parent, self.kind, self.name, older), older

    async def claim(self) -> None:
        """Takes the call's id: on a replay the one that it has on record, or else a new one."""
        attempt, parent, branch = self.attempt, self.parent, self.branch
        record = attempt.record
        if attempt.shut:
            await attempt.check_open(self)
        ids = parent.ids or attempt.delivery.enter(parent)
        if ids.on_record:
            replay = attempt.delivery.replaying()
            while not (id := claim(ids, self, replay.pass_over, replay.askings_of)):
                await replay.hold_undecided(self)
        else:
            ids.taken.add(id := ids.next_number(self.family))
        self.id = self.target = self.spec.call = id
        self.spec.task = self.task
        if id in record.calls or id in record.marks:
            self._follow_record()
        else:
            branch.on_record = False
        if attempt.env.after_claim:
            attempt.env.after_claim(self)
        attempt.delivery.claimed(self)
        if parent.call:
            parent.call.announce()
        if branch.timers or branch.parent:
            attempt.timers.enclose(self)
        while self.abandoned:
            await attempt.delivery.replaying().hold_abandoned(self)
        # A crash can leave the first number unused while later ones are on record.
        is_first = id.endswith(".0") and not (ids.on_record and self.family in ids.families)
        if not is_first and self.target == id and id not in record.calls:
            await self._join_lookalike()

    def announce(self) -> None:
        if self.kind == STEP and not (self._announced or self.attempt.stopping):
            self._announced = True
            started = c.RecordStep(self.attempt.spec.attempt, e.ItemStarted(*self.spec.values()))
            self.attempt.channel.ride(started)
            self.attempt.channel.flush_within(SHOW_STEPS_AFTER)
            if self.parent.call:
                self.attempt.record.mark(self.id, self._whereabouts())

    def _follow_record(self) -> None:
        record = self.attempt.record
        self.target = self.spec.call = record.marks.get(self.id, {}).get("joins", self.id)
        self.attempt.lookalikes.join(self.family, self.target)
        after = record.abandoned_after(self.id)
        if after is not None and after == self.parent.rejoined:
            self.revive()
        else:
            self.abandoned = after is not None
        if not self.abandoned and (self.record is None or self.record.status == CLEARED):
            self.branch.on_record = False

    async def _join_lookalike(self) -> None:
        """Takes up an earlier call that the agent has given up on, if this one is the same."""
        attempt = self.attempt
        if self.kind in _NEVER_JOINED:
            return
        if len(attempt.activity.calls) > len(self.parent.path) + 1:
            await attempt.activity.quiet()  # A cancel may be on its way to that call.
        target = attempt.lookalikes.to_join(self.family, self.given)
        if target is None:
            return
        del attempt.delivery.waiting[self.id]
        self.target = self.spec.call = target
        attempt.delivery.waiting[target] = self
        attempt.lookalikes.join(self.family, target)
        self.committing = target in attempt.lookalikes.committing
        facts = self._whereabouts()
        attempt.record.mark(self.id, facts | {"joins": target})
        attempt.channel.mark(e.ItemJoined(self.id, self.kind, self.name, **facts, joins=target))
        if self.finished:
            attempt.delivery.order.unplace(self.id)

    def revive(self) -> None:
        attempt, self.abandoned = self.attempt, False
        marks = attempt.record.marks
        marks[self.id] = reopening.without(marks[self.id], "abandoned")
        attempt.channel.mark(e.ItemJoined(self.id, self.kind, self.name, joins=self.id))

    def _abandon(self) -> None:
        attempt = self.attempt
        if self.kind not in _NEVER_JOINED:
            attempt.lookalikes.abandon(self.family, self.spec, self.given)
            if self.committing:
                attempt.lookalikes.committing.add(self.target)
        if not self.abandoned and (self.in_cleanup or not attempt.cancelled):
            after, facts = attempt.delivery.order.last, self._whereabouts()
            attempt.record.mark(self.id, facts | {"abandoned": after})
            abandoned = e.ItemAbandoned(self.id, self.kind, self.name, **facts, after=after)
            # If a fault of this version's has caused it, nothing is to be called off.
            in_doubt = attempt.on_trial and not attempt.delivery.caught_up
            attempt.channel.mark(abandoned, urgent=self.kind != STEP and not in_doubt)

    def _whereabouts(self) -> Payload:
        task = self.attempt.record.task_of(self.id)
        inside = {"inside": self.spec.inside} if self.parent.call else {}
        return {"task": self.task if task is None else task} | inside

    # ---- Waiting ----

    async def wait(self) -> None:
        if not self._woken:
            await self._sleep(for_result=False)
        self._woken = False

    async def stay_unrun(self) -> NoReturn:
        """In a check, waits for good where a function would run."""
        while True:
            await self.wait()

    def wake(self) -> None:
        if self.wants_result and self.finished and not self.attempt.stopping:
            self._offer()
        elif self._waiter and not self._waiter.done():
            self._waiter.set_result(False)
        else:
            self._woken = True

    async def result(self) -> Call:
        """Waits for the call to finish, and then for its place in the order."""
        while not await self._sleep(for_result=True):
            pass
        return self.attempt.record.calls[self.target]

    def can_take_result(self) -> bool:
        return self.wants_result and not (self._waiter and self._waiter.done())

    def hand_over(self) -> None:
        attempt, waiter = self.attempt, self._waiter
        try:
            attempt.delivery.apply(self.parent, attempt.record.calls[self.target])
        except Conflict as conflict:
            causes.tag(conflict, self.target)
            if waiter and not waiter.done():
                waiter.set_exception(conflict)
        if waiter and not waiter.done():
            waiter.set_result(True)

    def _offer(self) -> None:
        self._set_idle(True)
        self.attempt.delivery.offer(self.id, self.hand_over)

    async def _sleep(self, *, for_result: bool) -> bool:
        attempt, waiters = self.attempt, self.attempt.activity.waiters
        if attempt.stopping:
            await attempt.halt()
        waiter = self._waiter = attempt.env.loop.create_future()
        waiters.add(waiter)
        self.wants_result = for_result
        if not for_result:
            self._set_idle(True)
            attempt.delivery.reconsider()
        elif self.finished:
            self._offer()
        try:
            handed_over: bool = await waiter
        finally:
            waiters.remove(waiter)
            self._waiter, self.wants_result = None, False
            if self._idle:
                self._set_idle(False)
        if attempt.stopping:
            await attempt.halt()
        return handed_over

    def _set_idle(self, idle: bool) -> None:
        if idle != self._idle:
            self._idle = idle
            self.attempt.activity.count_wait(self, 1 if idle else -1)

    # ---- Asking the session ----

    async def pay_for_time(self) -> None:
        meter = self.attempt.activity
        if meter.unpaid() > _SMALLEST_TIME_CHARGE or not meter.has_charged:
            charge = meter.time_charge()
            charge.in_cleanup = self.in_cleanup
            with meter.watching(charge.call, self):
                await self.settle(charge)

    async def settle(self, spec: CallSpec, timeout: float | None = None) -> None:
        """For calls that the session carries out itself: asks, and waits until it is finished."""
        attempt = self.attempt
        calls, id = attempt.record.calls, spec.call
        while not ((record := calls.get(id)) and record.finished):
            if record and record.blocks:
                await self.wait()
                continue
            if record and record.status == CLEARED:
                await attempt.delivery.replaying().hold_early(self)
            if attempt.shut:
                await attempt.gate(self)
                if self.finished:
                    return
            if self.kind in (APPROVAL, QUESTION) and (timers := attempt.timers.cancelling(self)):
                spec = replace(spec, timers=timers)
            begin = c.Begin(
                attempt.spec.attempt,
                spec,
                timeout=timeout,
                content=self.content,
                limits=self.limits,
            )
            instruction, record = await attempt.ask(begin)
            if record:
                record = attempt.record.keep(record)
            if instruction is Instruction.WAIT and (record is None or record.blocks):
                await self.wait()

    def read(self, record: Call, returns: Returns) -> Any:
        """Returns or raises what a finished call has on record."""
        outcome = record.outcome
        if record.status == COMPLETED:
            try:
                return returns.restore(outcome.result, f"The recorded result of {self.name!r}")
            except InvalidArgument as misfit:
                attempt = self.attempt
                is_old = record.changed < attempt.spec.attempt and not outcome.answer
                if not (attempt.on_trial and is_old):
                    raise
                attempt.fail(misfit.message)
                raise asyncio.CancelledError from None
        if outcome.error:
            error = exceptions.rebuild(outcome.error)
        elif refusal := outcome.refusal:
            error = ERROR_BY_CODE[refusal["code"]](outcome.reason or "", refusal["suggestion"])
        elif record.kind in (QUESTION, RECEIVE):
            error = TimeoutError(outcome.reason)
        else:
            error = (ChildFailed if record.kind == CHILD else EffectFailed)(outcome.reason or "")
        causes.tag(error, record.id)
        raise error
