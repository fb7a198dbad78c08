"""The boundary between agent code and its host. All that crosses it is data.

The host starts an attempt with an `AttemptSpec` and tells it things with `Directive`s, through
`AttemptRunner`. The attempt sends the kernel's commands and the messages below through `HostPort`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from tenure.kernel.commands import Command
from tenure.kernel.events import Json, Payload, SessionKey
from tenure.kernel.model import Call
from tenure.kernel.results import PastTurn
from tenure.kernel.transaction import AttemptSpec, Directive
from tenure.ports.runtime import Done

Agent: TypeAlias = Callable[[Any], Any]
"""A function of one `Turn`, usually async."""

Agents: TypeAlias = Mapping[str, Agent]

CHECK_TIMEOUT = 5.0
"""An input that is not checked by then is refused, and may be sent again."""

Observe: TypeAlias = Callable[[str, str, AttemptSpec], AbstractContextManager[object]]
"""Given the kind and name of a turn, step or effect, makes the context that its code runs in."""


class AttemptId(NamedTuple):
    """Names an attempt. A session made after a deletion repeats its numbers, but not its `root`."""

    key: SessionKey
    root: str
    turn: int
    attempt: int


class ReadHistory(NamedTuple):
    """Asks for the `last` so many finished turns, or for all, and perhaps for their `calls`."""

    last: int | None
    calls: bool
    skip: list[list[int]]
    """The ranges of rewound turns to leave out."""
    bookmark: Payload | None = None
    """From the last reply, or empty. It asks only for the turns that the reader lacks."""


class CheckLease(NamedTuple):
    """Asks whether the session is still this host's. The reply is the next `lease`, or None."""

    lease: int


class CheckRun(NamedTuple):
    """Asks whether a worker still has the turn, just before the function of an effect's run starts.

    If the worker is lost before the host has said yes, the run is known not to have started.
    """

    run: str


class RunEnded(NamedTuple):
    """Nothing more will come of the effect's run that a `Begin` named."""

    run: str


class EditText(NamedTuple):
    """A change to the turn's transcript.

    - `emit` adds `text`.
    - `reuse` says that the last of `calls` is answered from the record, so what it once said
      stands. That was `text`, as far as the record shows.
    - `retract` says that the last of `calls` is about to run, so what it once said is void.
    - `replay` says that the agent starts from the top, and will repeat what listeners have.
    - `keep` asks for the text to be stored if the turn is cancelled.
    """

    verb: Literal["emit", "reuse", "retract", "replay", "keep"]
    input_ids: tuple[str, ...]
    calls: tuple[str, ...] = ()
    """The calls that the text is emitted inside of, outermost first."""
    text: str = ""


class SetPhase(NamedTuple):
    """Tells listeners what the turn is doing."""

    input_ids: tuple[str, ...]
    name: str
    progress: float | None
    reasoning: str = ""


class UseLimit(NamedTuple):
    """A step in the life of one call's share of a shared limit.

    - `take` asks for it. The reply is True once it is granted, or None if the wait is over with no
      grant. If there is no such limit, it is the names of those that there are. If a limit
      `around` the call may not have this one inside it, the reply is that limit's name.
    - `start` says that the call begins. With a `run`, the share lasts until that one's `RunEnded`.
    - `lend` says that the call waits for the sub-agent `child`, which may borrow the share.
    - `keep` says that a thread still uses the share, which then lasts until its `return`. With
      a `run`, it says that one is about to, and the share lasts until that one's `RunEnded`.
    - `hold` says that the provider wants no calls for `hold` seconds.
    - `return` gives the share back, or leaves the queue for it.
    """

    verb: Literal["take", "start", "lend", "keep", "hold", "return"]
    share: int
    """Numbers the share within its attempt."""
    limit: str
    nested: bool = False
    """The call is inside one that holds a share of the limit."""
    run: str = ""
    hold: float = 0.0
    child: str = ""
    around: tuple[str, ...] = ()
    """The limits of the calls that this one is inside of."""


Message: TypeAlias = (
    Command | UseLimit | ReadHistory | CheckLease | CheckRun | RunEnded | EditText | SetPhase
)

REPLIES: dict[type, object] = {ReadHistory: tuple[list[PastTurn], Payload]}
"""The type of each reply that is not plain JSON. A command's is what its rule returns."""


class AttemptRunner(Protocol):
    """Agent code, as the host sees it. But for its coroutines, it is used on the scheduler."""

    @property
    def typed_agents(self) -> Collection[str]:
        """The agents that have an input type."""

    def check_input(self, agent: str, content: Json, done: Done) -> None:
        """Tells `done`, on any thread, why content does not fit the agent's type, or else None.

        It may give an error instead, or take too long, and the content is then unchecked.
        """

    def start(self, spec: AttemptSpec, lease: int | None) -> None:
        """Starts an attempt. With a `lease`, it checks that this holds before it runs a call."""

    def direct(self, key: SessionKey, directive: Directive) -> None: ...

    def changed(self, key: SessionKey, call: Call) -> None:
        """Gives the session's attempt the new record of one of its calls."""

    def forget(self, key: SessionKey) -> None:
        """Lets go of the session's attempt, which gets no more directives."""

    def stack(self, key: SessionKey, done: Done) -> None:
        """Tells where the session's agent code is just now, as the lines of a traceback."""

    async def drain(self, seconds: float) -> None:
        """Lets effects finish and fenced agents unwind. An effect that is too slow is cut off."""

    async def close(self) -> bool:
        """Ends what is left, and says whether no effect can still take place."""


class HostPort(Protocol):
    """The host, as an attempt sees it."""

    def send(
        self, sender: AttemptId, messages: Sequence[Message], reply: Done | None = None
    ) -> None:
        """Any thread may call this. Commands sent together share a commit, and `reply` gets the
        answer to the last. A command from a fenced attempt is answered with None."""

    def lease_holds(self, lease: int) -> bool:
        """Whether the lease is sure to hold, without waiting. If not, `CheckLease` finds out."""
