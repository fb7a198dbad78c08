"""The facts in a session's log: the envelope of an event, and a type for each payload.

The types are the stored format. A payload has its fields in the order that they have here, less
those that are at their defaults. `Event.payload` is that JSON, which the store keeps and users
read. The rules make the types, and `data_of` is the one place that reads them back.

The events reference is generated from these types and their docstrings.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

from msgspec import UNSET, Struct, UnsetType, ValidationError, convert, field, to_builtins
from msgspec.structs import astuple, replace

from tenure.kernel.errors import CannotStart
from tenure.kernel.states import State

Json: TypeAlias = Any
"""A value made of dict, list, str, int, float, bool and None. Once stored, it is never changed."""

Payload: TypeAlias = dict[str, Json]

Number: TypeAlias = int | float | bool
"""A number as a user gave it. A field of type `float` would read a stored 5 back as 5.0."""

Amounts: TypeAlias = dict[str, Number]
"""A budget, or a cost: how much of each thing, by its name."""

MessageKind: TypeAlias = Literal[
    "start", "cancel", "charge", "settle", "relay", "answer", "send", "signal", "schedule"
]

LOCAL = "local"
"""The subject that the home's owner is, as is any code that embeds a runtime."""


class SessionKey(NamedTuple):
    """What names a session in a store."""

    tenant: str
    id: str


class Origin(NamedTuple):
    """Who gave a command. `request` is made before its first attempt and is kept on a resend."""

    actor: str
    request: str | None = None
    trace_id: str | None = None
    subject: str = LOCAL
    """Who the transport found the caller to be. Unlike `actor`, no part of it is their own word."""
    staff: bool = True
    expected: Json = None
    """What they saw of the session, by the names in `lifecycle.EXPECTABLE`."""


RUNTIME = Origin("runtime")


@dataclass(slots=True)
class Event:
    """One entry in a session's log."""

    session_id: str
    seq: int
    type: str
    payload: Payload
    time: float
    actor: str
    trace_id: str | None = None
    request: str | None = None
    version: int = 1

    @property
    def sensitivity(self) -> str:
        """`internal` if the payload cannot hold users' data, and `content` if it can."""
        return TYPES.get(self.type, EventData).SENSITIVITY


def data_of(event: Event) -> EventData:
    """The event's payload as its type, in today's version.

    Every event is at version 1, and what an older release did not write has its default. When a
    type gets a second version, its first is upgraded here.
    """
    problem = ""
    if event.version == 1 and (kind := TYPES.get(event.type)):
        try:
            return kind.from_json(event.payload)
        except ValidationError as error:
            problem = f", or was edited ({error})"
    raise CannotStart(
        f"Event {event.seq} of session {event.session_id!r} was written by a newer Tenure"
        f"{problem}.",
        "Upgrade Tenure.",
    )


class JsonStruct(Struct, omit_defaults=True, dict=True):
    """A struct that is stored as a JSON object. A field that may hold null is `UNSET` if absent.

    One that was read keeps the JSON that it came from. So a checkpoint or a snapshot has it as it
    was, with any fields that only a newer release knows.
    """

    _json: ClassVar[Payload | None] = None

    @classmethod
    def from_json(cls, payload: Payload) -> Self:
        read = convert(payload, cls)
        read.__dict__["_json"] = payload
        return read

    def to_json(self) -> Payload:
        try:
            payload: Payload = self._json or to_builtins(self)
        except TypeError:  # Passing the hook every time would double the time that this takes.
            payload = to_builtins(self, enc_hook=_builtin)
        return payload

    def ending_with(self, *keys: str) -> Self:
        """The same, for the few payloads that have these keys last and not in the type's order."""
        payload = dict(self.to_json())
        last = {key: payload.pop(key) for key in keys if key in payload}
        return self.from_json(payload | last)


def _builtin(value: Any) -> str | float:
    """For a subclass of str, int or float, such as a duration that numpy has worked out."""
    if isinstance(value, str):
        return str.__str__(value)
    return int(value) if isinstance(value, int) else float(value)


class EventData(JsonStruct):
    """The payload of an event."""

    TYPE: ClassVar[str]
    SENSITIVITY: ClassVar[str] = "content"


# ---- Sessions and inputs ----


