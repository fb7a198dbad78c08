"""`turn.state` behaves as plain dicts and lists do, and costs only what is used."""

import copy
import dataclasses
import gc
import heapq
import json
import pickle
import sys
from collections import defaultdict
from contextlib import nullcontext
from datetime import datetime
from typing import Any

import pytest
from pydantic import BaseModel, TypeAdapter

from tenure.kernel.errors import InvalidArgument
from tenure.turn.state import saving
from tenure.values.data import identity_of, to_data
from tests.replay.test_state_calls import Turn

SAVED = {"n": 1, "rate": 0.5, "cart": {"items": [{"tags": ["a"]}], "owner": "Ann"}, "xs": [3, 1, 2]}


class Cart(BaseModel):
    items: list[dict[str, Any]]
    owner: str


@dataclasses.dataclass
class Box:
    content: Any


USES = [
    json.dumps,
    repr,
    copy.deepcopy,
    identity_of,
    sorted,
    lambda s: json.dumps(s, indent=1, sort_keys=True),
    lambda s: to_data(s, "it"),
    lambda s: [type(s["n"] * 1), type(copy.deepcopy(s["rate"])), type(to_data(s["n"], "it"))],
    lambda s: pickle.loads(pickle.dumps(s)),
    lambda s: [isinstance(s, dict), isinstance(s["xs"], list), isinstance(s["n"], int)],
    lambda s: [{**s}, s | {"a": 1}, {"a": 1} | s, dict(s), list(reversed(s)), s.keys() & {"n"}],
    lambda s: [s == SAVED, SAVED == s, s != {}, s["xs"] < [4], 1 in s["xs"], s["xs"].index(2)],  # noqa: SIM300
    lambda s: [s["xs"][::-1], s["xs"][1:], s["xs"] + s["xs"], sum([s["xs"]], [0]), 2 * s["xs"]],
    lambda s: [f"{s['n']:03} {s['rate']}", 5 - s["n"], s["n"] + s["rate"], s["xs"][s["n"]]],
    lambda s: [s["xs"].sort(reverse=True), s["xs"].insert(-1, 9), s["xs"].remove(3), s.popitem()],
    lambda s: [s["xs"].reverse(), s["xs"].insert(99, 0), s["cart"].clear(), s["xs"].pop()],
    lambda s: [s["cart"]["items"].append({}), Cart.model_validate(s["cart"])],
    lambda s: Cart.model_validate(s["cart"]).items[0]["tags"].append("b"),
    lambda s: TypeAdapter(dict[str, Any]).dump_json(s),
    lambda s: dataclasses.asdict(Box(s)),
    lambda s: [s.update(same=s["xs"]), s["same"].append(4)],
]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("in_call", [False, True])
def test_ordinary_use_gives_what_plain_values_give(use, in_call):
    turn, plain = Turn(copy.deepcopy(SAVED)), copy.deepcopy(SAVED)
    turn.start("call")
    with turn.inside("call") if in_call else nullcontext(turn.state) as state:
        assert use(state) == use(plain)
    turn.end("call")
    assert turn.result() == plain
    assert turn.saved == SAVED


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (lambda s: s["missing"], KeyError),
        (lambda s: s.pop("missing"), KeyError),
        (lambda s: s["xs"][3], IndexError),
        (lambda s: s["xs"]["a"], TypeError),
        (lambda s: s["xs"].remove(9), ValueError),
        (lambda s: {s["xs"]}, TypeError),
    ],
)
def test_mistakes_raise_the_usual_errors(use, error):
    with pytest.raises(error):
        use(Turn(SAVED).state)


@pytest.mark.parametrize("bad", [datetime(2020, 1, 1), float("nan"), {1: 2}, [{"deep": {1}}]])
def test_a_value_that_cannot_be_held_is_refused_where_it_is_assigned(bad):
    turn = Turn(SAVED)
    for write in (
        lambda s: s.update(n=bad),
        lambda s: s.setdefault("new", bad),
        lambda s: s["cart"]["items"][0]["tags"].extend([1, bad]),
        lambda s: turn.inner.replace({"a": 1, "b": bad}),
        lambda s: s.update({1: 2}),
        lambda s: s["xs"].append([s]),
    ):
        with pytest.raises(InvalidArgument, match=r"turn\.state cannot be stored"):
            write(turn.state)
    assert turn.inner.conclude(1) == []
    turn.state["mine"] = mine = {"inner": []}
    mine["inner"].append(bad)
    with pytest.raises(InvalidArgument, match=r"turn\.state cannot be stored"):
        turn.inner.check()


