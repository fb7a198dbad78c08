"""Every move in the effect's table is reached by a story here, and any other move is refused."""

from itertools import product

import pytest

from tenure import InternalError
from tenure.kernel import effect_states
from tenure.kernel import events as e
from tenure.kernel.effect_states import MOVES, Trigger
from tenure.kernel.transaction import Transaction
from tests.kernel.driver import Driver

STARTED = "effect pay"
UNCERTAIN = "effect pay reconcilable; effect_ends pay timed_out"
CONFIRMING = "effect pay; effect_ends pay timed_out"
CLEARED = f"{CONFIRMING}; resolve pay retry"
COMPLETED = f"{STARTED}; effect_ends pay returning"
FAILED = f"{STARTED}; effect_ends pay raising"

STORIES = {
    ("new", "start", "started"): STARTED,
    ("new", "lose track", "uncertain"): "effect pay doubted",
    ("started", "complete", "completed"): COMPLETED,
    ("started", "fail", "failed"): FAILED,
    ("started", "clear", "cleared"): f"{STARTED}; effect_ends pay unstarted",
    ("started", "lose track", "uncertain"): f"{STARTED}; recover",
    ("started", "ask", "confirming"): f"{STARTED}; doubt pay",
    ("uncertain", "complete", "completed"): f"{UNCERTAIN}; reconcile pay done",
    ("uncertain", "fail", "failed"): f"{UNCERTAIN}; effect_ends pay raising",
    ("uncertain", "clear", "cleared"): "effect pay reconcilable; recover; reconcile pay not_done",
    ("uncertain", "lose track", "uncertain"): f"{UNCERTAIN}; effect_ends pay uncertain",
    ("uncertain", "ask", "confirming"): f"{UNCERTAIN}; reconcile pay unknown",
    ("uncertain", "start", "started"): "effect pay idempotent; recover; effect pay",
    ("confirming", "complete", "completed"): f"{CONFIRMING}; resolve pay done",
    ("confirming", "fail", "failed"): f"{CONFIRMING}; resolve pay fail",
    ("confirming", "clear", "cleared"): CLEARED,
    ("confirming", "lose track", "confirming"): f"{CONFIRMING}; effect_ends pay uncertain",
    ("cleared", "complete", "completed"): f"{CLEARED}; effect_ends pay returning",
    ("cleared", "fail", "failed"): f"{CLEARED}; effect_ends pay raising",
    ("cleared", "clear", "cleared"): f"{CLEARED}; effect_ends pay unstarted",
    ("cleared", "lose track", "cleared"): f"{CLEARED}; effect_ends pay uncertain",
    ("cleared", "ask", "confirming"): f"{CLEARED}; doubt pay",
    ("cleared", "start", "started"): f"{CLEARED}; effect_ends pay uncertain; effect pay",
    ("completed", "ask", "confirming"): f"{COMPLETED}; doubt pay",
    ("failed", "ask", "confirming"): f"{FAILED}; doubt pay",
    ("failed", "safe retry", "cleared"): (
        f"{STARTED}; effect_ends pay not_done; end failed of=pay; retry"
    ),
    ("failed", "unsafe retry", "uncertain"): f"{FAILED}; end failed of=pay; retry",
}
WAYS_IN = {
    "started": STARTED,
    "uncertain": UNCERTAIN,
    "confirming": CONFIRMING,
    "cleared": CLEARED,
    "completed": COMPLETED,
    "failed": FAILED,
}
PAY = ("pay", "effect", "pay")
EVENTS = {
    "start": e.ItemStarted(*PAY, run="another"),
    "complete": e.ItemCompleted(*PAY, value=None),
    "fail": e.ItemFailed(*PAY, reason="A test."),
    "lose track": e.ItemUncertain(*PAY, reason="A test.", running=False, may_still_land=True),
    "ask": e.ItemNeedsConfirmation("pay", "question", "pay", "action", "A test."),
    "clear": e.ItemCleared(*PAY),
}
ILLEGAL = [pair for pair in product(WAYS_IN, EVENTS) if pair not in {key[:2] for key in STORIES}]


def played(story):
    driver = Driver()
    for command in ["send a", *story.split("; ")]:
        driver.do(command)
    return driver


def test_the_stories_cover_the_table():
    moves = {(source, *move) for source, moves in MOVES.items() for move in moves.items()}
    assert moves == set(STORIES)
    assert {trigger for _, trigger, _ in moves} == set(Trigger)


@pytest.mark.parametrize("move", STORIES, ids=" / ".join)
def test_a_move_in_the_table_is_one_that_the_rules_make(move, monkeypatch):
    made, real = [], effect_states._move

    def watched(effect, trigger):
        moved = real(effect, trigger)
        made.append((effect.status, trigger, moved.status))
        return moved

    monkeypatch.setattr(effect_states, "_move", watched)
    played(STORIES[move])
    assert move in made


@pytest.mark.parametrize(("status", "trigger"), ILLEGAL)
def test_any_other_move_is_refused_and_logs_nothing(status, trigger):
    driver = played(WAYS_IN[status])
    before = driver.session.calls["pay"]
    tx = Transaction(driver.session, driver.rules, driver.now, {})
    with pytest.raises(InternalError, match=f"is {status}, and cannot {trigger}"):
        tx.emit(EVENTS[trigger])
    assert (tx.events, driver.session.calls["pay"]) == ([], before)