class SessionCreated(EventData):
    """The first event. `nonce` sets the session apart from a deleted one with the same id.

    A sub-agent has a `parent`, which pays for it if it is `funded`, and for its time if it is
    `metered`. A fork starts with the `turn.state` in `data`. One that a signal made with no options
    is `provisional`.
    """

    TYPE = "session.created"
    agent: str
    metadata: Json
    nonce: str
    budget: Amounts | None = None
    parent: str | None = None
    depth: int = 0
    funded: bool | None = None
    metered: bool | None = None
    forked_from: str | None = None
    provisional: bool = False
    data: Json = UNSET


class SessionConfigured(SessionCreated):
    """A provisional session gets its agent, metadata and budget, as a rule with its first input."""

    TYPE = "session.configured"


class StateChanged(EventData):
    """The session moved from one state to another.

    A pause for an outage ends by itself at `resume_at`, and is the turn's pause number `outages`.
    """

    TYPE = "session.runner.state.changed"
    source: State = field(name="from")
    target: State = field(name="to")
    reason: str
    resume_at: Number | None = None
    outages: int = 0


class ResumeCancelled(EventData):
    """A person paused a session that was to resume by itself, so it waits for them."""

    TYPE, SENSITIVITY = "session.resume.cancelled", "internal"


class StoredReceipt(JsonStruct):
    """What the sender of an input was told, kept so that a resend is told the same."""

    status: str
    position: int | None = None
    merged_into: str | None = None


class InputAdmitted(EventData):
    """An input is stored, and the agent cannot see it yet.

    `senders` are the subjects behind it, but for the home's owner. A sub-agent's input names its
    parent's call in `for_call`, and is `suspect` if the parent's log was truncated. Its `limits`
    are the shared limits that the calls which wait for it are under. A tick names its `schedule`.
    `client` is what a front end sent with it.
    """

    TYPE = "session.input.admitted"
    input_id: str
    content: Json
    digest: str | None
    policy: str
    coalesce_key: str | UnsetType | None = UNSET
    quiet_until: Number | None = None
    due: Number | None = None
    budget: Amounts | None = None
    for_call: str | None = None
    suspect: bool = False
    senders: list[str] = []
    retry_of: int | None = None
    priority: int = 0
    receipt: StoredReceipt = field(default_factory=lambda: StoredReceipt("queued"))
    schedule: str | None = None
    client: Payload | None = None
    limits: list[str] | None = None


class InputDue(EventData):
    """An input's delay is over."""

    TYPE = "session.input.due"
    input_id: str
    merged_into: str | None


class InputPromoted(EventData):
    """A turn has the input."""

    TYPE = "session.input.promoted"
    input_id: str
    turn: int
    steering: bool = False


class InputDropped(EventData):
    """The input will never run. `text` is how it begins."""

    TYPE = "session.input.dropped"
    input_id: str
    reason: str
    text: str = ""


class SignalAdmitted(EventData):
    """A signal is stored, and is unread until a `receive` has it."""

    TYPE = "session.signal.admitted"
    id: str
    name: str
    value: Json
    digest: str


class Backpressure(EventData):
    """The queue is full. This is logged once, until the queue takes an input again."""

    TYPE, SENSITIVITY = "session.queue.backpressure", "internal"
    setting: str
    limit: int


class ToppedUp(EventData):
    """These amounts were added to the session's budget, and to the running input's."""

    TYPE, SENSITIVITY = "session.budget.topped_up", "internal"
    session: Amounts
    input: Amounts


class ChildSpent(EventData):
    """The sub-agent of that call used these amounts. This charges no budget."""

    TYPE, SENSITIVITY = "session.child.spent", "internal"
    call: str
    amounts: Amounts


class LetterPosted(EventData):
    """A message for another session is in the outbox."""

    TYPE = "session.letter.posted"
    letter: str
    to: str
    kind: MessageKind
    body: Payload

    @property
    def cancels(self) -> str:
        """The call whose child it tells to stop, if any. Stored format 1 does not name it."""
        return str(self.body.get("call", "")) if self.kind == "cancel" else ""


class LetterDelivered(EventData):
    """The message's recipient has committed it."""

    TYPE, SENSITIVITY = "session.letter.delivered", "internal"
    letter: str


class SessionArchived(EventData):
    """The session is hidden from listings."""

    TYPE, SENSITIVITY = "session.archived", "internal"


class SessionUpdated(EventData):
    """The session has a new `title`, new `metadata`, or both. An empty title removes it."""

    TYPE = "session.updated"
    title: str | None = None
    metadata: Json = None


