"""The state that a session's log adds up to, and its form in a checkpoint or a snapshot.

Only the folds in `evolve` and `record` change it.
"""

from __future__ import annotations

from collections.abc import Mapping
from heapq import heapify, heappop, heappush
from typing import NamedTuple, TypeAlias, TypeVar

from msgspec import Struct, field

from tenure.kernel.events import (
    Amounts,
    CallEvent,
    CallOutcome,
    CallSpec,
    InputAdmitted,
    Json,
    JsonStruct,
    LetterPosted,
    Payload,
    SessionCreated,
    SessionKey,
)
from tenure.kernel.states import IDLE, State

E = TypeVar("E", bound=CallEvent)

# The kinds of recorded call.
STEP, EFFECT, APPROVAL, STEERING = "step", "effect", "approval", "steering"
SLEEP, CHILD, SPEND, TIMER, CLEANUP = "sleep", "child", "spend", "timer", "cleanup"
QUESTION, RECEIVE, SEND, SIGNAL = "question", "receive", "send", "signal"
ACTING = EFFECT, CHILD, SEND, SIGNAL
"""The kinds that change something outside their session."""

# The statuses of a call. `effect_states` says what each means for an effect. Any other call is
# never UNCERTAIN or CONFIRMING. It is CLEARED if it was withdrawn or reopened, and then starts
# afresh if the agent asks for it.
STARTED, COMPLETED, FAILED = "started", "completed", "failed"
UNCERTAIN, CONFIRMING, CLEARED = "uncertain", "confirming", "cleared"

ALL_TURNS = 2**31 - 1
"""The depth of a read of the whole history."""

# The derived tables, beside the table of sessions.
INPUTS, TURNS, ITEMS = "inputs", "turns", "items"
SCHEDULES, SIGNALS = "schedules", "signals"
RowKey: TypeAlias = tuple[str, str]
"""A derived table's name, and a row's id in it."""
ABOUT = "about"
"""The derived table for what readers need of the session as a whole, without loading it."""
TITLE, REWOUND, SENDERS = (ABOUT, "title"), (ABOUT, "rewound"), (ABOUT, "senders")

TurnRanges: TypeAlias = list[list[int]]
"""Ranges of turns, in order. Each is the number before its first turn, and that of its last."""


class Input(Struct):
    """An input that is admitted, and has not had its result."""

    id: str
    seq: int
    admitted: InputAdmitted
    row: Payload
    """Its row in the table of inputs."""
    trace_id: str | None
    suspect: int = 0
    """The seq of a truncation that it lived through, or 0. Its effects may be in the lost part."""


class Call(NamedTuple):
    """A recorded call, such as a step or an effect, as its events have left it."""

    id: str
    kind: str
    status: str
    scope: int
    """The `TurnRecord.scope` of the turn that made it."""
    seq: int
    """The seq of its first event."""
    spec: CallSpec
    """What its first event says of it."""
    outcome: CallOutcome
    """What its last event says of how it ended."""
    changed: int = 0
    """The seq of its last event."""
    run: str | None = None
    """The latest run of an effect, which alone may report a result."""
    running: bool = False
    """That run is still under way in the owner's process."""
    may_still_land: bool = False
    """That run may yet take place, so that finding no trace of it proves nothing."""
    ambiguous_failures: int = 0
    """How often it has timed out or raised `Uncertain` since it was last cleared."""
    paid: Amounts | None = None
    """The budget that is held for the effect."""
    resolved_at: int = 0
    """The seq at which a person last let it run."""
    pending: str | None = None
    """The id of its open question."""
    at: float = 0.0
    """The time of its last event."""
    cancelling: bool = False
    """The child has been told to stop, so its failure is not one for the agent to hear of."""

    @property
    def task(self) -> str | None:
        return self.spec.task

    @property
    def parent(self) -> str | None:
        """The call that it was made inside of."""
        return self.spec.inside[-1] if self.spec.inside else None

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def ref(self) -> tuple[str, str, str]:
        """Its id, kind and name, with which its later events begin."""
        return self.id, self.kind, self.spec.name

    def event(self, kind: type[E], fields: Payload) -> E:
        """A later event of it, with `fields` that came as JSON, perhaps from another host."""
        return kind.from_json({"call": self.id, "kind": self.kind, "name": self.name} | fields)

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


