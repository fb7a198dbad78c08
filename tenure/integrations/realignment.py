"""Keeps a framework's replay on its record when the framework's own course has changed.

One more middleware, or another `stream=`, changes in which tasks the framework works and how often
it stops to be noted. The calls that matter have keys, and are found anyway. The integration's own
calls between them have none, so once such a change is seen, they go by their place in the record.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from tenure.integrations.transcript import NOTE
from tenure.kernel.events import Json
from tenure.kernel.model import APPROVAL, CLEARED, Call
from tenure.turn.turn import Turn

T = TypeVar("T")


class Realignment:
    """One attempt's place in its record. It does next to nothing until it is turned on."""

    def __init__(self, turn: Turn) -> None:
        self._attempt = turn._attempt
        self.is_on = False

    @property
    def is_other_code(self) -> bool:
        return self._attempt.on_trial

    def turn_on(self) -> None:
        """The framework's course is seen to differ from the record."""
        self.is_on = True
        self._attempt.delivery.replaying().code_changed = True

    def unasked(self, *, ahead_too: bool = False) -> Iterator[Call]:
        """What the calling code's frame has yet to ask for, in the order that it was first made.

        A call that an earlier replay made `ahead` of the record has no place in that order.
        """
        attempt = self._attempt
        replay, frame = attempt.delivery.replay, attempt.frame()
        parent = frame.id if frame.call else None
        for id in replay.unclaimed if replay else ():
            call, mark = attempt.record.calls[id], attempt.record.marks.get(id, {})
            is_skipped = "skipped" in mark and call.name != NOTE  # Each note builds on the last.
            is_passed = is_skipped or "abandoned" in mark or call.status == CLEARED
            if call.parent == parent and (ahead_too or not (is_passed or call.spec.ahead)):
                yield call

    def next_call(self) -> Call | None:
        return next(self.unasked(), None)

    def pass_over(self, call: Call) -> None:
        """Goes past a step that this code will never ask for, and so saves the wait for it."""
        self._attempt.delivery.replaying().pass_over(call.id)
        self._attempt.delivery.order.drop(call.id)

    async def in_its_place(self, kind: str, name: str, make: Callable[[], Awaitable[T]]) -> list[T]:
        """The results of a call with no key: on new ground one, and else those next on record."""
        first = self.next_call() if self.is_on or self.is_other_code else None
        if first and not self.is_on and first.ref[1:] == (kind, name):
            task = self._attempt.frame().branch().path
            alike = (each for each in self.unasked() if each.ref[1:] == (kind, name))
            if all(each.task not in (task, None) for each in alike):
                self._take_task_of(first)
        if not (first and self.is_on):
            return [await make()]
        results, last = [], None
        while (call := self.next_call()) and call is not last and call.ref[1:] == (kind, name):
            self._take_task_of(last := call)
            results.append(await make())
        return results

    def find_approval(self, name: str, preview: Json) -> None:
        """Lets the calling task take the approval on record that is like the one it is to ask."""
        if self.is_on:
            wanted = APPROVAL, name, preview
            alike = [c for c in self.unasked() if (c.kind, c.name, c.spec.preview) == wanted]
            if alike and all(call.task != self._attempt.frame().branch().path for call in alike):
                self._take_task_of(alike[0])

    def _take_task_of(self, call: Call) -> None:
        frame = self._attempt.frame()
        if call.task is not None and frame.branch().path != call.task:
            frame.move(frame.branch(), call.task)
