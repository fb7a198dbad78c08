"""The commands that a session can be given. They are plain data, so they can cross hosts.

Most commands from callers have no class here: `command_table` makes one from each of its rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal, TypeAlias

from msgspec import Struct

from tenure.kernel.events import (
    CallSpec,
    EventData,
    ItemCompleted,
    ItemFailed,
    ItemStarted,
    Json,
    MessageKind,
    Payload,
    TurnEnded,
)

# ---- From callers ----

PRIORITY_MAX = 100

# The type of a field says how it is checked. `values.validation` has the check for each.
Amounts: TypeAlias = dict[str, int | float]
ClientData: TypeAlias = Annotated[Json, "what a front end sends with a message"]
Metadata: TypeAlias = Annotated[Json, "metadata"]
PolicyName: TypeAlias = Annotated[str, "a Policy, or steer"]
Priority: TypeAlias = Annotated[int, "from -PRIORITY_MAX to PRIORITY_MAX"]
Reason: TypeAlias = Annotated[str, "free text"]
Title: TypeAlias = Annotated[str, "a title"]
TickContent: TypeAlias = Annotated[Json, "the input of a schedule"]
TickPolicy: TypeAlias = Annotated[str, "a Policy"]
GivenValue: TypeAlias = Annotated[Json, "a signal's value, or an answer"]
TypedValue: TypeAlias = Annotated[Json, "stored with its type"]


class CallerCommand(Struct, frozen=True):
    """The base of all that a caller can ask of a session. Each kind has a row in the table."""


class Create(CallerCommand, frozen=True):
    """Makes a session. If it exists already, only a different `agent` matters."""

    agent: str | None = None
    metadata: Metadata = None
    budget: Amounts | None = None


class Send(CallerCommand, frozen=True):
    """Offers an input, and makes the session if need be. `input_id` defaults to the request id."""

    content: Json
    input_id: str | None = None
    policy: PolicyName | None = None
    coalesce_key: str | None = None
    delay: float | None = None
    budget: Amounts | None = None
    priority: Priority = 0
    as_answer: bool = False
    client: ClientData = None
    create: Create = Create()


class Signal(CallerCommand, frozen=True):
    """Sends a signal, and makes the session if need be. `id` defaults to the request id."""

    name: str
    value: GivenValue = None
    id: str | None = None
    create: Create = Create()


class Fork(CallerCommand, frozen=True):
    """Makes a session from what `source` had after a turn."""

    source: str
    create: Create
    data: Json
    turns: list[Payload]
    title: str | None = None
    rewound: Sequence[Sequence[int]] = ()
    kept_effects: Sequence[Payload] = ()


class Rewind(CallerCommand, frozen=True):
    """Logs a `session.rewound`, which was worked out from the session with this `nonce`."""

    nonce: str
    event: Payload
    rewound: Sequence[Sequence[int]]
    """The session's latest range of rewound turns at that time, if it had any."""


# ---- From an attempt, which is one run of the agent function ----


class RecordStep(Struct, frozen=True):
    """Logs that a step is under way, or how it has ended."""

    attempt: int
    data: ItemStarted | ItemCompleted | ItemFailed


class Begin(Struct, frozen=True):
    """Asks where a call other than a step stands, and opens it if it is new."""

    attempt: int
    spec: CallSpec
    run: str | None = None
    doubt: str | None = None
    """Why a person must say whether this new effect may run."""
    timeout: float | None = None
    """How long an approval, a question or a `receive` stays open."""
    content: Json = None
    """A child's input, or the command that is sent to another session."""
    limits: tuple[str, ...] = ()
    """For a child, the shared limits that the calls around it are under."""


class StopReceiving(Struct, frozen=True):
    """The agent has stopped waiting for a `receive`, and never got its result."""

    attempt: int
    call: str


class Mark(Struct, frozen=True):
    """An event that tells a replay what the agent did between its calls."""

    attempt: int
    data: EventData


class EffectEnded(Struct, frozen=True):
    """Says how a run of an effect ended. It is taken even from a fenced attempt, being a fact."""

    call: str
    run: str
    how: Literal["completed", "failed", "uncertain", "unstarted", "parked"]
    outcome: Payload