class SessionRewound(EventData):
    """The turns after `after_turn`, up to and including `last_turn`, have left the history.

    `state` puts `turn.state` back to what it was when the turn after `undone_after` began. Without
    those, the state stays. The next turn is told of the `kept_effects`.
    """

    TYPE = "session.rewound"
    after_turn: int
    last_turn: int
    state: list[Json] = []
    undone_after: int | None = None
    kept_effects: list[Payload] = []


class HistoryRead(EventData):
    """The agent reads that many earlier turns, so pruning leaves them to an open turn.

    This is logged once, unless the agent reads further back.
    """

    TYPE, SENSITIVITY = "session.history.read", "internal"
    depth: int


class SessionSnapshot(EventData):
    """Stands for the events before it. After a prune, it names the `blobs` that went with them."""

    TYPE = "session.snapshot"
    session: Payload
    rows: list[list[Json]]
    blobs: list[str] | None = None


# ---- Schedules ----


class ScheduleSet(EventData, kw_only=True):
    """A schedule is added or replaced. Its inputs have these `senders`."""

    TYPE = "schedule.set"
    name: str
    content: Json
    cron: str | None
    every: Number | None
    tz: str
    policy: str | None
    missed: str
    senders: list[str]
    next_at: Number


class ScheduleTicked(EventData):
    """The tick of time `at` became this input, or else has the `outcome` `missed` or `rejected`.

    Any earlier ticks, from `missed_from` on, were passed over.
    """

    TYPE = "schedule.ticked"
    name: str
    at: Number
    next_at: Number
    input_id: str | None = None
    outcome: str | None = None
    missed_from: Number | None = None


class ScheduleRemoved(EventData):
    """The schedule has no more ticks."""

    TYPE = "schedule.removed"
    name: str
    reason: str


# ---- Turns ----


class TurnStarted(EventData):
    """The turn's first attempt begins, on that version of the app. Stored format 1 names none."""

    TYPE, SENSITIVITY = "turn.started", "internal"
    turn: int
    app_version: str | None = None


class TurnSuspended(EventData):
    """The turn holds no slot.

    It is `waiting`, `paused`, `ready` for a slot, or stopped by a `shutdown`. `effects` are tools
    that wait in a call inside them, and `limits` are the shared limits that it waits for. Only
    stored format 1 names the calls that it `awaits`.
    """

    TYPE, SENSITIVITY = "turn.suspended", "internal"
    turn: int
    reason: str
    effects: list[str] = []
    awaits: list[str] | None = None
    limits: list[str] = []


class TurnResumed(EventData):
    """The turn goes on: in memory if `attempt` is there, and otherwise by a replay."""

    TYPE, SENSITIVITY = "turn.resumed", "internal"
    turn: int
    alone: bool
    attempt: int | None = None


class TurnHeld(EventData):
    """That version of the app left the recorded path, so the turn waits for one that fits.

    The steps and sleeps that its attempt had added are taken off the record.
    """

    TYPE = "turn.held"
    turn: int
    app_version: str
    reason: str


class TurnAdopted(EventData):
    """Another version of the app has replayed all that binds the turn, and goes on with it."""

    TYPE, SENSITIVITY = "turn.adopted", "internal"
    turn: int
    app_version: str


class TurnPatched(EventData):
    """What `turn.patched` gives for that name, for the rest of the turn."""

    TYPE = "turn.patched"
    name: str
    value: bool


class TurnReordered(EventData):
    """Changed code skipped these results, or got them in another order than the log's."""

    TYPE, SENSITIVITY = "turn.reordered", "internal"
    moves: dict[str, Payload]


class ClockRead(EventData):
    """What `turn.now()` gave."""

    TYPE, SENSITIVITY = "turn.clock_read", "internal"
    reads: dict[str, Number]


class TurnReleased(EventData):
    """The turn outlasted its round in quarantine. It goes on, with one crash forgiven."""

    TYPE, SENSITIVITY = "turn.released", "internal"
    turn: int
    deaths: int


class TurnCancelling(EventData):
    """The turn has been told to stop."""

    TYPE, SENSITIVITY = "turn.cancelling", "internal"
    turn: int
    reason: str


