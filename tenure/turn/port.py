"""The boundary between agent code and its host. All that crosses it is data.

The host starts an attempt with an `AttemptSpec` and tells it things with `Signal`s, through
`Runner`. The attempt sends the kernel's commands, and the messages below, through `Host`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

from tenure.kernel.commands import Command
from tenure.kernel.events import SessionKey
from tenure.kernel.transaction import AttemptSpec
from tenure.ports.runtime import Done

Agent: TypeAlias = Callable[[Any], Any]
"""A function of one `Turn`, usually async."""

Agents: TypeAlias = Mapping[str, Agent]

Observe: TypeAlias = Callable[[str, str, AttemptSpec], AbstractContextManager[object]]
"""Given the kind and name of a turn, step or effect, makes the context that its code runs in."""


class Sender(NamedTuple):
    """Names an attempt. A session made after a deletion repeats its numbers, but not its `root`."""

    key: SessionKey
    root: str
    turn: int
    attempt: int


class ReadHistory(NamedTuple):
    last: int | None
    calls: bool


class CheckLease(NamedTuple):
    """Asks whether the session is still this host's. The reply is the next `lease`, or None."""

    lease: int


class RunEnded(NamedTuple):
    """Nothing more will come of the effect's run that a `Begin` named."""

    run: str


class ReplayText(NamedTuple):
    """The agent starts from the top, and will say again what listeners already have."""


class EmitText(NamedTuple):
    input_ids: tuple[str, ...]
    calls: tuple[str, ...]
    """The calls that the text was emitted inside of, outermost first."""
    text: str


class ReuseText(NamedTuple):
    """The last of `calls` is answered from the record. It said `text`, as far as that shows."""

    input_ids: tuple[str, ...]
    calls: tuple[str, ...]
    text: str


class RetractText(NamedTuple):
    """The call is about to run, so what it said in any earlier run no longer stands."""

    call: str


class KeepText(NamedTuple):
    input_ids: tuple[str, ...]


class SetPhase(NamedTuple):
    input_ids: tuple[str, ...]
    name: str
    progress: float | None


Text: TypeAlias = ReplayText | EmitText | ReuseText | RetractText | KeepText | SetPhase
Message: TypeAlias = Command | ReadHistory | CheckLease | RunEnded | Text


class Host(Protocol):
    def send(self, sender: Sender, messages: Sequence[Message], reply: Done | None = None) -> None:
        """Any thread may call this. Commands sent together share a commit, and `reply` gets the
        answer to the last. A command from a fenced attempt is answered with None."""
