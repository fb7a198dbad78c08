"""A call's share of a shared limit: waiting for it without a slot, and giving it back."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from typing import Any

from tenure.kernel import commands as c
from tenure.kernel.errors import InvalidArgument
from tenure.turn.attempt import GATE
from tenure.turn.calls.open_call import OpenCall
from tenure.turn.port import UseLimit
from tenure.values.retry_after import RETRY_AFTER_MAX, retry_after


async def take_share(call: OpenCall, limit: str) -> Share:
    """Waits for a share for one run of the call. If the gate has shut by then, it waits again."""
    attempt = call.attempt
    while True:
        await attempt.gate(call)
        if attempt.channel.suspended:
            await attempt.ask(c.CheckOwner(attempt.spec.attempt))  # The log must say why it waits.
        share = Share(call, limit)
        try:
            await share.wait()
            await attempt.check_open(call)
        except BaseException:
            share.give_back()
            raise
        if call.finished or attempt.lets_through(call):
            return share
        share.give_back()


class Share:
    """The right to run a call once under a limit.

    A call inside one that holds the same limit would wait for it for good. So it runs on that
    call's share, one at a time, and waits only for `per_minute`.
    """

    def __init__(self, call: OpenCall, limit: str) -> None:
        self._call, self._attempt, self.limit = call, call.attempt, limit
        call.attempt.runs += 1
        self._number = call.attempt.runs
        self._outer = next((each for each in shares_around(call) if each.limit == limit), None)
        self._lending, self._borrowed = asyncio.Lock(), False
        self._over = False
        self.threads = _Threads(call.attempt.threads)

    async def wait(self) -> None:
        attempt = self._attempt
        if self._outer:
            self._borrowed = await self._outer._lending.acquire()
        around = limits_around(self._call)
        take = UseLimit("take", self._number, self.limit, nested=bool(self._outer), around=around)
        answer = attempt.channel.request(take)
        if not self._outer:
            await self._queue_for(answer)
        granted = await answer
        if attempt.stopping or granted is None:
            await attempt.disowned()
        if isinstance(granted, str):
            raise _out_of_order(self.limit, granted)
        if granted is not True:
            raise _unknown(self.limit, granted)
        if attempt.channel.suspended:
            await self._wait_for_slot()

    async def _queue_for(self, answer: asyncio.Future[Any]) -> None:
        """The call counts as waiting meanwhile, so that its turn can be suspended."""
        call, queued = self._call, self._attempt.activity.queued

        def answered(_: object) -> None:
            if call in queued:
                call.wake()

        self._attempt.env.hooks.when_done(answer, answered)
        queued[call] = self.limit
        try:
            while not answer.done():
                await call.wait()
        finally:
            del queued[call]

    async def _wait_for_slot(self) -> None:
        """A pause ends this wait too, since a paused session must not keep a share."""
        attempt = self._attempt
        attempt.channel.tell(c.CheckOwner(attempt.spec.attempt))
        while attempt.channel.suspended and attempt.lets_through(self._call):
            with attempt.activity.watching(GATE, self._call):
                await self._call.wait()

    def start(self, run: str = "") -> None:
        """The call's function is about to be called, perhaps as the `run` of an effect."""
        self._call.share = self
        self._attempt.channel.send(UseLimit("start", self._number, self.limit, run=run))

    def keep_for(self, run: str) -> None:
        """An effect is about to start in a worker, whose word of that may come after a fence."""
        self._attempt.channel.send(UseLimit("keep", self._number, self.limit, run=run))

    def lend(self, child: str) -> None:
        """The call is about to wait for that sub-agent, whose own calls may run on this share."""
        self._attempt.channel.send(UseLimit("lend", self._number, self.limit, child=child))

    def note_failure(self, error: BaseException | None) -> None:
        """Holds the limit's other calls back, if the error's response asks for a wait."""
        if error and (seconds := min(retry_after(error), RETRY_AFTER_MAX)):
            self._attempt.channel.send(UseLimit("hold", self._number, self.limit, hold=seconds))

    def give_back(self, *_: object) -> None:
        """A sync function that has been given up on keeps the share until it really ends."""
        if running := [thread for thread in self.threads if not thread.done()]:
            self._attempt.channel.send(UseLimit("keep", self._number, self.limit))
            return self._attempt.env.hooks.when_done(running[0], self.give_back)
        if not self._over:
            self._over = True
            self._attempt.channel.send(UseLimit("return", self._number, self.limit))
            if self._call.share is self:
                self._call.share = None
            if self._outer and self._borrowed:
                self._outer._lending.release()
        return None


class _Threads(set[asyncio.Future[Any]]):
    """The threads of one call, which are also among those of its attempt."""

    def __init__(self, among: set[asyncio.Future[Any]]) -> None:
        self._among = among

    def add(self, thread: asyncio.Future[Any]) -> None:
        super().add(thread)
        self._among.add(thread)
        thread.add_done_callback(self._among.discard)


def shares_around(call: OpenCall) -> Iterator[Share]:
    """The shares of the calls that this one is inside of, the nearest first."""
    outer = call.parent.call
    while outer:
        if isinstance(outer.share, Share):
            yield outer.share
        outer = outer.parent.call


def limits_around(call: OpenCall) -> tuple[str, ...]:
    """The limits of the calls that this one is inside of, in its turn and in those above it."""
    own = (share.limit for share in shares_around(call))
    return tuple(dict.fromkeys([*own, *(call.attempt.spec.limits or ())]))


def _out_of_order(inner: str, outer: str) -> InvalidArgument:
    return InvalidArgument(
        f"A call under limit {inner!r} is inside one under {outer!r}, but the setting `limits` "
        f"lists {inner!r} first. Limits that are nested in both orders can deadlock.",
        f"List {outer!r} before {inner!r} in `limits`, or move the inner call out of the outer.",
    )


def _unknown(limit: str, known: list[str]) -> InvalidArgument:
    example = {limit: {"concurrency": 20}}
    return InvalidArgument(
        f"There is no limit {limit!r}.",
        f"The setting `limits` has: {', '.join(known)}." if known else f"Set limits={example}.",
    )
