"""The outbox: messages from one session to another. Stored events call each a `letter`.

A message is committed together with its cause, and stays in the sender's outbox until the recipient
has committed it too. So a parent and its child cannot lose each other in a crash.

The body of a `start` is a `ChildStart`, of a `charge` a `Charge`, and of a `settle` a `Settlement`.
A `cancel` names the call, and a `relay` is the `ApprovalRelayed` that the parent is to log. An
`answer` is the user's `Answer` to a sub-agent, and a `send` or a `signal` is a `Message`. A
`schedule` is the `ScheduleSet` of a schedule that moves to the recipient.
"""

from __future__ import annotations

from typing import TypeAlias

from msgspec import field

from tenure.kernel import events as e
from tenure.kernel.commands import Delivered
from tenure.kernel.events import Amounts, Json, JsonStruct, MessageKind, Payload
from tenure.kernel.model import Input
from tenure.kernel.results import USER
from tenure.kernel.transaction import Transaction

_ForAPerson: TypeAlias = (
    e.ApprovalRequested
    | e.ApprovalAnswered
    | e.ApprovalCancelled
    | e.QuestionAsked
    | e.QuestionAnswered
    | e.QuestionExpired
    | e.QuestionCancelled
)


class ChildStart(JsonStruct):
    """The input of a child. `lineage` has the fields that its `session.created` is to have."""

    input_id: str
    call: str
    agent: str
    content: Json
    metadata: Json
    lineage: Payload
    suspect: bool = False
    senders: list[str] = field(default_factory=list)
    priority: int = 0
    limits: list[str] = field(default_factory=list)


class Charge(JsonStruct):
    """A child's spend, for its parent to pay. `under` is the parent's call of that child."""

    call: str
    amounts: Amounts
    used: bool
    under: str


class Settlement(JsonStruct):
    """The end of a call that the recipient waits for: a `value`, or the `reason` that it failed."""

    call: str
    result: Payload
    spent: Amounts = field(default_factory=dict)
    """What the sub-agent used."""


class Answer(JsonStruct):
    """The user's message, for the question of a sub-agent that has this `id`."""

    id: str
    text: str
    by: str


class Message(JsonStruct):
    """What a `call` sends to another session: a `Send` or a `Signal`, as JSON."""

    call: str
    command: Payload
    senders: list[str] = field(default_factory=list)
    suspect: bool = False


def post(tx: Transaction, to: str, kind: MessageKind, body: JsonStruct) -> None:
    tx.emit(e.LetterPosted(tx.new_id(), to, kind, body.to_json()))


def post_to_parent(tx: Transaction, kind: MessageKind, body: JsonStruct) -> None:
    if parent := tx.session.created.parent:
        post(tx, parent, kind, body)


def delivered(tx: Transaction, command: Delivered) -> None:
    """Takes a message out of the outbox. The reply to it ends its call, if that is on record."""
    if message := tx.session.outbox.get(command.id):
        call = command.outcome and tx.session.calls.get(message.body["call"])
        if call and call.blocks and command.outcome:
            kind = e.ItemCompleted if "value" in command.outcome else e.ItemFailed
            tx.emit(call.event(kind, command.outcome))
        tx.emit(e.LetterDelivered(command.id))


def emit_and_relay(tx: Transaction, data: _ForAPerson) -> None:
    """Opens or closes a question. The user follows the session at the top, so theirs go up."""
    tx.emit(data)
    if data.to == USER:
        post_to_parent(tx, "relay", e.ApprovalRelayed(tx.session.key.id, data.TYPE, data.to_json()))


def tell_parent(tx: Transaction, input: Input, ended: e.TurnEnded) -> None:
    """If a parent's call is waiting for this input, gives it the result."""
    if call := input.admitted.for_call:
        if ended.outcome == "succeeded":
            result = {"value": ended.output} | ended.output_as
        else:
            result = {"reason": f"Sub-agent {tx.session.agent!r} {ended.outcome}: {ended.error}"}
        post_to_parent(tx, "settle", Settlement(call, result, ended.spent))
