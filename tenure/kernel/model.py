"""What a session's log adds up to. Only `evolve` changes these."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import NamedTuple, TypeAlias

from tenure.kernel.deadlines import Deadlines
from tenure.kernel.events import Json, Payload, SessionKey
from tenure.kernel.states import IDLE, State

# The kinds of recorded call.
STEP, EFFECT, APPROVAL, STEERING = "step", "effect", "approval", "steering"
SLEEP, CHILD, SPEND, TIMER, CLEANUP = "sleep", "child", "spend", "timer", "cleanup"

# Where a call stands. An UNCERTAIN effect becomes CONFIRMING once a person is asked about it, and
# CLEARED once it is known to be safe to run again. Any other call is CLEARED if it was withdrawn or
# reopened, and starts afresh if the agent asks for it.
STARTED, COMPLETED, FAILED = "started", "completed", "failed"
UNCERTAIN, CONFIRMING, CLEARED = "uncertain", "confirming", "cleared"

ALL_TURNS = 2**31 - 1
"""The depth of a read of the whole history."""

# The derived tables, beside the table of sessions.
INPUTS, TURNS, ITEMS = "inputs", "turns", "items"
RowKey: TypeAlias = tuple[str, str]
"""A derived table's name, and a row's id in it."""


class Input(NamedTuple):
    id: str
    seq: int
    about: Payload
    """The payload of its admission."""
    row: Payload
    trace_id: str | None
    suspect: int = 0
    """When it, or its parent's turn, lived through a truncation. Its effects may have run there."""


class Call(NamedTuple):
    id: str
    kind: str
    status: str
    scope: int
    seq: int
    about: Payload
    """The payload of its first event."""
    outcome: Payload = {}  # noqa: RUF012 - payloads are never changed
    """The payload of its last event."""
    changed: int = 0
    run: str | None = None
    """The latest run of an effect, which alone may report a result."""
    running: bool = False
    """That run is still under way in the owner's process."""
    lingers: bool = False
    """That run may yet land, so that finding no trace of it proves nothing."""
    cutoffs: int = 0
    paid: Payload | None = None
    """The budget that is held for the effect."""
    ruled: int = 0
    """The seq at which a person last let it run."""
    pending: str | None = None
    at: float = 0.0
    """The time of its last event."""
    cancelling: bool = False
    """The child has been told to stop, so its failure is not one for the agent to hear of."""

    @property
    def task(self) -> str | None:
        """The place in the tree of tasks from which it was made. Stored format 1 has none."""
        return self.about.get("task")

    @property
    def parent(self) -> str | None:
        """The call that it was made inside of."""
        return self.about["inside"][-1] if "inside" in self.about else None

    @property
    def name(self) -> str:
        return str(self.about["name"])

    @property
    def finished(self) -> bool:
        return self.status in (COMPLETED, FAILED)

    @property
    def unsettled(self) -> bool:
        """An effect that may or may not have taken place."""
        return self.kind == EFFECT and self.status in (STARTED, UNCERTAIN, CONFIRMING)

    @property
    def blocks(self) -> bool:
        """Whether a turn that asks for this call has to wait."""
        if self.kind == EFFECT:
            return self.status == CONFIRMING or self.running
        return self.kind != STEP and self.status == STARTED


@dataclass(slots=True)
class TurnState:
    number: int
    scope: int
    """Groups the turn's calls: the seq of its first input, which a retry inherits."""
    inputs: list[Input]
    """Every input that gets this turn's result."""
    contents: list[Json]
    heard: list[int]
    """The seqs of the admissions whose content the agent has seen."""
    budget: dict[str, float]
    trace_id: str | None
    started_at: float
    nonce: str = ""
    """From its first input's id, since a restored copy gives the same seq to another input."""
    suspect: int = 0
    attempt: int = 0
    """The seq that opened the live attempt, or 0 if the agent function is not running."""
    alone: bool = False
    deaths: int = 0
    idle: bool = False
    """It is suspended, and none of its calls has had a result since."""
    waiting_effects: list[str] = field(default_factory=list)
    """The effects that it was suspended in the middle of."""
    suspended: int = 0
    """The seq at which it last came to wait, having had every result before that."""
    changed: int = 0
    """The seq of the last event that let one of its calls go on."""
    cancelling: str | None = None
    cancelled: Payload | None = None
    """The `seq` and `time` of the cancel, which place it among the results."""
    marks: dict[str, Payload] = field(default_factory=dict)
    """What a replay needs besides the calls, by call id: the `task` that asked, the result after
    which it was `abandoned`, the call that it `joins`, a `place` other than the log's, and whether
    a replay has `skipped` it."""
    clock_reads: dict[str, float] = field(default_factory=dict)
    deadlines: dict[str, float] = field(default_factory=dict)
    """When each timer was due, for later ones that share its deadline. A retry starts afresh."""
    first_started_at: float = 0.0
    """As `started_at`, except that a retry inherits it."""
    causes: list[str] | None = None
    """The calls that it failed of."""