class Reconciled(Struct, frozen=True):
    """Says what an effect's `reconcile` function found out about a run that was cut off."""

    attempt: int
    call: str
    finding: Literal["done", "not_done", "unknown"]
    outcome: Payload


class Doubt(Struct, frozen=True):
    """What is on record for an effect cannot be used as it is, so a person must settle it."""

    attempt: int
    call: str
    reason: str


class Hold(Struct, frozen=True):
    """Pauses the session, because something that the turn needs is down."""

    attempt: int
    reason: str
    retry_after: float | None = None
    """If the cause may pass by itself, the least time to wait. Otherwise a person must resume."""


class Misfit(Struct, frozen=True):
    """The attempt's version of the app has left a path that another version recorded."""

    attempt: int
    app_version: str
    reason: str


class CheckOwner(Struct, frozen=True):
    """Has the store confirm that the session is still this owner's."""

    attempt: int


class Suspend(Struct, frozen=True):
    """Suspends the turn. `seen` is the seq of the last change to a call that the attempt saw."""

    attempt: int
    reason: Literal["waiting", "paused", "shutdown", "moved", "died"]
    seen: int = 0
    effects: Sequence[str] = ()
    """Effects that only wait in a call inside them, and may run again if the attempt is lost."""
    limits: Sequence[str] = ()
    """The shared limits that its calls wait for."""


class Resume(Struct, frozen=True):
    """A suspended attempt's own code has moved on, and needs the session again."""


class Cancel(Struct, frozen=True):
    """Cancels the turn at its own request, as an interrupt would."""

    attempt: int
    reason: str


class End(Struct, frozen=True):
    """The agent function has ended. The session fills in the turn's number and inputs."""

    attempt: int
    data: TurnEnded


class Note(Struct, frozen=True):
    """A fact for the log that replay ignores. Like an effect's end, it may outlive its attempt."""

    data: EventData


# ---- From the runtime ----


class Run(Struct, frozen=True):
    """There is a slot for the session's next attempt."""

    alone: bool
    """No other turn that is in quarantine is running."""
    app_version: str | None = None
    """The version of the app that is to run it."""


class Unhold(Struct, frozen=True):
    """There is a version of the app that the held turn has not tried."""


class Overdue(Struct, frozen=True):
    """The time that an attempt had to finish in has passed."""

    attempt: int


class Recover(Struct, frozen=True):
    """The session has a new owner. `live` names the effect runs still under way in its process."""

    live: frozenset[str]
    blame: bool
    """Whether the loss of the last attempt counts as a crash of its turn."""
    may_still_land: bool
    """Whether the last owner may be alive, so that its effects could yet take place."""


class Evict(Struct, frozen=True):
    """The attempt must leave its worker's memory. Another replays its turn when there is a need."""

    attempt: int


class Lost(Struct, frozen=True):
    """The worker that had this attempt, and these `runs` of its effects, has ended."""

    attempt: int
    runs: frozenset[str]
    blame: bool
    """Whether that counts as a crash of its turn."""
    may_still_land: bool
    """Whether some process of the worker's may be alive, so that the runs could yet take place."""


class Wake(Struct, frozen=True):
    """Brings the session into memory, where it finds for itself what is due."""


class OutboxMessage(Struct, frozen=True):
    """A message from another session's outbox. It can arrive more than once."""

    sender: str
    kind: MessageKind
    body: Payload


class Delivered(Struct, frozen=True):
    """A message of the outbox has been committed by its recipient."""

    id: str
    outcome: Payload | None = None
    """The recipient's reply to an input or a signal."""


AttemptCommand: TypeAlias = (
    CheckOwner
    | RecordStep
    | Begin
    | StopReceiving
    | Mark
    | Reconciled
    | Doubt
    | Hold
    | Misfit
    | Suspend
    | Cancel
    | End
)
Command: TypeAlias = (
    CallerCommand
    | AttemptCommand
    | EffectEnded
    | Note
    | Resume
    | Run
    | Unhold
    | Overdue
    | Recover
    | Evict
    | Lost
    | Wake
    | OutboxMessage
    | Delivered
)
