"""Which call is this? A frame for each call under way, and a replay-proof id for each frame."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from heapq import heappop, heappush
from typing import TYPE_CHECKING, Any

from tenure.kernel.errors import Conflict
from tenure.kernel.events import Json
from tenure.values.data import identity_of

if TYPE_CHECKING:
    from tenure.actors.scope.attempt import Attempt

current: ContextVar[Frame | None] = ContextVar("tenure_frame", default=None)


class Frame:
    """The agent function itself, or one recorded call in it."""

    __slots__ = (
        "action_id",
        "attempt",
        "first",
        "id",
        "name",
        "over",
        "parent",
        "retrying",
        "spare",
        "taken",
        "task",
        "waits",
    )

    def __init__(self, attempt: Attempt, id: str, name: str, parent: Frame | None) -> None:
        self.attempt, self.id, self.name, self.parent = attempt, id, name, parent
        self.action_id: str | None = parent.action_id if parent else None
        self.retrying: bool = parent.retrying if parent else False
        self.task: asyncio.Task[Any] | None = None
        self.first: Frame | None = None
        """The frame of the call's first run, which counts the `waits` of all its runs."""
        self.waits = 0
        self.over = False
        self.taken: dict[str, int] = {}
        self.spare: dict[str, list[int]] | None = None

    @property
    def path(self) -> tuple[str, ...]:
        """The ids of this call and of those it is nested in, outermost first."""
        return (*self.parent.path, self.id) if self.parent else ()

    def again(self) -> Frame:
        """A frame for another run of the same call. Its nested calls count from the start."""
        frame = Frame(self.attempt, self.id, self.name, self.parent)
        frame.first = self
        return frame

    def next_id(self, family: str) -> str:
        if self.spare and self.spare.get(family):
            return f"{family}.{heappop(self.spare[family])}"
        occurrence = self.taken.get(family, 0)
        self.taken[family] = occurrence + 1
        return f"{family}.{occurrence}"

    def give_back(self, id: str) -> None:
        """The agent stopped waiting for this call. Asking for it again joins it, not repeats it."""
        family, _, occurrence = id.rpartition(".")
        self.spare = self.spare or {}
        heappush(self.spare.setdefault(family, []), int(occurrence))


def arguments_of(fn: Callable[..., object], args: tuple[object, ...]) -> Json:
    """The data that a call is given, counting what `functools.partial` has bound."""
    if isinstance(fn, partial):
        args = (*fn.args, *args, fn.keywords) if fn.keywords else (*fn.args, *args)
    return identity_of(list(args)) if args else []


def action_id() -> str:
    """The running effect's id, for the remote side's idempotency key. Replays get the same."""
    frame = current.get()
    if frame is None or frame.action_id is None:
        raise Conflict(
            "There is an action id only inside an effect.",
            "Call tenure.action_id() in the function that you give to turn.effect.",
        )
    return frame.action_id
