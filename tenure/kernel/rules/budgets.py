"""Budgets of a session and of an input. A child has none of its own: it charges its parent."""

from __future__ import annotations

from tenure.kernel import events as e
from tenure.kernel.commands import TopUp
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Payload
from tenure.kernel.model import SPEND, SessionState
from tenure.kernel.rules import outbox
from tenure.kernel.states import CLOSED, PAUSED
from tenure.kernel.transaction import Transaction

SPENT = "budget spent"


def remaining(session: SessionState) -> dict[str, float]:
    """For each amount that has a budget, what is left of the tighter one."""
    left = dict(session.budget)
    for name, amount in session.turn.budget.items() if session.turn else ():
        left[name] = min(amount, left.get(name, amount))
    return left


def affordable(change: Transaction, amounts: Payload) -> bool:
    """Pauses the session if it is not."""
    left = remaining(change.session)
    short = [name for name in amounts if name in left and round(left[name] - amounts[name], 9) < 0]
    if short and change.session.state not in (PAUSED, *CLOSED):
        change.move(PAUSED, f"{SPENT}: {', '.join(short)}")
    return not short


def spend(change: Transaction, about: Payload) -> None:
    session = change.session
    assert session.turn
    if session.about.get("funded"):
        change.emit(e.ITEM_STARTED, about)
        body = {
            "call": about["call"],
            "amounts": about["amounts"],
            "used": about.get("used", False),
            "under": session.turn.inputs[0].about.get("for_call"),
        }
        if body["under"]:
            return outbox.post(change, session.about["parent"], "charge", body)
    elif not about.get("used") and not affordable(change, about["amounts"]):
        return change.emit(e.ITEM_STARTED, about)
    return _pay(change, about)


def pay_what_waits(change: Transaction) -> None:
    session = change.session
    if session.turn and not session.about.get("funded"):
        for call in list(session.calls.values()):
            if call.kind == SPEND and call.blocks and affordable(change, call.about["amounts"]):
                _pay(change, call.about)


def _pay(change: Transaction, about: Payload) -> None:
    if call := change.session.calls.get(about["call"]):
        change.emit_for(call, e.ITEM_COMPLETED, {"value": None})
    else:
        change.emit(e.ITEM_COMPLETED, about | {"value": None})
    tell_child(change, about)


def tell_child(change: Transaction, about: Payload) -> None:
    if child := about.get("for_session"):
        outbox.post(change, child, "settle", {"call": about["call"], "result": {"value": None}})


def top_up(change: Transaction, command: TopUp) -> None:
    """Each amount goes to the tighter of the session's budget and the running input's."""
    session, left = change.session, remaining(change.session)
    shares: Payload = {"session": {}, "input": {}}
    for name, amount in command.amounts.items():
        if name not in left:
            raise InvalidArgument(
                f"The session has no budget of {name!r}.",
                f"It has budgets of: {', '.join(left) or 'nothing'}.",
            )
        if session.budget.get(name) == left[name]:
            shares["session"][name] = amount
        if session.turn and session.turn.budget.get(name) == left[name]:
            shares["input"][name] = amount
    change.emit(e.TOPPED_UP, shares)