class TurnRecord(Struct):
    """A turn, from the promotion of its first input to its end, across all its attempts."""

    number: int
    scope: int
    """Groups the turn's calls: the seq of its first input, which a retry inherits."""
    inputs: list[Input]
    """Every input that gets this turn's result."""
    contents: list[Json]
    heard: list[int]
    """The seqs of the admissions whose content the agent has seen."""
    budget: Amounts
    trace_id: str | None
    started_at: float
    nonce: str = ""
    """From its first input's id, since a restored copy gives the same seq to another input."""
    suspect: int = 0
    """The seq of the latest truncation that it lived through, as in `Input.suspect`."""
    attempt: int = 0
    """The seq that opened the live attempt, or 0 if the agent function is not running."""
    alone: bool = False
    """No other turn in quarantine runs beside this attempt, so a crash would be its doing."""
    deaths: int = 0
    """How many crashes it was running in since its last result."""
    idle: bool = False
    """It is suspended, and none of its calls has had a result since."""
    waiting_effects: list[str] = []
    """The effects that it was suspended in the middle of."""
    limits: list[str] = []
    """The shared limits that it was suspended to wait for."""
    suspended: int = 0
    """The seq at which it last came to wait, having had every result before that."""
    changed: int = 0
    """The seq of the last event that let one of its calls go on."""
    cancelling: str | None = None
    """Why it has been told to stop."""
    cancelled: Payload | None = None
    """The `seq` and `time` of the cancel, which place it among the results."""
    marks: dict[str, Payload] = {}
    """What a replay needs besides the calls, by call id: the `task` that asked, the result after
    which it was `abandoned`, the call that it `joins`, a `place` other than the log's, and whether
    a replay has `skipped` it. A child's earlier runs were `settled_by` the messages named here."""
    clock_reads: dict[str, float] = {}
    deadlines: dict[str, float] = {}
    """When each timer was due, for later ones that share its deadline. A retry starts afresh."""
    first_started_at: float = 0.0
    """As `started_at`, except that a retry inherits it."""
    causes: list[str] | None = None
    """The failed calls that made it fail."""
    spent: Amounts = {}
    """What it has used, with the sub-agents that have ended."""
    began_with: Payload | None = None
    """The `metadata` that it began with, if the session's has changed since."""
    outages: int = 0
    """How often it has paused because something that it needs was down."""
    relayed: dict[str, str] = {}
    """The sub-agents that wait for the user's text, by the id of their question."""
    app_version: str | None = None
    """The version of the app that began it."""
    adopted_by: str | None = None
    """The last version to take it over from another, and add to what binds it."""
    misfits: list[str] = []
    """The versions that have left its recorded path."""
    held: str | None = None
    """While it is held, how the last of those differed."""
    client: Payload | None = None
    """What a front end sent with the input that began it."""
    patches: dict[str, bool] = {}
    """What `turn.patched` has given, by name."""
    inherited_from: str | None = None
    """For a retry, the version that began the record that it has inherited."""


class _Deadlines:
    """When sleeps, timers and timeouts fall due, by call id. The earliest is quick to find."""

    __slots__ = ("_heap", "by_call")

    def __init__(self, by_call: Mapping[str, float] | None = None) -> None:
        self.by_call = dict(by_call or {})
        self._heap = [(due, id) for id, due in self.by_call.items()]
        heapify(self._heap)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Deadlines) and self.by_call == other.by_call

    def add(self, id: str, due: float) -> None:
        self.by_call[id] = due
        heappush(self._heap, (due, id))

    def discard(self, id: str) -> None:
        self.by_call.pop(id, None)

    def clear(self) -> None:
        self.by_call.clear()
        self._heap.clear()

    def earliest(self) -> tuple[float, str] | None:
        heap = self._heap
        while heap and self.by_call.get(heap[0][1]) != heap[0][0]:
            heappop(heap)
        return heap[0] if heap else None


_NOT_CREATED = SessionCreated(agent="", metadata=None, nonce="")


class SessionState(Struct):
    """A session as of event `seq`. An id that has no log gets one that does not `exist`."""

    key: SessionKey
    seq: int = 0
    created: SessionCreated = field(default_factory=lambda: _NOT_CREATED)
    state: State = IDLE
    paused_by: str | None = None
    resume_at: float | None = None
    """When the pause ends by itself, if it is for an outage."""
    archived: bool = False
    created_at: float = 0.0
    updated_at: float = 0.0
    data: Json = {}
    """`turn.state`, as the last turn that succeeded left it."""
    budget: Amounts = {}
    waiting: list[list[Input]] = []
    """The queue. Each entry is the inputs of one turn."""
    delayed: dict[str, Input] = {}
    backpressure: bool = False
    turns: int = 0
    spent: Amounts = {}
    title: str | None = None
    senders: list[str] = []
    """The subjects that have sent it an input, but for the home's owner."""
    rewound: TurnRanges = []
    """The turns that have left the history."""
    undone: TurnRanges = []
    """Those of them whose changes to `turn.state` were taken back too."""
    kept_effects: list[Payload] = []
    """The effects of rewound turns that the current or next turn is told of, as `PastCall`s."""
    history_depth: int = 0
    """The most turns that its agent has asked `Turn.history` for, which pruning must respect."""
    turn: TurnRecord | None = None
    failed: TurnRecord | None = None
    """The last turn, for as long as it can be retried."""
    calls: dict[str, Call] = {}
    """The record of `turn` or `failed`, and the unsettled effects of earlier turns."""
    running: dict[str, None] = {}
    """The ids of the effects that are running, in order."""
    questions: dict[str, Payload] = {}
    """The rows of the open approvals, questions and confirmations."""
    schedules: dict[str, Payload] = {}
    """The rows of its schedules, by name."""
    signals: list[Payload] = []
    """The unread signals, oldest first. Each has a `seq`, an `id`, a `name` and a `value`."""
    receivers: dict[str, str] = {}
    """The name of the signal that each open `receive` waits for, by call id, oldest first."""
    timers: _Deadlines = field(default_factory=_Deadlines)
    outbox: dict[str, LetterPosted] = {}
    """The messages that other sessions have yet to commit."""
    requests: dict[str, None] = {}
    """The latest requests that acted, so that a resent one does not act again."""
    rows: dict[RowKey, Payload] = {}
    """Derived rows that have changed, until someone takes them. Not part of a checkpoint."""

    @property
    def exists(self) -> bool:
        return bool(self.created.nonce)

    @property
    def agent(self) -> str:
        return self.created.agent

    @property
    def turn_metadata(self) -> Json:
        """The metadata as the current turn sees it."""
        began_with = self.turn and self.turn.began_with
        return began_with["metadata"] if began_with else self.created.metadata

    def take_rows(self) -> dict[RowKey, Payload]:
        rows, self.rows = self.rows, {}
        return rows


