"""Messages between a parent and its sub-agent: relayed questions, and copies that come late."""

from tenure.kernel import commands as c
from tenure.kernel.decide import decide
from tenure.kernel.events import Origin
from tenure.kernel.transaction import Transaction
from tests.kernel.driver import Driver


def logged_for(driver, type, letter_id):
    change = Transaction(driver.session, driver.rules, driver.now, driver.rows)
    news = {"session": "child", "type": type, "payload": {"id": "q", "to": "user"}}
    decide(change, c.OutboxMessage("child", "relay", news), Origin("agent", letter_id))
    return [event.type for event in change.events]


def test_a_letter_that_arrives_twice_is_logged_once():
    driver = Driver()
    assert logged_for(driver, "approval.cancelled", "first") == ["approval.relayed"]
    assert logged_for(driver, "approval.cancelled", "first") == []


def test_a_question_from_a_sub_agent_that_no_one_waits_for_is_not_announced():
    assert logged_for(Driver(), "approval.requested", "first") == []


def test_a_late_copy_of_a_cancel_leaves_the_next_turn_running():
    def cancelled_by(letter_id):
        change = Transaction(driver.session, driver.rules, driver.now, driver.rows)
        decide(change, c.OutboxMessage("parent", "cancel", {}), Origin("agent", letter_id))
        return [event.type for event in change.events]

    driver = Driver()
    driver.do("send a")
    assert cancelled_by("first") == ["turn.cancelling"]
    driver.do("end")
    assert "turn.started" in driver.do("send b")
    assert cancelled_by("first") == []
    assert cancelled_by("second") == ["turn.cancelling"]