def test_models_dataclasses_and_tuples_are_json_at_once():
    turn, carts = Turn(), [Cart(items=[], owner="Ann")]
    turn.state.update(carts=carts, box=Box((1, 2)))
    turn.step(lambda state: state["carts"].append(None))
    assert turn.state == {
        "carts": [{"items": [], "owner": "Ann"}, None],
        "box": {"content": [1, 2]},
    }
    assert carts[0].owner == "Ann"


def test_a_plain_alias_and_the_state_follow_each_other():
    turn = Turn()
    turn.state["groups"] = groups = defaultdict(list)
    groups["a"].append(1)
    turn.state["groups"]["a"].append(2)
    inner = groups["a"]
    del groups
    turn.inner.check()
    inner[0] = True
    assert json.dumps(turn.result()) == '{"groups": {"a": [true, 2]}}'


def test_the_whole_state_can_be_replaced_by_a_mapping():
    turn = Turn(SAVED)
    turn.step(lambda state: turn.inner.replace({**state, "n": 2}))
    assert len(turn.records[0]) == 1
    turn.inner.replace(mine := {"cart": turn.state["cart"]})
    mine["late"] = 1
    assert turn.result() == {"cart": SAVED["cart"], "late": 1}
    with pytest.raises(InvalidArgument, match="must stay a mapping"):
        turn.inner.replace([])


def test_heapq_works_in_the_agents_own_code():
    turn = Turn({"heap": [[1, "a"], [5, "b"]]})
    heapq.heappush(turn.state["heap"], [0, "c"])
    assert turn.result() == {"heap": [[0, "c"], [5, "b"], [1, "a"]]}


def test_a_state_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(saving, "STATE_BYTES_MAX", 100_000)
    turn = Turn()
    turn.state["big"], turn.state["more"] = "x" * 60_000, "y" * 60_000
    with pytest.raises(InvalidArgument, match="larger than the limit"):
        turn.result()


def lines_run(function):
    lines, before = 0, sys.gettrace()

    def trace(frame, event, arg):
        nonlocal lines
        lines += 1
        return trace

    gc.collect()  # Or the finalisers of earlier tests' garbage would be counted.
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return lines


def test_entries_that_are_left_alone_cost_no_python_work():
    def cost(size):
        items = [{"i": i} for i in range(size)]
        turn_saved = {"log": items, "by": {str(i): {"i": i} for i in range(size)}, "other": items}

        def work():
            turn = Turn(turn_saved)
            turn.state["log"][5]["i"] = -1
            turn.step(lambda state: state["log"].append({"i": state["by"]["7"].pop("i")}))
            turn.step(lambda state: state["by"].update(new=1))
            assert len(turn.inner.conclude(1)) == 4

        return lines_run(work)

    cost(10)  # The first run also fills caches.
    assert cost(20_000) == cost(2000)


@pytest.mark.parametrize("in_call", [False, True])
def test_a_loop_of_appends_is_linear_and_leaves_later_calls_free(in_call):
    def costs(count):
        turn = Turn()
        turn.state["log"] = held = []

        def fill(state):
            for i in range(count):
                state["log"].append({"i": i})

        filling = lines_run(lambda: turn.step(fill) if in_call else fill(turn.state))
        assert len(held) == count
        del held
        turn.inner.check()
        return filling, lines_run(lambda: turn.step(lambda state: None))

    (few, idle_after_few), (many, idle_after_many) = costs(300), costs(900)
    assert many < 3.1 * few
    assert idle_after_many == idle_after_few


def test_c_code_in_a_step_sees_the_steps_writes_to_a_value_from_its_closure():
    turn = Turn({"cart": {}})
    cart = turn.state["cart"]

    def fill(state):
        cart.update(items=[], owner="Ann")
        cart["items"].append({"n": 1})
        assert json.loads(json.dumps(cart)) == Cart.model_validate(cart).model_dump() == expected

    expected = {"items": [{"n": 1}], "owner": "Ann"}
    turn.start("failed")
    with turn.inside("failed") as state:
        fill(state)
    turn.inner.discard("failed")
    assert TypeAdapter(dict).dump_json(cart) == b"{}"
    turn.step(fill)
    assert Cart.model_validate(cart).model_dump() == expected
