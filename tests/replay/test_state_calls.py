"""What steps and effects write to `turn.state`, on the first run and on a replay."""

import copy
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from functools import partial

import pytest

from tenure.kernel.errors import Conflict, InvalidArgument
from tenure.kernel.patch import patched
from tenure.turn.state import TurnState


class Turn:
    """Drives a `TurnState` as a turn does. A call is known by any token."""

    def __init__(self, saved=None):
        self.saved, self.local, self.records = saved or {}, threading.local(), []
        self.inner = TurnState(self.saved, lambda: getattr(self.local, "token", None))

    @property
    def state(self):
        return self.inner.mapping

    @contextmanager
    def inside(self, token):
        outer, self.local.token = getattr(self.local, "token", None), token
        try:
            yield self.state
        finally:
            self.local.token = outer

    def start(self, *tokens):
        for token in tokens:
            self.inner.check()
            self.inner.begin(token)

    def end(self, *tokens):
        for token in tokens:
            edits, into = self.inner.finish(token), getattr(self.local, "token", None)
            if into is None:
                self.records.append(edits)
            self.inner.apply(edits, pending=token, into=into)

    def step(self, function):
        self.start(token := object())
        with self.inside(token) as state:
            function(state)
        self.end(token)

    def replay(self, *records):
        for edits in records:
            self.inner.check()
            self.inner.apply(edits, pending=None, into=getattr(self.local, "token", None))
        return self.state

    def result(self):
        return patched(self.saved, self.inner.conclude(1))


def increase(state, i):
    state["n"] += 1


def increase_from_nothing(state, i):
    state["new"] = state.get("new", 0) + 1


def increase_nested(state, i):
    counts = state.setdefault("counts", {"all": 0})
    counts["all"] += 1


def log(state, i):
    state.setdefault("log", []).append(i)


def log_after_looking(state, i):
    if "log" not in state:
        state["log"] = []
    state["log"] += [i]


def log_and_amend(state, i):
    state.setdefault("log", []).append(entry := {})
    entry["i"] = i


def write_own_key(state, i):
    state["by"].setdefault("id", {})[str(i)] = i


def write_own_index(state, i):
    state["slots"][i] = i + 1


COMMUTING = {
    increase: lambda state: state["n"],
    increase_from_nothing: lambda state: state["new"],
    increase_nested: lambda state: state["counts"]["all"],
    log: lambda state: len(state["log"]),
    log_after_looking: lambda state: len(state["log"]),
    log_and_amend: lambda state: len({entry["i"] for entry in state["log"]}),
    write_own_key: lambda state: len(state["by"]["id"]),
    write_own_index: lambda state: sum(map(bool, state["slots"])),
}


@pytest.mark.parametrize("write", COMMUTING)
@pytest.mark.parametrize("calls", [2, 500])
@pytest.mark.parametrize("order", [1, -1])
def test_overlapping_calls_each_count_once(write, calls, order):
    saved = {"n": 0, "by": {}, "slots": [0] * calls}
    turn = Turn(saved)
    turn.start(*range(calls))
    for i in range(calls):
        with turn.inside(i) as state:
            write(state, i)
    assert turn.state == saved
    turn.inner.discard(0)
    turn.start("again")
    with turn.inside("again") as state:
        write(state, 0)
    turn.end(*[*range(1, calls), "again"][::order])
    assert COMMUTING[write](turn.result()) == calls
    assert json.dumps(Turn(saved).replay(*turn.records)) == json.dumps(turn.state)


def test_threads_lose_no_update():
    turn, interval = Turn(), sys.getswitchinterval()
    turn.start(*range(4))

    def work(token):
        with turn.inside(token) as state:
            for i in range(200):
                increase_from_nothing(state, i)
                log(state, i)

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            jobs = [pool.submit(work, token) for token in range(4)]
            assert turn.state == {}
            for token, job in enumerate(jobs):
                job.result()
                turn.end(token)
                assert turn.state["new"] == len(turn.state["log"]) == 200 * (token + 1)
    finally:
        sys.setswitchinterval(interval)


def test_a_number_read_before_an_await_is_increased_by_what_was_added():
    turn = Turn({"n": 10})
    turn.start("slow")
    with turn.inside("slow") as state:
        n = state["n"]
    turn.step(lambda state: increase(state, 0))
    with turn.inside("slow") as state:
        state["n"] = n + 1
        state["n"] = n + 2
    turn.end("slow")
    assert turn.state == {"n": 13}


def test_floats_round_as_in_plain_python():
    turn = Turn({"x": 0.1})
    turn.step(lambda state: state.update(x=state["x"] + 0.2 + 0.3))
    assert Turn({"x": 0.1}).replay(*turn.records) == {"x": 0.1 + 0.2 + 0.3}


