"""One commit's worth of decisions: the events to store, and what to do once they are stored."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct

from tenure.kernel import events as e
from tenure.kernel.errors import TenureError
from tenure.kernel.events import RUNTIME, Event, Json, Origin, Payload, SessionKey
from tenure.kernel.evolve import apply
from tenure.kernel.identity import digest
from tenure.kernel.model import Call, RowKey, SessionState, TurnRanges
from tenure.kernel.states import DRAINING, PAUSED, State, check_move


class Rules(NamedTuple):
    """The settings that bear on decisions. The first of `agents` is for sessions that name none."""

    agents: tuple[str, ...] = ("default",)
    policy: str = "queue"
    queue_max: int = 32
    coalesce_max: int = 256
    coalesce_quiet: float = 0.0
    approvals: str = "ask"
    aliases: Mapping[str, str] = MappingProxyType({})
    """Those of `agents` that are only other names, each with the agent that answers to it."""
    next_cron_time: Callable[[str, str, float], float] | None = None
    """Gives the first time after this one that a cron expression names in a zone."""


class AttemptSpec(Struct, frozen=True):
    """All that an attempt starts from. An attempt is one run of the agent function."""

    key: SessionKey
    agent: str
    metadata: Json
    turn: int
    attempt: int
    root: str
    """Prefix of this turn's call ids. Unique, except that a retry inherits it."""
    input_ids: list[str]
    contents: list[Json]
    data: Json
    calls: dict[str, Call]
    marks: dict[str, Payload]
    clock_reads: dict[str, float]
    started_at: float
    resumed: bool
    """An earlier attempt has run this turn."""
    cancelled: Payload | None
    has_parent: bool
    metered: bool
    trace_id: str | None
    history_depth: int
    rewound: TurnRanges
    undone: TurnRanges
    kept_effects: list[Payload]
    client: Payload | None
    began_on: str | None
    """The version of the app that began the turn."""
    adopted_by: str | None
    """The last version to take the turn over from another."""
    patches: dict[str, bool]
    run_on: str | None
    """The version that is to run this attempt. If that has gone meanwhile, the newest does."""
    deaths: int = 0
    """How many crashes the turn was running in since its last result."""
    limits: list[str] | None = None
    """For a sub-agent, the shared limits that the calls which wait for it are under."""
    budgeted: bool = False
    """The session or the turn has a budget, or a parent pays for it."""
    steered: bool = False
    """A steering input is waiting to be read."""


class Directive(Struct, frozen=True):
    """What the session tells the attempt that is in memory.

    `hold` and `release` shut and open its gate to new calls, and `drain` shuts it for good.
    `cancel` asks it to end, `fence` disowns it, and `resume` lets it go on after a suspension.
    A `fence` that has `cancelled` says that time is up. `move` comes from a worker's pool, and
    asks it to suspend before its next call, so that it can go on in another worker. `steer` says
    that an input has come which joins the turn, and may bring a budget.
    """

    verb: Literal["hold", "release", "drain", "cancel", "fence", "resume", "move", "steer"]
    cancelled: Payload | None = None


Action: TypeAlias = AttemptSpec | Directive | Call
"""An attempt to start, a directive for the one in memory, or the new record of one of its calls."""

_CALL_CHANGES = frozenset(
    {
        e.ItemCompleted,
        e.ItemFailed,
        e.ItemUncertain,
        e.ItemCleared,
        e.ApprovalGranted,
        e.ApprovalDenied,
        e.ApprovalDeniedHeadless,
        e.ApprovalExpired,
        e.ApprovalCancelled,
        e.QuestionAnswered,
        e.QuestionExpired,
        e.QuestionCancelled,
    }
)
"""The events that the attempt in memory is told of, since its agent may be waiting for them."""


class Transaction(Struct):
    """The events of one commit to one session, and the actions that are to follow it.

    Events are applied as they are emitted, so that each decision sees the ones before it. The
    session is therefore ahead of the store until the commit. No one but the transaction's holder
    may see it meanwhile, and if the commit is given up, the session goes with it.
    """

    session: SessionState
    rules: Rules
    now: float
    known: Mapping[RowKey, Payload | None]
    """Stored rows, among them any that `decide.row_needed` has named."""
    in_memory: int = 0
    """The number of the turn's attempt that is in memory, even if it is suspended, or 0."""
    kept_text: Callable[[SessionKey, str], str] | None = None
    """The text that the turn of an input has emitted, if it asked for that to be kept."""
    owner: str = ""
    """Names this owner and its epoch, and so sets a session apart from one deleted before it."""
    origin: Origin = RUNTIME
    events: list[Event] = []
    actions: list[Action] = []
    steps: int = 0
    """How many of the events end a step. Those alter no derived row and no listing."""
    audited: bool = False
    """One of the events is a decision of the broker, which the search index must come to read."""
    erased: bool = False
    """The session is deleted, so the commit must remove all that the store has of it."""
    overloaded: bool = False
    """The tenant has as many sessions waiting for a slot as it may."""
    misfit: tuple[str | None, TenureError] | None = None
    """A request whose content has not passed the check of its input type, and the refusal."""

    def emit(self, data: e.EventData) -> None:
        """Adds an event, and applies it to the session."""
        session = self.session
        actor, request, trace_id, _, _, _ = self.origin
        if trace_id is None and session.turn:
            trace_id = session.turn.trace_id
        id, seq, payload = session.key.id, session.seq + 1, data.to_json()
        event = Event(id, seq, data.TYPE, payload, self.now, actor, trace_id, request)
        apply(session, event, data)
        self.events.append(event)
        if type(data) in _CALL_CHANGES and self.in_memory and session.turn:
            call = session.calls.get(data.call)  # type: ignore[attr-defined]
            if call and call.scope == session.turn.scope:
                self.actions.append(call)

    def direct(self, directive: Directive) -> None:
        """Tells the attempt in memory, if there is one, once the events are committed."""
        if self.in_memory:
            self.actions.append(directive)
        if directive.verb == "fence":
            self.in_memory = 0

    def move(
        self, target: State, reason: str, resume_at: float | None = None, outages: int = 0
    ) -> None:
        """Moves the session to another state, or raises `Conflict` if there is no such move."""
        source = self.session.state
        check_move(source, target)
        self.emit(e.StateChanged(source, target, reason, resume_at, outages))
        if target is PAUSED:
            self.direct(Directive("hold"))
        elif target is DRAINING:
            self.direct(Directive("drain"))
        elif source is PAUSED:
            self.direct(Directive("release"))

    def row(self, table: str, id: str) -> Payload | None:
        """A derived row, as this transaction has left it or else as the store has it."""
        return self.session.rows.get((table, id)) or self.known.get((table, id))

    def new_id(self) -> str:
        """An id for the next event to hand out, which no other event of any session has.

        The time sets it apart from the event that has the same seq in a restored copy.
        """
        return digest([self.session.created.nonce, self.session.seq + 1, self.now])[:16]
