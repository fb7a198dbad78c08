"""What callers and agents get back from a session."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Final, Literal, TypeAlias

from tenure.kernel.errors import Code, TenureError
from tenure.kernel.events import Json
from tenure.kernel.states import State

Audience: TypeAlias = Literal["staff", "user"]
"""Whom a question is put to. Staff may also answer what is put to the user."""
STAFF: Final = "staff"
USER: Final = "user"
CLIENT_TOOL: Final = "client tool"
"""The name of a question that asks the user's front end to run one of its tools."""

WAITERS_LISTED = 100
Missed: TypeAlias = Literal["latest", "all", "skip"]
"""Which of the ticks that a schedule has missed become inputs."""
RunsAgain: TypeAlias = Literal["yes", "if_retried", "no"]
"""Whether an effect that did not take place runs again. Once its turn is over, it does not."""


class Policy(StrEnum):
    """What becomes of an input that arrives while its session is busy."""

    QUEUE = "queue"
    REJECT = "reject"
    INTERRUPT = "interrupt"
    COALESCE = "coalesce"


PolicyChoice: TypeAlias = Policy | Literal["queue", "reject", "interrupt", "coalesce"]


class Admission(StrEnum):
    """The status of a receipt. An `admitted` input found its session free."""

    ADMITTED = "admitted"
    QUEUED = "queued"
    COALESCED = "coalesced"
    REJECTED = "rejected"


class Outcome(StrEnum):
    """How an input ended. One that is `dropped` never ran."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    DROPPED = "dropped"


@dataclass(frozen=True)
class Receipt:
    """The answer to an input. Unless it is `rejected`, the input is committed."""

    status: Admission
    input_id: str
    duplicate: bool = False
    position: int | None = None
    merged_into: str | None = None
    code: Code | None = None
    reason: str | None = None
    suggestion: str | None = None
    retry_after_ms: int | None = None

    @classmethod
    def rejecting(cls, input_id: str, error: TenureError) -> Receipt:
        return cls(
            Admission.REJECTED,
            input_id,
            code=error.code,
            reason=error.message,
            suggestion=error.suggestion,
            retry_after_ms=1000 if error.retryable else None,
        )


@dataclass(frozen=True)
class Result:
    """How an input ended. `error` says why, for every outcome but `succeeded`."""

    outcome: Outcome
    output: Json = None
    error: str | None = None
    spent: dict[str, int | float] = field(default_factory=dict)
    """What its turn used, with its sub-agents, whether or not there is a budget."""


@dataclass(frozen=True)
class Pending:
    """What waits for a person: an `approval`, a `question`, or an effect's `confirmation`.

    The `preview` of a question is what it asks.
    """

    id: str
    session_id: str
    kind: str
    name: str
    preview: Json
    requested_at: float
    reason: str | None = None
    action_id: str | None = None
    expires_at: float | None = None
    editable: bool = False
    to: Audience = STAFF
    consent: Json = None
    """If the access policy asks it: the `askers`, who cannot grant it, and the `approvers`.

    If the caller may not grant it, `refusal` says why.
    """
    schema: Json = None
    """The JSON Schema that the answer to a question must fit."""
    runs_again: RunsAgain | None = None
    """For a confirmation: what the verdict `retry` would lead to."""


@dataclass(frozen=True)
class Answered:
    """How an approval, a question or a confirmation was closed, and by whom.

    `value` is the changed request, the answer or the effect's result, if one was given.
    """

    verdict: Literal[
        "approved", "denied", "answered", "done", "retry", "fail", "expired", "withdrawn"
    ]
    by: str
    at: float
    reason: str | None = None
    value: Json = None
    runs_again: RunsAgain | None = None
    counted: bool = False
    """The call that returned this gave that answer. Otherwise the same had been given before."""

    def __str__(self) -> str:
        if self.verdict == "expired":
            return "closed by its timeout"
        is_resolved = self.verdict in ("done", "retry", "fail")
        return "resolved as " * is_resolved + self.verdict + (f" by {self.by}" if self.by else "")


@dataclass(frozen=True)
class Decision:
    """The answer to an approval. `arguments` is set only if the person changed the request."""

    approved: bool
    by: str
    reason: str | None = None
    arguments: Json = None
    at: float | None = field(default=None, compare=False)
    """When a person answered, in seconds since the epoch."""

    def __bool__(self) -> bool:
        return self.approved


@dataclass(frozen=True)
class Snapshot:
    """A session as of `last_seq`. `queue` and `running` hold input ids, in order."""

    session_id: str
    state: State
    last_seq: int
    epoch: int
    queue: list[str]
    pending: list[Pending]
    running: list[str]
    agent: str
    metadata: Json
    turns: int
    waiting_for: str
    budget: dict[str, float] = field(default_factory=dict)
    archived: bool = False
    children: list[str] = field(default_factory=list)
    """The sessions of the sub-agents that its turn is waiting for."""
    parent: str | None = None
    """The session that this one is a sub-agent of."""
    resume_at: float | None = None
    """When it resumes by itself, if an outage has paused it."""
    awaited_signals: list[str] = field(default_factory=list)
    """The names of the signals that its turn is waiting for."""
    unread_signals: dict[str, int] = field(default_factory=dict)
    """How many signals of each name no turn has received yet."""
    text_question: str | None = None
    """The id of the question that an input sent `as_answer` would answer, if there is one."""
    app_version: str | None = None
    """The version of the app that began its unfinished turn."""
    held: str | None = None
    """If that turn is held, how the code that last tried it differs from its record."""
    title: str | None = None
    spent: dict[str, int | float] = field(default_factory=dict)
    """What all of its turns have used, with the sub-agents that have ended."""
    created_at: float | None = field(default=None, compare=False)
    """It tells this session from a deleted one that had its id."""
    quarantined: bool = False
    """Whether its turn was running in several crashes, and waits for its round to resume."""
    updated_at: float | None = field(default=None, compare=False)
    """As in its line of a listing. Each change of state moves it."""


@dataclass(frozen=True)
class SessionInfo:
    """A session's line in a listing."""

    id: str
    state: State
    agent: str
    metadata: Json
    turns: int
    queued: int
    pending: int
    created_at: float
    updated_at: float
    app_version: str | None = None
    """The version of the app that began its unfinished turn."""
    title: str | None = None
    held: bool = False
    """Whether its turn waits for a version of the app that fits it."""
    quarantined: bool = False
    """Whether its turn was running in several crashes, and waits for its round to resume."""