@dataclass(slots=True)
class SessionState:
    key: SessionKey
    seq: int = 0
    about: Payload = field(default_factory=dict)
    """The payload of `session.created`; empty for a session that does not exist."""
    state: State = IDLE
    paused_by: str | None = None
    archived: bool = False
    created_at: float = 0.0
    updated_at: float = 0.0
    data: Json = field(default_factory=dict)
    budget: dict[str, float] = field(default_factory=dict)
    waiting: list[list[Input]] = field(default_factory=list)
    """The queue. Each entry is the parts of one turn."""
    delayed: dict[str, Input] = field(default_factory=dict)
    backpressure: bool = False
    turns: int = 0
    history_depth: int = 0
    """The most turns that its agent has asked `Turn.history` for, which pruning must respect."""
    turn: TurnState | None = None
    failed: TurnState | None = None
    """The last turn, for as long as it can be retried."""
    calls: dict[str, Call] = field(default_factory=dict)
    """The record of `turn` or `failed`, and the unsettled effects of earlier turns."""
    running: dict[str, None] = field(default_factory=dict)
    questions: dict[str, Payload] = field(default_factory=dict)
    """The rows of the open approvals and confirmations."""
    timers: Deadlines = field(default_factory=Deadlines)
    letters: dict[str, Payload] = field(default_factory=dict)
    requests: dict[str, None] = field(default_factory=dict)
    """The latest requests that acted, so that a resent one does not act again."""
    rows: dict[RowKey, Payload] = field(default_factory=dict)
    """Derived rows that have changed, until someone takes them. Not part of a checkpoint."""

    @property
    def agent(self) -> str:
        return str(self.about["agent"])

    def take_rows(self) -> dict[RowKey, Payload]:
        rows, self.rows = self.rows, {}
        return rows


def dump(session: SessionState) -> Payload:
    """The session as JSON, which later events do not alter."""
    saved = _copied_fields(session)
    del saved["key"], saved["rows"]
    return saved | {
        "state": session.state.value,
        "timers": dict(session.timers.by_call),
        "waiting": [[part._asdict() for part in entry] for entry in session.waiting],
        "delayed": [part._asdict() for part in session.delayed.values()],
        "calls": [call._asdict() for call in session.calls.values()],
        "turn": _dump_turn(session.turn),
        "failed": _dump_turn(session.failed),
    }


def restore(session: SessionState, saved: Payload) -> None:
    """Makes `session` what `dump` was given."""
    for name, value in saved.items():
        setattr(session, name, _copy(value))
    session.state = State(saved["state"])
    session.timers = Deadlines(saved["timers"])
    session.waiting = [[Input(**part) for part in entry] for entry in saved["waiting"]]
    session.delayed = {part["id"]: Input(**part) for part in saved["delayed"]}
    session.calls = {call["id"]: Call(**call) for call in saved["calls"]}
    session.turn = _restore_turn(saved["turn"])
    session.failed = _restore_turn(saved["failed"])


def _dump_turn(turn: TurnState | None) -> Payload | None:
    if turn is None:
        return None
    return _copied_fields(turn) | {"inputs": [part._asdict() for part in turn.inputs]}


def _restore_turn(saved: Payload | None) -> TurnState | None:
    if saved is None:
        return None
    # A snapshot in stored format 1 has fields that have gone, and lacks those that have defaults.
    known = (each.name for each in fields(TurnState) if each.name in saved)
    turn = TurnState(**{name: _copy(saved[name]) for name in known})
    turn.inputs = [Input(**part) for part in saved["inputs"]]
    return turn


def _copied_fields(state: SessionState | TurnState) -> Payload:
    return {each.name: _copy(getattr(state, each.name)) for each in fields(state)}


def _copy(value: Json) -> Json:
    return value.copy() if isinstance(value, dict | list) else value
