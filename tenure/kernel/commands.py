"""Everything that can be asked of a session. Commands are plain data, so they can cross hosts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from tenure.kernel.events import (
    CallSpec,
    EventData,
    ItemCompleted,
    ItemFailed,
    ItemStarted,
    Json,
    LetterKind,
    Payload,
    TurnEnded,
)

# ---- From callers ----


class Create(NamedTuple):
    """What a session is made with. If it exists, only a different `agent` matters."""

    agent: str | None = None
    metadata: Json = None
    budget: dict[str, float] | None = None


class Send(NamedTuple):
    """`policy` is one of the four, or `steer`. `input_id` defaults to the request's id."""

    content: Json
    input_id: str | None = None
    policy: str | None = None
    coalesce_key: str | None = None
    delay: float | None = None
    budget: dict[str, float] | None = None
    create: Create = Create()


class Withdraw(NamedTuple):
    input_id: str


class Control(NamedTuple):
    """`cascade` deletes a session together with its parent or its tenant."""

    verb: Literal["interrupt", "pause", "resume", "retry", "close", "archive", "delete", "cascade"]

    @property
    def deletes(self) -> bool:
        return self.verb in ("delete", "cascade")


class TopUp(NamedTuple):
    amounts: dict[str, float]


class Answer(NamedTuple):
    id: str
    approved: bool
    reason: str | None = None
    arguments: Json = None


class Resolve(NamedTuple):
    id: str
    verdict: Literal["done", "retry", "fail"]
    result: Json = None
    reason: str | None = None


class Fork(NamedTuple):
    """Makes a session from what `source` had after a turn."""

    source: str
    create: Create
    data: Json
    turns: list[Payload]


# ---- From an attempt, which is one run of the agent function ----


class RecordStep(NamedTuple):
    """Logs that a step is under way, or how it has ended."""

    attempt: int
    data: ItemStarted | ItemCompleted | ItemFailed


class Begin(NamedTuple):
    """Asks where a call other than a step stands, and opens it if it is new."""

    attempt: int
    spec: CallSpec
    run: str | None = None
    doubt: str | None = None
    """Why a person must say whether this new effect may run."""
    timeout: float | None = None
    """How long an approval stays open."""
    content: Json = None
    """A child's input."""


class Mark(NamedTuple):
    """An event that tells a replay what the agent did between its calls."""

    attempt: int
    data: EventData


class EffectEnded(NamedTuple):
    """Heard from any attempt, fenced or not: what happened in the world is always wanted."""

    call: str
    run: str
    how: Literal["completed", "failed", "uncertain", "unstarted", "parked"]
    outcome: Payload


class Reconciled(NamedTuple):
    attempt: int
    call: str
    finding: Literal["done", "not_done", "unknown"]
    outcome: Payload


class Doubt(NamedTuple):
    """What is on record for an effect cannot be used as it is, so a person must settle it."""

    attempt: int
    call: str
    reason: str


class Hold(NamedTuple):
    """Pauses the session, because something that the turn needs is down."""

    attempt: int
    reason: str


class Confirm(NamedTuple):
    """Has the store confirm that the session is still this owner's."""

    attempt: int


class Suspend(NamedTuple):
    """`heard` is the seq of the last change to a call that the attempt has heard of."""

    attempt: int
    reason: Literal["waiting", "paused", "shutdown", "died"]
    heard: int = 0
    effects: Sequence[str] = ()
    """Effects that only wait in a call inside them, and may run again if the attempt is lost."""


class Resume(NamedTuple):
    """A suspended attempt's own code has moved on, and needs the session again."""


class Cancel(NamedTuple):
    attempt: int
    reason: str


class End(NamedTuple):
    """The agent function has ended. The session fills in the turn's number and inputs."""

    attempt: int
    data: TurnEnded


class Note(NamedTuple):
    """A fact for the log that replay ignores. Like an effect's end, it may outlive its attempt."""

    data: EventData


# ---- From the runtime ----


class Run(NamedTuple):
    """There is a slot for the session's next attempt."""

    alone: bool


class Overdue(NamedTuple):
    """The time that an attempt had to finish in has passed."""

    attempt: int


class Recover(NamedTuple):
    """The session has a new owner. `live` names the effect runs still under way in its process."""

    live: frozenset[str]
    blame: bool
    may_still_land: bool


class Wake(NamedTuple):
    """Brings the session into memory, where it finds for itself what is due."""


class Letter(NamedTuple):
    """A message between a parent and a child. It can arrive more than once."""

    sender: str
    kind: LetterKind
    body: Payload


class Delivered(NamedTuple):
    letter: str


CallerCommand: TypeAlias = Create | Send | Withdraw | Control | TopUp | Answer | Resolve | Fork
AttemptCommand: TypeAlias = (
    Confirm | RecordStep | Begin | Mark | Reconciled | Doubt | Hold | Suspend | Cancel | End
)
Command: TypeAlias = (
    CallerCommand
    | AttemptCommand
    | EffectEnded
    | Note
    | Resume
    | Run
    | Overdue
    | Recover
    | Wake
    | Letter
    | Delivered
)