class TurnEnded(EventData, kw_only=True):
    """The result of the turn's inputs.

    `causes` are the calls that a retry runs again. `output_as` has the types of a sub-agent's
    output, and `state` holds only what changed. `refused` names calls that stood outside
    `turn.cleanup()` after a cancel. `said` is the text of a cancelled turn that called
    `keep_text()`. `kept_effects` are those of the turns that were rewound just before it.
    A turn that did not succeed names the `signals` that it has spent.
    """

    TYPE = "turn.ended"
    turn: int = 0
    input_ids: list[str] = []
    outcome: str
    causes: list[str] | None = None
    error: str | None = None
    traceback: str | None = None
    output: Json = UNSET
    output_as: Payload = {}
    state: list[Json] = []
    cleanup: str | None = None
    refused: list[str] = []
    said: str = ""
    kept_effects: list[Payload] = []
    spent: Amounts = {}
    signals: list[Payload] = []


class TurnInherited(EventData):
    """A turn of history that a fork took over."""

    TYPE = "turn.inherited"
    turn: int
    inputs: list[Json]
    outcome: str
    output: Json
    error: str | None
    retried: bool
    calls: list[Payload]
    said: str | None = None
    input_ids: list[str] = []
    kept_effects: list[Payload] = []


# ---- Recorded calls ----


class CallEvent(EventData):
    """An event of a recorded call, such as a step or an effect."""

    call: str
    kind: str = ""
    name: str = ""


class CallSpec(CallEvent, eq=False):
    """What the agent asked for. A call's first event has these fields, as far as they apply."""

    inside: list[str] = []
    """The calls that it was made inside of, outermost first."""
    in_cleanup: bool = False
    """It was made in a `turn.cleanup()` block."""
    key: Json = UNSET
    """The key that the agent gave it."""
    arguments: Json = UNSET
    """The arguments of an effect or of a model's tool call, cut short if they are large."""
    idempotent: bool | None = None
    """The effect is safe to run again."""
    reconcilable: bool | None = None
    """The effect has a read that can tell whether it took place."""
    returns: Payload | UnsetType | None = UNSET
    """The JSON types and required keys of the effect's result, if its annotation limits them."""
    fingerprint: str = field(default="", name="same")
    """What the effect has in common with any other that may repeat it."""
    seconds: Number | None = None
    """How long a sleep or a timer lasts."""
    site: str | None = None
    """A digest of the lines of code that led to a sleep."""
    amounts: Amounts | None = None
    """What a spend charges."""
    used: bool | None = None
    """The spend is for what is already used, so no budget can refuse it."""
    for_session: str | None = None
    """The sub-agent that the spend is paid for."""
    preview: Json = UNSET
    """What an approval shows, or what a question asks."""
    schema: Payload | None = None
    """The JSON Schema of a question's answer."""
    misfit: str | None = None
    """Why the answer did not fit, when the question was last asked."""
    editable: bool | None = None
    """Whoever grants the approval may change what it shows."""
    to: str | None = None
    """`user` if the approval or question is for the end user. Otherwise it is for staff."""
    consent: Payload | None = None
    """The `askers` and `approvers` of an approval that the access policy asks for."""
    task: str | None = None
    """The place in the tree of tasks from which it was made. Stored format 1 has none."""
    shares: str | None = None
    """The earlier timer whose deadline this timer has."""
    ahead: bool = False
    """A replay made it while recorded results were still to come."""
    detached: bool = False
    """The agent did not wait for it, and a replay does not ask for it."""
    repeats: str | None = None
    """The failed effect whose `action_id` this one takes over."""
    replaces: list[str] | None = None
    """The calls that this one stands for, since a replay showed or awaited something else."""
    timers: list[str] = []
    """The timeouts after which the agent stops waiting for the approval or question."""
    action_id: str = ""
    """The effect's idempotency key."""
    cost: Amounts | None = None
    """The budget that is held for the effect."""
    session: str = ""
    """The session of a child, or the recipient of a message."""
    due: Number | None = None
    """When a sleep or a timer ends, or a `receive` or a question times out."""

    def __eq__(self, other: object) -> bool:
        """By its JSON, since a checkpoint does not say which type of event it came from."""
        return isinstance(other, CallSpec) and self.to_json() == other.to_json()

    def values(self) -> tuple[Any, ...]:
        """Its fields in order, which are the first arguments of a call's first event."""
        return astuple(self)