_STORED_NAMES = {
    "created": "about",
    "admitted": "about",
    "spec": "about",
    "may_still_land": "lingers",
    "ambiguous_failures": "cutoffs",
    "resolved_at": "ruled",
    "outbox": "letters",
}
"""The fields that have another name in a checkpoint or a snapshot."""


def dump(session: SessionState) -> Payload:
    """The session as JSON, which later events do not alter."""
    saved = _dump_fields(session)
    del saved["key"], saved["rows"]
    return saved | {
        "about": saved["about"] if session.exists else {},
        "state": session.state.value,
        "timers": dict(session.timers.by_call),
        "waiting": [list(map(_dump_fields, entry)) for entry in session.waiting],
        "delayed": list(map(_dump_fields, session.delayed.values())),
        "calls": list(map(_dump_fields, session.calls.values())),
        "letters": {id: message.to_json() for id, message in session.outbox.items()},
        "turn": _dump_turn(session.turn),
        "failed": _dump_turn(session.failed),
    }


def restore(session: SessionState, saved: Payload) -> None:
    """Makes `session` what `dump` was given."""
    for name, value in _restore_fields(SessionState, saved).items():
        setattr(session, name, value)
    session.created = SessionCreated.from_json(saved["about"]) if saved["about"] else _NOT_CREATED
    session.state = State(saved["state"])
    session.timers = _Deadlines(saved["timers"])
    session.waiting = [list(map(_restore_input, entry)) for entry in saved["waiting"]]
    session.delayed = {input.id: input for input in map(_restore_input, saved["delayed"])}
    session.calls = {call.id: call for call in map(_restore_call, saved["calls"])}
    session.outbox = {id: LetterPosted.from_json(each) for id, each in saved["letters"].items()}
    session.turn = _restore_turn(saved["turn"])
    session.failed = _restore_turn(saved["failed"])


def _dump_turn(turn: TurnRecord | None) -> Payload | None:
    if turn is None:
        return None
    return _dump_fields(turn) | {"inputs": list(map(_dump_fields, turn.inputs))}


def _restore_turn(saved: Payload | None) -> TurnRecord | None:
    if saved is None:
        return None
    turn = TurnRecord(**_restore_fields(TurnRecord, saved))
    turn.inputs = list(map(_restore_input, saved["inputs"]))
    return turn


def _restore_input(saved: Payload) -> Input:
    return Input(**_restore_fields(Input, saved, admitted=InputAdmitted.from_json(saved["about"])))


def _restore_call(saved: Payload) -> Call:
    spec, outcome = CallSpec.from_json(saved["about"]), CallOutcome.from_json(saved["outcome"])
    return Call(**_restore_fields(Call, saved, spec=spec, outcome=outcome))


_LAYOUTS: dict[type, list[tuple[str, str]]] = {
    kind: [(name, _STORED_NAMES.get(name, name)) for name in kind.__annotations__]
    for kind in (SessionState, TurnRecord, Input, Call)
}


def _dump_fields(state: SessionState | TurnRecord | Input | Call) -> Payload:
    return {stored: _copy(getattr(state, name)) for name, stored in _LAYOUTS[type(state)]}


def _restore_fields(kind: type, saved: Payload, **typed: JsonStruct) -> Payload:
    """A snapshot in stored format 1 has fields that have gone, and lacks those with defaults."""
    known = ((name, stored) for name, stored in _LAYOUTS[kind] if stored in saved)
    return {name: _copy(saved[stored]) for name, stored in known} | typed


def _copy(value: Json) -> Json:
    if isinstance(value, JsonStruct):
        return value.to_json()
    return value.copy() if isinstance(value, (dict, list)) else value
