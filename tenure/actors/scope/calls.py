"""What every recorded call does: find its id, pass the gate, and wait for the session's word."""

from __future__ import annotations

import asyncio
from types import TracebackType

from tenure.actors.scope.attempt import CLAIMS, Attempt
from tenure.actors.scope.frames import Frame
from tenure.actors.scope.record import CALLS_MAX
from tenure.kernel import commands as c
from tenure.kernel.effects import Verdict
from tenure.kernel.errors import InvalidArgument, RateLimited
from tenure.kernel.events import Json, Payload
from tenure.kernel.identity import call_family
from tenure.kernel.model import FAILED, Call
from tenure.values.data import clean_text

NAME_MAX = 256
_SMALLEST_TIME_CHARGE = 0.05


class OpenCall:
    """A call from the moment the agent makes it until it returns. Use it in a `with`."""

    __slots__ = ("about", "attempt", "frame", "recorded")

    def __init__(self, attempt: Attempt, kind: str, name: str, identity: Json) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= NAME_MAX:
            raise InvalidArgument(
                f"A {kind}'s name must be text of 1 to {NAME_MAX} characters, not {name!r:.80}.",
                "The name is the first argument.",
            )
        calls, parent, name = attempt.record.calls, attempt.parent_frame(), clean_text(name)
        if len(calls) >= CALLS_MAX:
            raise RateLimited(
                f"A turn may make at most {CALLS_MAX:,} recorded calls.", "Go on in another turn."
            )
        family = call_family(parent.id, kind, name, identity)
        id = parent.next_id(family)
        # A step's next try reuses what its last one did, but tries again what failed in it.
        while parent.retrying and id in calls and calls[id].status == FAILED:
            attempt.record.claim(id)
            id = parent.next_id(family)
        self.attempt, self.frame = attempt, Frame(attempt, id, name, parent)
        self.about: Payload = {"call": id, "kind": kind, "name": name}
        if parent.parent:
            self.about["inside"] = list(parent.path)
        self.recorded: Call | None = calls.get(id)

    def __enter__(self) -> OpenCall:
        self.attempt.enter(self.frame)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        frame = self.frame
        self.attempt.exit(frame)
        if kind is asyncio.CancelledError and frame.parent:
            frame.parent.give_back(frame.id)

    async def reuse(self) -> Call | None:
        """The call's record, if it is finished. A fenced attempt is not even told that much."""
        attempt, call = self.attempt, self.recorded
        if attempt.stopping:
            await attempt.halt()
        if call is None:
            return None
        self._claim(call)
        if not call.finished:
            return None
        attempt.voice.reuse(self.frame, call)
        return call

    def _claim(self, call: Call) -> None:
        record = self.attempt.record
        if record.unclaimed:
            record.claim(call.id)
            if call.finished and (call is self.recorded or "by" in call.outcome):
                record.claim_inside(call.id)
            if not record.unclaimed:
                self.attempt.notify(CLAIMS)

    async def keep_to_path(self) -> None:
        """Holds a new effect back until the replay has asked for every effect on record."""
        record = self.attempt.record
        while self.recorded is None and record.unclaimed:
            record.held_back = self.about
            await self.attempt.wait(CLAIMS, self.frame)

    async def pay_for_time(self) -> None:
        attempt = self.attempt
        if not attempt.serial or attempt.runner.now() - attempt.metered_at > _SMALLEST_TIME_CHARGE:
            await self.settle(attempt.time_charge())

    async def settle(self, about: Payload | None = None) -> Call:
        """For calls that the session carries out itself: asks, and waits until it is finished."""
        attempt, about = self.attempt, about or self.about
        while True:
            await attempt.gate(self.frame)
            attempt.expect(about["call"])
            reply = await attempt.ask(c.Begin(attempt.plan.attempt, about))
            if reply is None:
                await attempt.disowned()
            verdict, call = reply
            if verdict is Verdict.READ:
                return self.keep(call)
            if verdict is Verdict.WAIT:
                await attempt.wait(about["call"], self.frame)

    def keep(self, call: Call) -> Call:
        self.attempt.record.calls[call.id] = call
        self._claim(call)
        return call