class CallOutcome(CallSpec, kw_only=True):
    """How a call ended. `item.completed`, `item.failed` and `item.late_result` have these."""

    id: str | None = None
    """The question whose answer settled it."""
    subject: str = LOCAL
    """Who answered an approval, unless it was the home's owner."""
    answer: str | None = None
    """A summary of that answer, by which a repeat of it is recognised."""
    by: str | None = None
    """The person who settled it, or `reconcile`."""
    note: str | None = None
    """The reason that the person gave."""
    error: Payload | None = None
    """The exception that it raised."""
    causes: list[str] | None = None
    """The failed calls inside it that made it fail."""
    value: Json = UNSET
    """Its result. A framework's tool that failed may have one too, which holds what it changed."""
    types: list[Json] | None = None
    """The types in the result, if its annotation alone would not bring them back."""
    unset: Json = None
    """The fields of models in the result that were left at their defaults."""
    echo: list[Json] | None = None
    """Where in the result the text is that the step emitted."""
    reasoning: str | list[Json] | None = None
    """The reasoning that the step emitted, or where in the result it is."""
    input_ids: list[str] | None = None
    """The inputs that a steering read took."""
    signal: Payload | None = None
    """The `id` and the `seq` of the signal that a `receive` took."""
    refusal: Payload | None = None
    """The `code` and the `suggestion` with which its recipient refused a message."""
    state: list[Json] | None = None
    """Its changes to `turn.state`."""
    absorbed: bool = False
    """The step's function caught a cancel, and went on."""
    took_place: bool = False
    """The effect ran, and only its result could not be stored."""
    safe: Json = None
    """The failed effect may run again with no question."""
    not_done: bool | None = None
    """The effect raised `NotDone`."""
    reason: str | None = None
    """Why it failed, if it did not raise."""
    refund: Amounts | None = None
    """The cost that goes back to the budget."""

    def to_json(self) -> Payload:
        """As for any struct, except that a result, which may be large, is shared and not copied."""
        if self._json or type(self.value) not in (dict, list):
            return JsonStruct.to_json(self)
        return replace(self, value=None).to_json() | {"value": self.value}

    @property
    def result(self) -> Payload:
        """The value with what it takes to bring its types back, as `Returns.restore` reads it."""
        result = {"value": self.value}
        if self.types is not None:
            result["types"] = self.types
        if self.unset is not None:
            result["unset"] = self.unset
        return result


class ItemStarted(CallSpec, kw_only=True):
    """A call is under way. This is an effect's intent. A step has one only if it runs for 20 ms.
    That is stored with the turn's next commit, often the step's result, or else after 5 seconds."""

    TYPE = "item.started"
    run: str | None = None


class ItemCompleted(CallOutcome):
    """The call has its result."""

    TYPE = "item.completed"


class ItemFailed(CallOutcome):
    """The call raised, or was resolved as failed."""

    TYPE = "item.failed"


class ItemUncertain(CallSpec, kw_only=True):
    """No one knows whether the effect took place. With `lingers`, it may still land."""

    TYPE = "item.uncertain"
    reason: str
    running: bool
    may_still_land: bool = field(name="lingers")
    cut_off: bool | None = None


class ItemNeedsConfirmation(EventData):
    """A person must `resolve` this `id`."""

    TYPE = "item.needs_confirmation"
    call: str
    id: str
    name: str
    action_id: str
    reason: str


class ItemCleared(CallEvent):
    """The effect or child may run again. A `parked` one was only waiting when its turn left.

    For a `receive`, the agent has stopped waiting, and any signal that it took is unread again.
    A person's word has the reason that they gave in `note`, and says whether it `runs_again`.
    """

    TYPE = "item.cleared"
    id: str | None = None
    answer: str | None = None
    by: str | None = None
    reason: str | None = None
    parked: bool = False
    refund: Amounts | None = None
    action_id: str = ""
    note: str | None = None
    runs_again: str | None = None


class ItemAbandoned(CallEvent):
    """The agent stopped waiting for the call, `after` the result of that other call."""

    TYPE = "item.abandoned"
    task: str | None = None
    inside: list[str] = []
    after: str | None = None


class ItemJoined(CallEvent, kw_only=True):
    """The agent waits again for the call that it `joins`, which it had abandoned."""

    TYPE = "item.joined"
    task: str | None = None
    inside: list[str] = []
    joins: str


class ItemReopened(EventData):
    """A step's next try will run these failed calls again."""

    TYPE, SENSITIVITY = "item.reopened", "internal"
    calls: list[str]


class ItemLateResult(CallOutcome):
    """A run ended after its effect had been settled. It changes nothing."""

    TYPE = "item.late_result"


class ApprovalRequested(CallSpec, kw_only=True):
    """A person must answer this `id`. The event that closes it repeats `to`."""

    TYPE = "approval.requested"
    reason: str | None = None
    id: str
    expires_at: Number | None