@dataclass(frozen=True)
class TenantInfo:
    """How many of a tenant's sessions are running, paused and failed, and how much waits."""

    name: str
    running: int
    paused: int
    failed: int
    queued: int
    """The inputs that wait for a turn."""
    pending: int
    """The approvals, questions and uncertain effects that wait for a person."""


@dataclass(frozen=True)
class LimitWaiter:
    """A call that has waited so many `seconds` for a shared limit."""

    tenant: str
    session_id: str
    priority: int
    seconds: float


@dataclass(frozen=True)
class LimitUse:
    """A shared limit, and how much of it is in use over all hosts."""

    name: str
    concurrency: int | None
    per_minute: int | None
    in_use: int
    waiting: int
    last_minute: int | None
    """How many calls have begun in the last minute, if it has a `per_minute`."""
    held_for: float
    """The seconds for which a `Retry-After` still holds its calls back."""
    waiters: list[LimitWaiter]
    """The calls that have waited longest."""


@dataclass(frozen=True)
class Schedule:
    """A schedule's line in a listing. Times are in seconds since 1970."""

    name: str
    session_id: str
    content: Json
    cron: str | None
    every: float | None
    tz: str
    policy: str | None
    missed: Missed
    next_at: float
    last_at: float | None = None
    last_input_id: str | None = None
    last_outcome: str | None = None
    """How the latest tick to end did: an `Outcome`, or `missed` or `rejected`."""


@dataclass(frozen=True)
class Deletion:
    """How many sessions were deleted. While erasure is `pending`, files still hold their traces."""

    sessions: int
    pending: bool = False


@dataclass(frozen=True)
class PastCall:
    """A recorded call of a finished turn: `done`, `failed`, `unknown` or `not_started`."""

    kind: str
    name: str
    key: Json
    status: str
    value: Json = None
    error: str | None = None
    arguments: Json = None
    """An effect's arguments, cut short if they are large."""


@dataclass(frozen=True)
class PastTurn:
    """A finished turn, as `history` gives it. `inputs` ends with any steering it read.

    One that was `retried` has handed its inputs and its calls on to the next turn.
    """

    number: int
    inputs: list[Json]
    outcome: Outcome
    output: Json = None
    error: str | None = None
    retried: bool = False
    calls: list[PastCall] = field(default_factory=list)
    said: str = ""
    """What it had emitted, if it called `keep_text` and was then cancelled."""
    input_ids: list[str] = field(default_factory=list)
    """The inputs that got its result."""
    kept_effects: list[PastCall] = field(default_factory=list)
    """The effects of the turns that were rewound just before it, with `effects="keep"`."""

    @property
    def text(self) -> str:
        return text_of(self.inputs)


def takes_text(schema: Json) -> bool:
    """Whether a question with this schema is answered by text, such as the user's next message."""
    return bool(schema) and schema.get("type") == "string"


def text_of(contents: list[Json]) -> str:
    """The text of some inputs: strings as they are, the `text` of an object, or else JSON.

    A `File` has no text.
    """
    return "\n".join(map(_text, contents))


def _text(content: Json) -> str:
    if isinstance(content, str):
        return content
    if _has_text(content):
        return str(content["text"])
    if is_file(content):
        return ""
    if isinstance(content, list) and any(_has_text(part) or is_file(part) for part in content):
        return text_of([part for part in content if isinstance(part, str) or _has_text(part)])
    return json.dumps(content, ensure_ascii=False)


def is_file(content: Json) -> bool:
    return isinstance(content, dict) and content.get("type") == "file" and "media_type" in content


def _has_text(content: Json) -> bool:
    return isinstance(content, dict) and isinstance(content.get("text"), str)
