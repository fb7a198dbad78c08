"""Every move between two states is either reached by a story here, or refused."""

from itertools import product

import pytest

from tenure import Conflict, State
from tenure.kernel.transaction import Transaction
from tests.kernel.driver import Driver

STORIES = {
    ("IDLE", "RUNNING"): "send a",
    ("IDLE", "PAUSED"): "pause",
    ("IDLE", "DRAINING"): "close",
    ("RUNNING", "IDLE"): "send a; end",
    ("RUNNING", "WAITING_APPROVAL"): "send a; ask x",
    ("RUNNING", "PAUSED"): "send a; model_down",
    ("RUNNING", "DRAINING"): "send a; close",
    ("RUNNING", "FAILED"): "send a; end failed",
    ("WAITING_APPROVAL", "RUNNING"): "send a; ask x; approve x",
    ("WAITING_APPROVAL", "IDLE"): "send a; ask x; interrupt; end",
    ("WAITING_APPROVAL", "PAUSED"): "send a; ask x; pause",
    ("WAITING_APPROVAL", "FAILED"): "send a; ask x; end failed",
    ("WAITING_APPROVAL", "DRAINING"): "send a; ask x; close",
    ("PAUSED", "RUNNING"): "send a; pause; resume",
    ("PAUSED", "WAITING_APPROVAL"): "send a; ask x; pause; resume",
    ("PAUSED", "IDLE"): "pause; resume",
    ("PAUSED", "FAILED"): "send a; end failed; pause; resume",
    ("PAUSED", "DRAINING"): "pause; close",
    ("DRAINING", "COMPLETED"): "send a; close; end",
    ("FAILED", "IDLE"): "send a; end failed; retry",
    ("FAILED", "PAUSED"): "send a; end failed; pause",
    ("FAILED", "DRAINING"): "send a; end failed; close",
}
WAYS_IN = {
    "IDLE": "create",
    "RUNNING": "send a",
    "WAITING_APPROVAL": "send a; ask x",
    "PAUSED": "pause",
    "DRAINING": "send a; close",
    "FAILED": "send a; end failed",
    "COMPLETED": "close",
}
ILLEGAL = [move for move in product(map(str, State), repeat=2) if move not in STORIES]


def driven_to(state):
    driver = Driver()
    for command in WAYS_IN[state].split("; "):
        driver.do(command)
    assert driver.session.state == state
    return driver


@pytest.mark.parametrize(("source", "target"), STORIES)
def test_a_legal_move_is_an_event(source, target):
    driver = Driver()
    printed = [driver.do(command) for command in STORIES[source, target].split("; ")]
    assert f"{source} -> {target}" in printed[-1]


@pytest.mark.parametrize(("source", "target"), ILLEGAL)
def test_any_other_move_is_a_conflict_that_names_both_states(source, target):
    driver = driven_to(source)
    change = Transaction(driver.session, driver.rules, driver.now, {})
    with pytest.raises(Conflict, match=f"{source} to {target}"):
        change.move(State(target), "a test")
    assert (change.events, driver.session.state) == ([], source)


@pytest.mark.parametrize(
    ("source", "verb", "target"),
    [
        *[(state, "pause", "PAUSED") for state in ("PAUSED", "DRAINING", "COMPLETED")],
        *[(state, "close", "DRAINING") for state in ("DRAINING", "COMPLETED")],
        *[(state, "resume", "RUNNING") for state in WAYS_IN if state != "PAUSED"],
    ],
)
def test_a_caller_who_asks_for_an_illegal_move_is_told_so(source, verb, target):
    driver = driven_to(source)
    assert driver.do(verb) == ["=> refused CONFLICT"]
    assert f"{source} to {target}" in driver.refusal.message
