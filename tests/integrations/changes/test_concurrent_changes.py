"""Each change that concurrent tools make is recorded once, and with its own session."""

import asyncio
import gc
import threading
import weakref
from collections import deque
from decimal import Decimal
from functools import partial
from itertools import permutations

import pytest

from tenure.integrations import current_turn
from tenure.integrations.changes import tracker
from tenure.integrations.changes.shapes import snapshot
from tenure.testing import throwaway
from tests.integrations.changes.deps import Cart, Deps, same_alone, wait_for_a_person
from tests.integrations.differential import World, see_through
from tests.integrations.plain import durable, use
from tests.support.sessions import log, output_of, question


async def test_concurrent_tools_each_keep_their_own_changes():
    async def add(deps, name, delay):
        for _ in range(2):
            deps.total += 1
            deps.notes.setdefault("all", set()).add(len(name))
            await asyncio.sleep(delay)

    def in_thread(deps):
        deps.log.append("thread")

    async def asks(deps):
        deps.total += 10
        await wait_for_a_person()
        deps.total += 100

    async def run(deps):
        await asyncio.gather(
            use(add, deps, "slow", 0.01, id="1"), use(asks, deps), use(add, deps, "a", 0, id="2")
        )
        await asyncio.gather(use(in_thread, deps), use(add, deps, "b", 0, id="3"))

    assert "total=116," in (await same_alone(run)).outputs[0]


async def test_tools_in_threads_and_a_tool_that_waits_lose_nothing_and_double_nothing():
    def add(deps, lock):
        with lock:
            deps.total += 1

    async def asks(deps):
        await wait_for_a_person()
        deps.log.append("asked")

    async def run(deps):
        lock = threading.Lock()
        await asyncio.gather(*(use(add, deps, lock, id=id) for id in "abc"), use(asks, deps))

    assert "total=3, log=['asked']" in (await same_alone(run)).outputs[0]


async def test_a_change_before_a_wait_counts_once_beside_a_tool_in_a_thread():
    async def run(deps):
        changed = threading.Event()

        def slow():
            changed.wait()

        async def asks():
            await asyncio.sleep(0.02)
            deps.total += 500
            deps.log.append("before")
            changed.set()
            await wait_for_a_person()
            deps.total += 1

        await asyncio.gather(use(slow), use(asks))

    assert "total=501, log=['before']" in (await same_alone(run)).outputs[0]


async def test_a_thread_s_change_during_the_step_of_a_tool_that_waits_is_kept():
    async def run(deps):
        stepping, changed = threading.Event(), threading.Event()

        def add():
            stepping.wait()
            deps.total += 500
            changed.set()

        async def asks():
            await asyncio.sleep(0.02)
            stepping.set()
            changed.wait(0.1)
            await wait_for_a_person()

        await asyncio.gather(use(add), use(asks))

    assert "total=500," in (await same_alone(run)).outputs[0]


async def test_a_thread_s_change_is_not_taken_for_a_like_one_of_the_tool_that_waits():
    async def run(deps):
        stepping, changed = threading.Event(), threading.Event()

        def add():
            stepping.wait()
            deps.total += 500
            changed.set()

        async def asks():
            await asyncio.sleep(0.02)
            stepping.set()
            changed.wait(0.1)
            await wait_for_a_person()
            deps.total += 500

        await asyncio.gather(use(add), use(asks))

    assert "total=1000," in (await same_alone(run)).outputs[0]


@pytest.mark.parametrize("in_executor", [False, True])
async def test_a_thread_s_change_during_another_s_step_never_counts_twice(in_executor):
    async def run(deps):
        handed_off, stepping, changed = asyncio.Event(), threading.Event(), threading.Event()
        if is_replay := bool(attempts):
            stepping.set()
        attempts.append(is_replay)

        def add():
            stepping.wait()
            deps.total += 500
            changed.set()

        async def asks():
            handed_off.set()
            loop = asyncio.get_running_loop()
            await (loop.run_in_executor(None, add) if in_executor else asyncio.to_thread(add))
            await wait_for_a_person()

        async def steps():
            await handed_off.wait()
            stepping.set()
            changed.wait()

        await asyncio.gather(use(asks), use(steps))
        return deps.total

    attempts = []
    async with throwaway(durable(run, lambda turn: Deps()), max_waiting=0) as runtime:
        result = await see_through(runtime.session(), "go", World())
    assert "deps.total may now count twice" in result.error


async def test_a_decimal_counts_once_beside_a_tool_that_waits():
    async def run(deps):
        added = asyncio.Event()

        async def asks():
            deps.total += Decimal("0.10")
            added.set()
            await wait_for_a_person()

        async def add():
            await added.wait()
            deps.total += Decimal("5")

        await asyncio.gather(use(asks), use(add))
        await wait_for_a_person()

    assert "Decimal('5.10')" in (await same_alone(run)).outputs[0]


