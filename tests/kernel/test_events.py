"""The types of events write the stored format, and read all that is in it."""

from dataclasses import replace
from enum import StrEnum

import pytest
from pydantic_core import from_json, to_json

from tenure.kernel import commands as c
from tenure.kernel import events as e
from tenure.kernel.decide import decide
from tenure.kernel.errors import CannotStart
from tenure.kernel.evolve import FOLDS, apply
from tenure.kernel.model import SessionState, dump, restore
from tenure.kernel.transaction import Transaction
from tests.kernel.driver import KEY, Driver


class Seconds(float):
    pass


class Word(StrEnum):
    WORD = "word"


class Text(str):
    pass


def running():
    driver = Driver()
    driver.do("send a")
    return driver


def logged_by(driver, make_command):
    tx = Transaction(driver.session, driver.rules, driver.now, {})
    decide(tx, make_command(driver.session.turn.attempt))
    return tx.events[0]


def test_every_type_has_a_fold():
    assert set(FOLDS) == set(e.TYPES.values())


@pytest.mark.parametrize(
    "value",
    [None, True, 5, 5.0, 1e16, 1e-7, 2**80, float("nan"), "é\x00😀", {"b": [1.0], "a": {}}, []],
    ids=repr,
)
def test_a_result_is_stored_as_the_plain_dict_would_be(value):
    plain = {"call": "c", "kind": "step", "name": "n", "task": "", "value": value, "absorbed": True}
    assert to_json(e.ItemCompleted(**plain).to_json()) == to_json(plain)
    assert to_json(e.ItemCompleted.from_json(plain).value) == to_json(value)


@pytest.mark.parametrize("amount", [5, 5.0, True, 2**59, Seconds(0.5)], ids=repr)
def test_any_number_that_the_api_takes_is_read_back_as_it_was_written(amount):
    stored = to_json(e.ToppedUp({"usd": amount}, {}).to_json())
    assert stored == to_json({"session": {"usd": amount}, "input": {}})
    assert to_json(e.ToppedUp.from_json(from_json(stored)).session["usd"]) == to_json(amount)


@pytest.mark.parametrize("text", [Word.WORD, Text("word")])
def test_a_subclass_of_str_is_stored_as_text(text):
    assert to_json(e.InputDropped("a", text).to_json()) == b'{"input_id":"a","reason":"word"}'


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        (
            lambda attempt: c.Begin(
                attempt, e.CallSpec("t", "timer", "timer", ["x"], seconds=1, task="", shares="u")
            ),
            "call kind name task inside shares seconds due",
        ),
        (
            lambda attempt: c.Begin(
                attempt, e.CallSpec("s", "spend", "time", in_cleanup=True, amounts={"seconds": 1})
            ),
            "call kind name amounts in_cleanup value",
        ),
        (
            lambda attempt: c.End(
                attempt, e.TurnEnded(outcome="failed", cleanup="incomplete", refused=["x"])
            ),
            "turn input_ids outcome causes refused cleanup",
        ),
    ],
)
def test_a_payload_with_an_order_of_its_own_keeps_it(command, keys):
    assert " ".join(logged_by(running(), command).payload) == keys


def test_a_cancel_in_stored_format_1_names_no_call():
    session = running().session
    letter = {"letter": "l", "to": "child", "kind": "cancel", "body": {}}
    apply(session, e.Event(KEY.id, session.seq + 1, "session.letter.posted", letter, 0.0, "agent"))
    assert dump(session)["letters"] == {"l": letter}


def test_fields_from_a_newer_release_are_ignored_and_stay_in_a_checkpoint():
    driver = running()
    driver.do("effect pay")
    session, restored = SessionState(KEY), SessionState(KEY)
    for event in driver.log:
        apply(session, replace(event, payload=event.payload | {"new": event.type}))
    restore(restored, from_json(to_json(dump(session))))
    saved = dump(restored)
    assert saved["about"]["new"] == "session.created"
    assert saved["turn"]["inputs"][0]["about"]["new"] == "session.input.admitted"
    assert (
        saved["calls"][0]["about"]["new"] == saved["calls"][0]["outcome"]["new"] == "item.started"
    )


@pytest.mark.parametrize(
    "change", [{"type": "session.renamed"}, {"version": 2}, {"payload": {"agent": 7}}], ids=str
)
def test_an_event_that_this_release_cannot_read_is_refused(change):
    session = SessionState(KEY)
    with pytest.raises(CannotStart, match="Event 1 of session 'session' was written by a newer"):
        apply(session, replace(Driver().log[0], **change))
    assert not session.exists