class ApprovalAnswered(CallEvent, kw_only=True):
    """The fields of an approval's answer. It repeats `to`, so that it can be shown on its own."""

    id: str
    to: str | None = None
    subject: str = LOCAL
    answer: str
    value: Payload


class ApprovalGranted(ApprovalAnswered):
    """`value` is the `Decision`. `subject` is who answered, unless it was the home's owner."""

    TYPE = "approval.granted"


class ApprovalDenied(ApprovalAnswered):
    """`value` is the `Decision`. `subject` is who answered, unless it was the home's owner."""

    TYPE = "approval.denied"


class ApprovalDeniedHeadless(CallSpec, kw_only=True):
    """The setting `approvals` is `deny`."""

    TYPE = "approval.denied.headless"
    reason: str | None = None
    hint: str
    value: Payload


class ApprovalExpired(ApprovalAnswered):
    """The approval's timeout denied it."""

    TYPE = "approval.expired"


class ApprovalCancelled(CallEvent, kw_only=True):
    """The agent stopped waiting for it, its turn ended, or a replay showed another preview."""

    TYPE = "approval.cancelled"
    id: str
    to: str | None = None


class QuestionAsked(CallSpec, kw_only=True):
    """A person must `answer` this `id`. The event that closes it repeats `to`."""

    TYPE = "question.asked"
    id: str


class QuestionAnswered(CallEvent, kw_only=True):
    """`value` is the answer. It has an `input_id` if it was the user's next message."""

    TYPE = "question.answered"
    id: str
    to: str | None = None
    answer: str
    by: str
    value: Json
    input_id: str | None = None


class QuestionExpired(CallEvent, kw_only=True):
    """The question's timeout ran out."""

    TYPE = "question.expired"
    id: str
    to: str | None = None
    answer: str
    reason: str


class QuestionCancelled(CallEvent, kw_only=True):
    """The agent stopped waiting for it, its turn ended, or a replay asked something else."""

    TYPE = "question.cancelled"
    id: str
    to: str | None = None


class ApprovalRelayed(EventData):
    """That sub-agent logged this event about an approval or a question for the user.

    An end user gets it as an event of that `type`.
    """

    TYPE = "approval.relayed"
    session: str
    type: str
    payload: Payload


# ---- Recovery ----


class OrphanDetected(EventData):
    """An attempt started, and its actor or process is gone."""

    TYPE, SENSITIVITY = "session.orphan.detected", "internal"
    turn: int
    attempt: int
    deaths: int


class RecoveryScanned(EventData):
    """How many calls are of each class."""

    TYPE, SENSITIVITY = "session.recovery.scanned", "internal"
    reused: int
    replayable: int
    reconciled: int
    needs_confirmation: int
    running: int
    orphan: int


class RecoveryCompleted(EventData):
    """The session can go on."""

    TYPE, SENSITIVITY = "session.recovery.completed", "internal"


class SessionTruncated(EventData):
    """This range was damaged and set aside, or was lost in a failover.

    With the reason `copied`, this log is a copy whose original went on. With `moved`, its copy went
    on, and with `rolled back`, the store went back in time. From here on, the effects of unfinished
    inputs need confirmation.
    """

    TYPE, SENSITIVITY = "session.truncated", "internal"
    first: int = field(name="from")
    last: int = field(name="to")
    reason: str | None = None


# ---- Tools ----


class ToolPlanned(EventData):
    """The release, target and payload of an action, kept for a later reconcile."""

    TYPE = "tool.planned"
    action_id: str | None
    plan: Payload


class BrokerDecided(EventData):
    """The broker's decision on an action."""

    TYPE = "broker.decided"
    decision: str
    subject: str
    command: str
    resource: Json
    reason: str
    operation: Json
    stage: str
    spend: Json
    action_id: str | None


class ToolFinished(EventData):
    """How a run of the command ended. If it failed, this has its error too."""

    TYPE = "tool.finished"
    command: str
    outcome: str
    action_id: str | None
    exit_code: int | None
    survivors: Json
    helper: bool
    code: str | None = None
    message: str | None = None
    suggestion: str | None = None


class ToolCallFailed(EventData):
    """The error of a call from the shell or over MCP."""

    TYPE = "tool.failed"
    outcome: str
    code: str
    message: str
    suggestion: str


TYPES: dict[str, type[EventData]] = {
    kind.TYPE: kind for kind in list(globals().values()) if hasattr(kind, "TYPE")
}
"""The type of each event's payload, by the event's `type`."""