async def test_a_change_that_may_count_twice_fails_its_call():
    async def run(deps):
        handed_off, changed = threading.Event(), threading.Event()

        def slow():
            changed.wait()

        def add():
            handed_off.wait()
            deps.total += 500
            changed.set()

        async def asks():
            asyncio.get_running_loop().call_later(0.02, handed_off.set)
            await asyncio.to_thread(add)
            await wait_for_a_person()

        await asyncio.gather(use(slow), use(asks))

    async with throwaway(durable(run, lambda turn: Deps()), max_waiting=0) as runtime:
        assert "may now count twice" in (await see_through(runtime.session(), "go", World())).error


async def test_concurrent_changes_count_once_in_data_that_is_loaded_with_them():
    stored = Deps(total=1000, log=["opened"])

    async def spend(deps, amount):
        for each in (deps, stored):
            each.total -= amount
            each.log.append(amount)
        await asyncio.sleep(0.01)

    async def run(deps):
        await asyncio.gather(use(spend, deps, 100, id="1"), use(spend, deps, 200, id="2"))
        await wait_for_a_person()
        return [deps.total, deps.log]

    agent = durable(run, lambda turn: Deps(stored.total, stored.log[:]))
    async with throwaway(agent, max_waiting=0) as runtime:
        result = await see_through(runtime.session(), "go", World())
    assert result.output == [700, ["opened", 100, 200]]


async def test_what_two_sessions_share_is_in_neither_s_log():
    cache, looking, done = {}, asyncio.Event(), asyncio.Event()

    async def look(deps):
        who = current_turn().session_id
        deps.other[who] = deps.notes["own"] = f"card of {who}"
        looking.set()
        if who == "ann":
            await done.wait()

    async with throwaway(
        durable(lambda d: use(look, d), lambda turn: Deps(other=cache))
    ) as runtime:
        ann = asyncio.ensure_future(output_of(runtime.session("ann")))
        await looking.wait()
        await output_of(runtime.session("bob"))
        done.set()
        await ann
        events = repr(await log(runtime.session("ann")))
    assert "card of ann" in events and "card of bob" not in events


@pytest.mark.parametrize("is_sync", [False, True])
@pytest.mark.parametrize("replayed", list(permutations(["ann", "bob", "cy"])), ids="-".join)
async def test_each_session_s_changes_to_what_they_share_outlast_a_restart(is_sync, replayed):
    def note(deps, who):
        deps.other[who] = f"card of {who}"
        deps.other["count"] += 1
        deps.other["seen"].append(who)

    async def note_later(deps, who):
        await asyncio.sleep(0)
        note(deps, who)
        await asyncio.sleep(0)

    async def run(deps):
        who = current_turn().session_id
        if who in held:
            await held[who].wait()
        await use(note if is_sync else note_later, deps, who)
        await current_turn().approve("go on")
        return deps.other.get(who)

    cache, held = {"count": 0, "seen": []}, {}
    async with throwaway(durable(run, lambda turn: Deps(other=cache))) as runtime:
        asked = {}
        for who in ("ann", "bob", "cy"):
            await runtime.session(who).send("go", input_id="m")
            asked[who] = await question(runtime.session(who))
        before, cache = cache, {"count": 0, "seen": []}
        held |= {who: asyncio.Event() for who in replayed}
        await runtime.restart()
        for who in replayed:
            held[who].set()
            await (session := runtime.session(who)).approve(asked[who].id)
            assert (await session.result("m")).output == f"card of {who}"
            assert repr(await log(session)).count("card of") == 2  # The edit, and the output.
    assert cache == before


async def test_concurrent_writes_keep_their_order_whichever_tool_ends_first():
    async def run(deps):
        first, second, ended = asyncio.Event(), asyncio.Event(), asyncio.Event()

        async def early():
            deps.other = "early"
            deps.log.append(1)
            first.set()
            await second.wait()
            deps.log.append(3)
            await ended.wait()

        async def late():
            await first.wait()
            deps.other = "late"
            deps.log.append(2)
            second.set()
            await asyncio.sleep(0.01)
            asyncio.get_running_loop().call_later(0.02, ended.set)

        await asyncio.gather(use(early), use(late))

    [shown] = (await same_alone(run)).outputs
    assert "log=[1, 2, 3]" in shown and "other='late'" in shown


EDITS = {
    "append": lambda deps: deps.log.append(Cart("new")),
    "pop": lambda deps: deps.log.pop(0),
    "reverse": lambda deps: deps.log.reverse(),
    "replace": lambda deps: setattr(deps, "log", [*deps.log[1:], Cart("last")]),
    "select": lambda deps: setattr(deps, "other", deps.log[0]),
    "fill": lambda deps: deps.log[1].items.append("pen"),
}


def three_carts(turn=None):
    return Deps(log=[Cart(1), Cart(2), Cart(3)])


async def one_inside_the_other(deps, first, second, wait):
    """The tool that makes the first edit ends last."""
    made, ended = asyncio.Event(), asyncio.Event()

    async def slow():
        first(deps)
        deps.total += 1
        made.set()
        await ended.wait()
        await wait()

    async def quick():
        await made.wait()
        second(deps)
        deps.total += 10

    async def quick_then_tell():
        await use(quick)
        ended.set()

    await asyncio.gather(use(slow), quick_then_tell())


