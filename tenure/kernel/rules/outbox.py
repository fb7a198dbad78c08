"""Messages to other sessions.

A letter is committed together with its cause, and stays in the sender's log until the recipient
has committed it too. So a parent and its child cannot lose each other in a crash.
"""

from __future__ import annotations

from tenure.kernel import events as e
from tenure.kernel.commands import Delivered
from tenure.kernel.events import Payload
from tenure.kernel.model import Input
from tenure.kernel.results import USER
from tenure.kernel.transaction import Transaction


def post(change: Transaction, to: str, kind: str, body: Payload) -> None:
    change.emit(e.LETTER_POSTED, {"letter": change.new_id(), "to": to, "kind": kind, "body": body})


def delivered(change: Transaction, command: Delivered) -> None:
    if command.letter in change.session.letters:
        change.emit(e.LETTER_DELIVERED, {"letter": command.letter})


def relay_question(change: Transaction) -> None:
    """Passes on the latest event, which opens or closes a question, if that is for the user."""
    event = change.events[-1]
    if event.payload.get("to") == USER:
        relay(change, {"session": event.session_id, "type": event.type, "payload": event.payload})


def relay(change: Transaction, news: Payload) -> None:
    """The user follows the session at the top, so each parent logs the news and passes it up."""
    if parent := change.session.about.get("parent"):
        post(change, parent, "relay", news)


def tell_parent(change: Transaction, part: Input, outcome: str, details: Payload) -> None:
    """If a parent's call is waiting for this input, gives it the result."""
    if call := part.about.get("for_call"):
        if outcome == "succeeded":
            result = {"value": details["output"]} | details.get("output_as", {})
        else:
            result = {"reason": f"Sub-agent {change.session.agent!r} {outcome}: {details['error']}"}
        post(change, change.session.about["parent"], "settle", {"call": call, "result": result})
