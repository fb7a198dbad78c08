"""Budgets of a session and of an input. A child has none of its own: it charges its parent."""

from __future__ import annotations

from tenure.kernel import events as e
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Amounts, CallSpec
from tenure.kernel.model import SPEND, SessionState
from tenure.kernel.rules import outbox
from tenure.kernel.states import CLOSED, PAUSED
from tenure.kernel.transaction import Transaction

SPENT = "budget spent"
"""How the reason for a pause begins if a top-up would end it."""


def remaining(session: SessionState) -> Amounts:
    """For each amount that has a budget, what is left of the tighter one."""
    left = dict(session.budget)
    for name, amount in session.turn.budget.items() if session.turn else ():
        left[name] = min(amount, left.get(name, amount))
    return left


def affordable(tx: Transaction, amounts: Amounts) -> bool:
    """Whether the budgets can pay this. If they cannot, the session pauses."""
    left = remaining(tx.session)
    short = [name for name in amounts if name in left and round(left[name] - amounts[name], 9) < 0]
    if short and tx.session.state not in (PAUSED, *CLOSED):
        tx.move(PAUSED, f"{SPENT}: {', '.join(short)}")
    return not short


def spend(tx: Transaction, spec: CallSpec) -> None:
    """Pays at once, or leaves the call open until the parent has paid or there is a top-up."""
    session, amounts = tx.session, spec.amounts or {}
    assert session.turn
    if session.created.funded:
        _emit_first(tx, e.ItemStarted(*spec.values()))
        if _charge_parent(tx, spec):
            return None
    elif not spec.used and not affordable(tx, amounts):
        return _emit_first(tx, e.ItemStarted(*spec.values()))
    return _pay(tx, spec)


def pay_what_waits(tx: Transaction) -> None:
    """A cancelled turn has no use for its spends, but for those of its clean-up and children."""
    session, turn = tx.session, tx.session.turn
    if turn and not session.created.funded:
        for call in [each for each in session.calls.values() if each.kind == SPEND and each.blocks]:
            is_wanted = not turn.cancelling or call.spec.in_cleanup or call.spec.for_session
            if is_wanted and affordable(tx, call.spec.amounts or {}):
                _pay(tx, call.spec)


def renew(tx: Transaction) -> None:
    """Asks again for the spends that a retry takes over unpaid from the turn that failed."""
    pay_what_waits(tx)
    for call in list(tx.session.calls.values()) if tx.session.created.funded else ():
        if call.kind == SPEND and call.blocks and not _charge_parent(tx, call.spec):
            _pay(tx, call.spec)


def _charge_parent(tx: Transaction, spec: CallSpec) -> bool:
    """Returns False if the turn's input is not the parent's, so that no one is to be charged."""
    assert tx.session.turn
    if under := tx.session.turn.inputs[0].admitted.for_call:
        charge = outbox.Charge(spec.call, spec.amounts or {}, bool(spec.used), under)
        outbox.post_to_parent(tx, "charge", charge)
    return bool(under)


def _pay(tx: Transaction, spec: CallSpec) -> None:
    if call := tx.session.calls.get(spec.call):
        tx.emit(e.ItemCompleted(*call.ref, value=None))
    else:
        _emit_first(tx, e.ItemCompleted(*spec.values(), value=None))
    tell_child(tx, spec)


def _emit_first(tx: Transaction, data: CallSpec) -> None:
    is_for_time = data.name != SPEND
    tx.emit(data.ending_with("in_cleanup", "value") if is_for_time and data.in_cleanup else data)


def tell_child(tx: Transaction, spec: CallSpec) -> None:
    """Lets a child go on, if this spend was paid for it."""
    if spec.for_session:
        outbox.post(tx, spec.for_session, "settle", outbox.Settlement(spec.call, {"value": None}))


def top_up(tx: Transaction, amounts: Amounts) -> None:
    """Each amount goes to the tighter of the session's budget and the running input's."""
    session, left = tx.session, remaining(tx.session)
    shares = e.ToppedUp(session={}, input={})
    for name, amount in amounts.items():
        if name not in left:
            raise InvalidArgument(
                f"The session has no budget of {name!r}.",
                f"It has budgets of: {', '.join(left) or 'nothing'}.",
            )
        if session.budget.get(name) == left[name]:
            shares.session[name] = amount
        if session.turn and session.turn.budget.get(name) == left[name]:
            shares.input[name] = amount
    tx.emit(shares)