@pytest.mark.parametrize("first, second", list(permutations(EDITS, 2)))
async def test_concurrent_edits_of_a_list_are_replayed_in_their_order(first, second):
    async def run(deps):
        await one_inside_the_other(deps, EDITS[first], EDITS[second], lambda: asyncio.sleep(0))
        await wait_for_a_person()
        return repr(deps)

    async with throwaway(durable(run, three_carts), max_waiting=0) as runtime:
        result = await see_through(runtime.session(), "go", World())
    assert result.output == await run(three_carts())


async def test_an_edit_of_an_item_that_is_yet_to_be_added_keeps_its_place():
    async def run(deps):
        added, filled = asyncio.Event(), asyncio.Event()

        async def slow():
            EDITS["append"](deps)
            added.set()
            await filled.wait()
            EDITS["replace"](deps)

        async def quick():
            await added.wait()
            deps.log[3].items.append("pen")

        async def quick_then_tell():
            await use(quick)
            filled.set()

        await asyncio.gather(use(slow), quick_then_tell())
        await wait_for_a_person()
        return repr(deps.log)

    async with throwaway(durable(run, three_carts), max_waiting=0) as runtime:
        result = await see_through(runtime.session(), "go", World())
    assert result.output == "[Cart[2], Cart[3], Cart['new', 'pen'], Cart['last']]"


async def test_a_tool_does_not_run_again_on_a_list_that_has_its_change_already():
    async def run(deps):
        await one_inside_the_other(deps, EDITS["pop"], EDITS["pop"], wait_for_a_person)

    async with throwaway(durable(run, three_carts), max_waiting=0) as runtime:
        result = await see_through(runtime.session(), "go", World())
    assert "deps.log might then count twice" in result.error


@pytest.mark.parametrize(
    "edit",
    [
        lambda deps, at: deps.log.__setitem__(at, True),
        lambda deps, at: deps.notes.setdefault("found", set()).add(at),
    ],
)
async def test_a_tool_runs_again_beside_an_edit_that_does_not_build_on_its_own(edit):
    async def run(deps):
        await one_inside_the_other(
            deps, partial(edit, at=0), partial(edit, at=1), wait_for_a_person
        )
        return [deps.log, sorted(deps.notes.get("found", ()))]

    def make(turn=None):
        return Deps(log=[False, False])

    async with throwaway(durable(run, make), max_waiting=0) as runtime:
        result = await see_through(runtime.session(), "go", World())
    assert result.output == await run(make())


async def test_what_two_sessions_threads_change_at_once_is_in_neither_s_log(caplog):
    cache, both = {}, threading.Barrier(2)

    def look(deps, who):
        both.wait()
        deps.other[who] = f"card of {who}"
        both.wait()

    agent = durable(lambda d: use(look, d, current_turn().session_id), lambda t: Deps(other=cache))
    async with throwaway(agent) as runtime:
        sessions = [runtime.session("ann"), runtime.session("bob")]
        await asyncio.gather(*map(output_of, sessions))
        assert "card of" not in repr([await log(session) for session in sessions])
    assert "changes.not_recorded" in caplog.text


@pytest.mark.parametrize(
    "recent, note",
    [
        (lambda: deque(maxlen=2), lambda cache, card: cache["recent"].append(card)),
        (list, lambda cache, card: cache["recent"].insert(0, card)),
        (list, lambda cache, card: cache.update(recent=[*cache["recent"][-1:], card])),
    ],
)
async def test_sessions_that_never_run_at_once_keep_out_of_each_other_s_logs(recent, note):
    async def look(deps):
        note(deps.other, f"card of {current_turn().session_id}")

    cache = {"recent": recent()}
    async with throwaway(durable(lambda d: use(look, d), lambda t: Deps(other=cache))) as runtime:
        for who in ("ann", "bob", "cy", "di"):
            await output_of(session := runtime.session(who))
            events = repr(await log(session))
            assert events.count("card of") == events.count(f"card of {who}")


async def test_the_data_of_a_turn_that_has_ended_is_not_kept_for_ever():
    async def fill(deps):
        deps.cart.items.append("pen")
        carts.append(weakref.ref(deps.cart))

    carts = []
    async with throwaway(durable(lambda d: use(fill, d), lambda t: Deps(cart=Cart()))) as runtime:
        await output_of(runtime.session("ann"))
        await runtime.restart()
        gc.collect()
        await output_of(runtime.session("bob"))
    assert carts[0]() is None


async def test_shared_data_that_stays_as_it_is_costs_no_snapshot_at_each_await(monkeypatch):
    async def fetch(deps):
        await both.wait()
        for _ in range(50):
            await asyncio.sleep(0)

    taken, both, prices = [], asyncio.Barrier(2), {"pen": [1]}
    monkeypatch.setattr(tracker, "snapshot", lambda roots: taken.append(1) or snapshot(roots))
    async with throwaway(durable(lambda d: use(fetch, d), lambda t: Deps(other=prices))) as runtime:
        await asyncio.gather(*(output_of(runtime.session(who)) for who in ("ann", "bob")))
    assert len(taken) < 10
