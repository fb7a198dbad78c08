"""The facts about an attempt that all its parts share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any

from tenure.kernel.events import TurnAdopted
from tenure.kernel.transaction import AttemptSpec
from tenure.turn.channel import AttemptChannel
from tenure.turn.environment import Environment, RunningEffect
from tenure.turn.internals import Future, Task
from tenure.turn.jobs import Release, is_async
from tenure.turn.record import Record


class BaseAttempt(ABC):
    """An attempt as its parts see it. They read its flags, and ask only three things of it."""

    __slots__ = (
        "callbacks", "cancelled", "cancelling", "channel", "deadline", "effects", "env", "fenced",
        "in_agent", "on_trial", "record", "spec", "stopping", "task", "threads",
    )  # fmt: skip

    def __init__(self, env: Environment, spec: AttemptSpec) -> None:
        self.env, self.spec = env, spec
        # These are set on the session's thread, so that they hold even while the loop is blocked.
        self.stopping = self.fenced = self.cancelled = False
        """One that is `stopping` can start nothing. It is `fenced` if the session has said so."""
        self.cancelling = spec.cancelled is not None
        """With `cancelling` a cancel is committed, and with `cancelled` the agent has had it."""
        self.deadline = 0.0

    def begin(self) -> None:
        """Makes the attempt's parts, on the agent's loop, since a long record takes its time."""
        self.record, self.channel = Record(self.spec), AttemptChannel(self.env, self.spec)
        self.task: Task | None = None
        self.threads: set[Future] = set()
        self.effects: dict[RunningEffect, None] = {}
        self.in_agent = False
        self.on_trial = (self.is_other_code or self.env.is_dry) and not self.cancelling
        """Other code has had a part in the record, and this run has started nothing that binds the
        turn. So if it leaves the recorded path, the turn can be held as it was."""
        self.callbacks = 0
        """How many loop callbacks the turn has scheduled while it is watched for going quiet."""

    @property
    def is_other_code(self) -> bool:
        spec, version = self.spec, self.env.app_version
        return version is not None and bool(spec.adopted_by or spec.began_on != version)

    def adopt(self) -> None:
        """Ends the trial, as the turn is about to be bound by this version's own calls."""
        spec, version, self.on_trial = self.spec, self.env.app_version, False
        if version and version != (spec.adopted_by or spec.began_on):
            self.channel.mark(TurnAdopted(spec.turn, version))

    def invoke(
        self,
        fn: Callable[..., Any],
        args: tuple[object, ...],
        running: set[Future],
        called_off: Callable[[], bool] | None = None,
        reserved: Release | None = None,
    ) -> Awaitable[Any]:
        """Calls a user's function: on the loop if it is async, or else in a thread.

        A sync function does not start if it is `called_off`, which by default a fence does.
        """
        if is_async(fn):
            return fn(*args)  # type: ignore[no-any-return]
        called_off = called_off or (lambda: self.stopping)
        return self.env.threads.run(self.spec, running, fn, args, called_off, reserved)

    @abstractmethod
    def track(self, task: Task, on_done: Callable[[], object]) -> None:
        """Counts a task as one of the turn's."""

    @abstractmethod
    def fail(self, error: str) -> None:
        """Ends the turn in a way that the agent cannot catch. On trial, the turn is held."""

    @abstractmethod
    def suspend(self) -> None:
        """Gives up the slot. The attempt goes on where it is if the session resumes it in time."""