def test_the_blind_write_that_is_applied_last_wins():
    turn = Turn()
    turn.start("a", "b")
    for token in "ab":
        with turn.inside(token) as state:
            state["by"] = token
    turn.end("b", "a")
    assert turn.state == {"by": "a"}


DEPENDENT = [
    lambda state: state.update(n=max(state["n"], 7)),
    lambda state: state.update(n=state["n"] * 2),
    lambda state: state.update(n=state["n"] + state["n"]),
    lambda state: state.update(text=state["text"] + "!"),
    lambda state: state.update(log=[*state["log"], 1]),
    lambda state: state["log"].pop(),
]


@pytest.mark.parametrize("write", DEPENDENT)
def test_building_on_a_running_call_is_a_conflict_and_on_a_finished_one_is_not(write):
    saved = {"n": 1, "text": "a", "log": [1, 2]}
    turn, plain = Turn(saved), copy.deepcopy(saved)
    turn.start("a", "b")
    with turn.inside("a") as state:
        write(state)
    with turn.inside("b") as state, pytest.raises(Conflict, match=r"turn.state\['\w+'\] was"):
        write(state)
    edits = turn.inner.finish("a")
    with turn.inside("b") as state:
        write(state)
    turn.inner.apply(edits, pending="a", into=None)
    turn.end("b")
    write(plain)
    write(plain)
    assert turn.result() == plain


def test_a_conflict_at_the_hand_over_applies_nothing():
    saved = {"gone": 0, "n": 1, "log": []}
    turn, again = Turn(saved), Turn(saved)
    turn.start("a")
    with turn.inside("a") as state:
        del state["gone"]
        state["log"].append(1)
        state["n"] *= 2
    turn.state["n"] = again.state["n"] = 5
    with pytest.raises(Conflict):
        turn.end("a")
    with pytest.raises(Conflict):
        again.replay(*turn.records)
    assert json.dumps(turn.state) == json.dumps(again.state) == '{"gone": 0, "n": 5, "log": []}'


def test_a_write_from_a_stale_read_is_a_conflict():
    turn = Turn({"log": []})
    turn.start("slow")
    with turn.inside("slow") as state:
        longer = [*state["log"], "slow"]
    turn.step(lambda state: log(state, "quick"))
    with turn.inside("slow") as state, pytest.raises(Conflict):
        state["log"] = longer


def test_a_call_writes_to_the_item_that_it_holds_wherever_that_has_moved():
    saved = {"todo": [{"id": 1}, {"id": 2}]}
    turn, again = Turn(saved), Turn(saved)
    turn.start("a")
    with turn.inside("a") as state:
        state["todo"][1]["done"] = True
    del turn.state["todo"][0], again.state["todo"][0]
    turn.end("a")
    assert turn.result() == again.replay(*turn.records) == {"todo": [{"id": 2, "done": True}]}


def test_a_discarded_try_can_write_no_more():
    turn = Turn({"log": []})
    turn.start("a")
    turn.inner.discard("a")
    with turn.inside("a") as state, pytest.raises(Conflict, match="outlived"):
        log(state, 1)
    assert turn.result() == {"log": []}


def test_a_call_that_runs_again_gets_the_edits_of_its_finished_nested_call():
    def run(nested):
        turn = Turn()
        turn.start("outer")
        with turn.inside("outer") as state:
            state.setdefault("log", []).append("before")
            nested(turn)
            state["log"][1]["seen"] = True
        assert turn.state == {}
        turn.end("outer")
        return Turn().replay(*turn.records)

    def first(turn):
        turn.start("inner")
        with turn.inside("inner") as state:
            state["log"].append({"by": "inner"})
        record.extend(turn.inner.finish("inner"))
        turn.inner.apply(record, pending="inner", into="outer")

    record, expected = [], {"log": ["before", {"by": "inner", "seen": True}]}
    assert run(first) == expected
    assert run(lambda turn: turn.replay(record)) == expected


def test_a_state_that_is_made_in_the_middle_of_a_try():
    turn = Turn()
    with turn.inside("a") as state:
        state["x"] = 1
    assert turn.state == {}
    turn.end("a")
    assert turn.state == {"x": 1}


def test_what_a_step_appends_to_a_plain_alias_lands_in_it_once():
    turn, again = Turn(), Turn()
    turn.state["x"] = xs = [0]
    again.state["x"] = ys = [0]
    turn.start("failed")
    xs.append("undone")
    turn.inner.discard("failed")
    turn.step(lambda state: xs.append(1))
    turn.step(lambda state: state["x"].append(xs[-1] + 1))
    assert again.replay(*turn.records) == turn.result() == {"x": [0, 1, 2]}
    assert xs == ys == [0, 1, 2]


