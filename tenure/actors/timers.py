"""The durable timer: wakes each session when its `wake_at` comes, also after downtime.

The times are in the store, and the session decides what was due. So this actor holds one time,
may wake a session twice, and can be killed at any point.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

from tenure.actors.wiring import Notice
from tenure.kernel.events import SessionKey
from tenure.ports.runtime import Cancellable, Clock, Done, Executor, Scheduler
from tenure.ports.store import FIRST_KEY, WorkIndex
from tenure.supervision.actor import Actor
from tenure.supervision.address import Address

PAGE = 256
_CLOCK_CHECK_SECONDS = 2.0
"""The wall clock can step, so a long wait is cut into pieces. These cost no read."""
_PAGE_TIMEOUT_SECONDS = 1.0


class TimerService(Actor):
    """Reads the store's timers in order of time, a page at a time. A restart starts over."""

    def __init__(
        self,
        scheduler: Scheduler,
        readers: Executor,
        index: WorkIndex,
        clock: Clock,
        address: Address[None],
        wake: Callable[[SessionKey, Done], None],
    ) -> None:
        super().__init__(scheduler)
        self._readers, self._index, self._clock = readers, index, clock
        self._address, self._wake = address, wake
        self._cursor = (-inf, FIRST_KEY)
        """Every timer up to here has had its session woken."""
        self._next = -inf
        self._busy = False
        self._alarm: Cancellable | None = None

    def on_start(self) -> None:
        self._address.bind(self)
        self.tell(self._check)

    def on_stop(self) -> None:
        if self._alarm:
            self._alarm.cancel()

    def on_receive(self, message: float | Notice) -> None:
        """Takes a time at which a session has committed to wake, or a notice."""
        if message is Notice.CLOCK_JUMPED:
            self._check()
        elif isinstance(message, Notice):
            self._note(-inf)  # Another host's timers may have fallen to this one.
        else:
            self._note(message)

    def detail(self) -> dict[str, Any]:
        return {"next": self._next if abs(self._next) != inf else None}

    def _note(self, wake_at: float) -> None:
        self._cursor = min(self._cursor, (wake_at, FIRST_KEY))
        if wake_at < self._next:
            self._next = wake_at
            self._check()

    def _check(self) -> None:
        if self._busy or self._next == inf:
            return
        if self._alarm:
            self._alarm.cancel()
        wait = self._next - self._clock.now()
        if wait > 0:
            self._alarm = self.after(min(wait, _CLOCK_CHECK_SECONDS), self._check)
            return
        self._busy, self._next = True, inf
        start, self._cursor = self._cursor, (inf, FIRST_KEY)
        read = partial(self._index.timers, start, PAGE)
        self.offload(self._readers, read, partial(self._found, start))

    def _found(
        self,
        start: tuple[float, SessionKey],
        timers: list[tuple[float, SessionKey]],
        error: BaseException | None,
    ) -> None:
        if error:
            self._cursor, self._next = min(self._cursor, start), -inf
            self._alarm = self.after(_PAGE_TIMEOUT_SECONDS, self._go_on)
            return
        now = self._clock.now()
        due = [timer for timer in timers if timer[0] <= now]
        # `_note` may have pulled the cursor back during the read.
        self._cursor = min(self._cursor, due[-1] if due else start)
        if len(due) < len(timers):
            self._next = min(self._next, timers[len(due)][0])
        elif len(due) == PAGE:
            self._next = -inf
        self._wake_all(due)

    def _wake_all(self, due: list[tuple[float, SessionKey]]) -> None:
        """Waits for the page before reading the next, but not for a session that is stuck."""
        unanswered = len(due)
        if not due:
            return self._go_on()
        alarm = self._alarm = self.after(_PAGE_TIMEOUT_SECONDS, self._go_on)

        def woken(wake_at: float, _: object, error: BaseException | None) -> None:
            nonlocal unanswered
            unanswered -= 1
            if self._clock.now() < wake_at:  # The clock stepped back before it looked.
                self._note(wake_at)
            if not unanswered and self._alarm is alarm:
                self._go_on()

        for wake_at, key in due:
            self._wake(key, self.as_message(partial(woken, wake_at)))
        return None

    def _go_on(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._busy, self._alarm = False, None
        self._check()