@pytest.mark.parametrize("by_agent", [False, True])
def test_appends_to_a_plain_alias_while_calls_overlap_count_once(by_agent):
    turn, again = Turn(), Turn()
    turn.state["x"] = xs = []
    again.state["x"] = ys = []
    turn.start(*range(4))
    for i in range(4):
        if not by_agent:
            xs.append({"ok": True})
        turn.end(i)
        again.replay(turn.records[-1])
        if by_agent:
            xs.append({"ok": True})
            ys.append({"ok": True})
        assert xs == ys
    assert turn.result() == again.result() == {"x": [{"ok": True}] * 4}


def test_the_agent_appends_to_a_plain_alias_while_one_call_runs():
    turn, again = Turn(), Turn()
    turn.state["x"] = xs = []
    again.state["x"] = ys = []
    turn.start("a")
    xs.append(1)
    ys.append(1)
    turn.end("a")
    assert turn.result() == again.replay(*turn.records) == {"x": [1]}


def test_a_bad_value_in_a_plain_alias_fails_the_call_that_put_it_there():
    turn = Turn()
    turn.state["x"] = xs = []
    with pytest.raises(InvalidArgument, match="datetime"):
        turn.step(lambda state: xs.append(datetime.now()))
    assert turn.result() == {"x": []}


def test_edits_grow_with_what_changed():
    turn = Turn({"log": [{"i": i} for i in range(1000)], "text": "x" * 9999, "n": 0, "seen": []})

    def work(state):
        state["log"] = [*state["log"], {"i": -1}]
        state["text"] += "!"
        for i in range(1000):
            state["n"] += 1
            state["last"] = i

    turn.step(work)
    turn.step(lambda state: json.dumps(state))
    assert len(json.dumps(turn.records[0])) < 600
    assert turn.records[1] == []
    assert Turn(turn.saved).replay(*turn.records) == turn.state


def test_a_replay_does_not_repeat_what_the_agent_added_to_a_plain_alias_and_took_out():
    turn, again = Turn(), Turn()
    turn.start("a", "b")
    for run in turn, again:
        run.state["active"] = active = []
        active.append(1)
        run.inner.check()
        if run is turn:
            edits = turn.inner.finish("a")
        active.remove(1)
        run.inner.apply(edits, pending="a" if run is turn else None, into=None)
        assert active == []


@pytest.mark.parametrize("agent_first", [True, False])
def test_a_call_finds_a_default_that_the_agent_and_another_call_raced_to_make(agent_first):
    def note(what):
        return lambda state: state.setdefault("by", {}).setdefault("day", []).append(what)

    first, again = Turn(), Turn()
    if agent_first:
        first.start("early")
        with first.inside("early") as state:
            note("early")(state)
        note("agent")(first.state)
        first.end("early")
    else:
        first.step(note("early"))
        note("agent")(first.state)
    first.step(note("late"))

    early, late = first.records
    if agent_first:
        again.replay(early)
    note("agent")(again.state)
    again.replay(*([late] if agent_first else [early, late]))
    assert sorted(again.result()["by"]["day"]) == ["agent", "early", "late"]


def test_a_write_outlives_the_failed_call_that_made_its_default():
    first, retried = Turn(), Turn()
    for what in ("failed", "paid"):
        first.step(lambda state: state.setdefault("by", {}).setdefault("day", []).append(what))  # noqa: B023
    assert retried.replay(first.records[1]) == {"by": {"day": ["paid"]}}


def test_a_default_that_the_agent_took_away_is_not_put_back():
    turn = Turn()
    turn.step(lambda state: log(state, 1))
    turn.start("slow")
    with turn.inside("slow") as state:
        log(state, 2)
    turn.state.pop("log")
    turn.end("slow")
    assert turn.result() == {}


def test_a_replayed_nested_call_may_meet_the_default_of_one_that_runs_again():
    first, again = Turn(), Turn()
    first.step(lambda state: log(state, "replayed"))
    again.start("outer")
    with again.inside("outer"):
        again.start("inner")
        with again.inside("inner") as state:
            log(state, "rerun")
        again.replay(*first.records)
        again.end("inner")
    again.end("outer")
    assert again.result() == Turn().replay(*again.records) == {"log": ["replayed", "rerun"]}


def test_an_increase_outlives_the_failed_call_that_started_its_count():
    first = Turn()
    for i in range(2):
        first.step(partial(increase_from_nothing, i=i))
    assert Turn().replay(first.records[1]) == {"new": 1}
