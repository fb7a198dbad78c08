"""What a tool changes in the data that it is given is there after a replay, and after a Stop."""

import array
import asyncio
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from decimal import Decimal
from functools import reduce
from types import ModuleType, SimpleNamespace

import httpx
import pytest
from pydantic import BaseModel, SecretStr

import tenure
from tenure.integrations import current_turn
from tenure.integrations.changes import encoding, shapes
from tenure.integrations.changes.watch import _Watch
from tenure.integrations.conversation import recording
from tenure.integrations.packing import pack, unpack
from tenure.testing import throwaway
from tests.integrations.changes.deps import VALUES, Cart, Deps, Login, same_alone, wait_for_a_person
from tests.integrations.differential import World, replaying_after_every_call, see_through
from tests.integrations.plain import ask, durable, use
from tests.support.sessions import log, outcome_of, output_of, question


async def test_changes_of_every_kind_keep_their_types():
    def fill(deps):
        deps.total, deps.other = 500, VALUES
        deps.log += ["a", {"b": []}, "c"]
        deps.notes.update({"x": 1, 2: "y"})
        deps.seen |= {1, 2}
        deps.cart.items.append("pen")
        deps.page.items.append(3)
        deps.login = replace(deps.login, user="bob")

    async def empty(deps):
        deps.log[1]["b"].append(deps.login.password.get_secret_value()[:3])
        del deps.notes["x"], deps.log[0]
        deps.seen.remove(1)

    async def fail(deps):
        deps.total += 1
        raise ValueError

    async def run(deps):
        await use(fill, deps, read_only=True)
        deps.log.append("a hook's")
        await use(empty, deps)
        with suppress(ValueError):
            await use(fail, deps)

    [shown] = (await same_alone(run)).outputs
    assert "total=501" in shown and "'b': ['old']" in shown


async def test_a_change_to_an_equal_value_is_recorded_too():
    def touch(deps):
        deps.notes["a"] = deps.notes.pop("a") + 1
        deps.notes["d"] = 4
        deps.total = deps.total.quantize(Decimal("0.01"))

    def make():
        return Deps(Decimal(5), notes={"a": 1, "b": 2, "c": 3})

    [shown] = (await same_alone(lambda deps: use(touch, deps), make)).outputs
    assert "{'b': 2, 'c': 3, 'a': 2, 'd': 4}" in shown and "'5.00'" in shown


async def test_an_object_in_two_places_stays_one_object():
    async def select(deps):
        deps.other = deps.log[0]

    async def reorder(deps):
        deps.log.reverse()

    async def move(deps):
        (cart := deps.log.pop(0)).items.append("moved")
        deps.notes["moved"] = cart

    async def create(deps):
        deps.log.append(new := Cart())
        deps.notes["new"] = {"cart": new}

    async def fill(deps):
        for cart in (deps.other, deps.notes["moved"], deps.notes["new"]["cart"]):
            cart.items.append("paid")

    async def run(deps):
        held = deps.log[2]
        for tool in (select, reorder, move, create, fill):
            await use(tool, deps)
        deps.notes["held"] = repr(held)

    [shown] = (await same_alone(run, lambda: Deps(log=[Cart(1), Cart(2), Cart(3)]))).outputs
    assert "log=[Cart[2], Cart[1, 'paid'], Cart['paid']]" in shown
    assert "'held': \"Cart[3, 'moved', 'paid']\"" in shown


class Ticket(BaseModel):
    items: list = []

    def close(self): ...


@dataclass
class LegalClient:
    items: list = field(default_factory=list)
    close: int = 0


class Basket(Cart):
    async def total(self): ...


class Bank:
    def __init__(self, token="first"):
        self.access_token, self.headers, self.items = token, {}, []

    async def aclose(self): ...


@pytest.mark.parametrize("cls", [Ticket, LegalClient, Basket])
async def test_data_that_looks_like_a_client_is_recorded(cls):
    async def add(deps):
        deps.other.items.append("kept")
        deps.log.append(cls())

    assert "kept" in (await same_alone(lambda d: use(add, d), lambda: Deps(other=cls()))).outputs[0]


async def test_a_client_of_the_user_s_own_keeps_its_credentials_to_itself():
    async def log_in(deps):
        deps.other.access_token = deps.other.headers["x"] = "hidden token"
        deps.other.pages = iter([])
        deps.other.items.append("kept")
        deps.cart = Bank("hidden other")
        deps.cart.items.append("hidden item")

    async def run(deps):
        await use(log_in, deps)
        await wait_for_a_person()
        return [deps.other.access_token, deps.other.items, repr(deps.cart)]

    async with throwaway(durable(run, lambda turn: Deps(other=Bank())), max_waiting=0) as runtime:
        session = runtime.session()
        assert (await see_through(session, "go", World())).output == ["first", ["kept"], "Cart[]"]
        assert "hidden" not in repr(await log(session))


async def test_a_tool_inside_a_tool_changes_the_data_once():
    async def inner(deps):
        deps.total += 1
        deps.log.append("inner")

    async def outer(deps):
        deps.total += 10
        deps.log.append("before")
        await use(inner, deps)
        await wait_for_a_person()
        deps.log.append("after")

    assert "total=11," in (await same_alone(lambda deps: use(outer, deps))).outputs[0]


async def test_a_node_that_asks_a_model_keeps_its_changes_too():
    async def run(deps):
        def node(messages):
            deps.total += 1
            return "Counted."

        await (ask(node, watch=False) if recording() else use(node, []))

    assert "total=1," in (await same_alone(run)).outputs[0]


async def test_the_plain_classes_of_an_installed_application_are_data(monkeypatch):
    shop = ModuleType("shop")
    shop.__file__ = "/lib/site-packages/shop.py"
    monkeypatch.setitem(sys.modules, "shop", shop)
    exec(
        "from tenure.integrations.options import Options\nOptions()\n"
        "class Till:\n total = 0\n def __repr__(self): return str(self.total)",
        vars(shop),
    )

    def ring(till):
        till.total = 500

    assert (await same_alone(lambda till: use(ring, till), shop.Till)).outputs == ["500"]


async def test_an_object_that_outlives_a_replay_is_not_set_back():
    stock = {"pens": 10}

    async def sell(deps):
        deps.other["pens"] -= 1

    async def run(deps):
        await use(sell, deps)
        await current_turn().approve("go on")

    async with throwaway(durable(run, lambda turn: Deps(other=stock)), max_waiting=0) as runtime:
        await (session := runtime.session()).send("go", input_id="m")
        asked = await question(session)
        stock["pens"] -= 5
        await session.approve(asked.id)
        assert (await session.result("m")).outcome == "succeeded"
    assert stock == {"pens": 4}


async def test_clients_and_secrets_may_change_and_are_never_stored():
    async def log_in(deps):
        deps.bank.token = "hidden token"
        deps.login = Login("bob", SecretStr("hidden password"))
        deps.notes.update(lock=threading.Lock(), key=SecretStr("hidden key"))
        deps.other = httpx.AsyncClient(headers={"key": "hidden header"}, verify=False)

    async def run(deps):
        await use(log_in, deps)
        await current_turn().approve("go on")
        return [deps.login.user, deps.login.password, list(current_turn().state)]

    async with throwaway(durable(run, lambda turn: Deps()), max_waiting=0) as runtime:
        session = runtime.session()
        assert (await see_through(session, "go", World())).output == ["bob", None, []]
        assert "hidden" not in repr(await log(session))


@pytest.mark.parametrize(
    "change, named",
    [
        (lambda deps: deps.notes.update(next=lambda: 1), "deps.notes.next, which holds a function"),
        (lambda deps: deps.log.append(iter([])), "deps.log[0], which holds a list_iterator"),
        (lambda deps: deps.other.append(1), "deps.other, which holds a array"),
    ],
)
async def test_a_change_that_cannot_be_recorded_fails_its_call(change, named):
    agent = durable(lambda deps: use(change, deps), lambda turn: Deps(other=array.array("b")))
    async with throwaway(agent) as runtime:
        assert named in (await outcome_of(runtime.session())).error


async def test_a_change_too_deep_to_record_fails_its_call():
    def make(turn):
        return Deps(other=reduce(lambda inner, _: [inner], range(40), {"total": 0}))

    async def read(deps):
        deps.total += 1

    async def write(deps):
        reduce(lambda outer, _: outer[0], range(40), deps.other)["total"] = 500

    async def run(deps):
        await use(read, deps)
        await use(write, deps)

    async with throwaway(durable(run, make)) as runtime:
        error = (await outcome_of(runtime.session())).error
    assert "'write' has run" in error and "more than 32 levels deep" in error


@pytest.mark.parametrize(
    "change",
    [
        lambda deps: setattr(deps, "total", 1),
        lambda deps: deps.log.reverse(),
        lambda deps: deps.log.pop(),
        lambda deps: deps.notes.update(b=deps.notes.pop("a")),
        lambda deps: deps.notes["a"].append(deps.log.pop()),
        lambda deps: deps.seen.symmetric_difference_update({1, 2}),
        lambda deps: setattr(deps.page, "__dict__", {"items": [1]}),
        lambda deps: object.__setattr__(deps.login, "user", "bob"),
        lambda deps: deps.other.append(1),
    ],
)
def test_a_watch_notices_each_kind_of_change(change):
    deps = Deps(log=[1, 2], notes={"a": []}, seen={1}, other=array.array("b"))
    watch = _Watch(shapes.snapshot({"deps": deps}))
    assert watch.is_unchanged()
    change(deps)
    assert not watch.is_unchanged()


@pytest.mark.parametrize("stop", ["after the tool", "during the tool", "sub-agent", "beside one"])
async def test_what_a_tool_wrote_to_the_state_outlasts_a_stop(stop):
    running, refunded, stopped = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def refund(deps):
        if stop == "during the tool":
            running.set()
            await stopped.wait()
        deps.other["refunded"] = deps.other.get("refunded", 0) + 500
        return "refunded"

    async def delegate(deps):
        await use(refund, deps)
        (running if stop == "sub-agent" else refunded).set()
        await current_turn().approve("mail")

    async def note(deps):
        await refunded.wait()
        deps.other["noted"] = True

    async def beside(deps):
        await use(note, deps)
        running.set()

    async def run(deps):
        if current_turn().text == "refund":
            try:
                if stop == "beside one":
                    await asyncio.gather(use(delegate, deps), beside(deps))
                await use(delegate if stop == "sub-agent" else refund, deps)
                running.set()
                await asyncio.Event().wait()
            finally:
                stopped.set()
        if current_turn().text == "fail":
            raise ValueError
        return [deps.other.get("refunded"), [c.value for t in recording().unsaved for c in t.calls]]

    async with throwaway(
        durable(run, lambda turn: Deps(other=turn.state), last_turns=0)
    ) as runtime:
        await (session := runtime.session()).send("refund")
        await running.wait()
        await outcome_of(session, "fail", policy="interrupt")
        total, values = await output_of(session, "well?")
        assert total == 500 and "refunded" in values
        assert await output_of(session, "and now?") == [500, []]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_packed_value_keeps_its_type_in_a_new_process(value):
    packed = pack(value)
    encoding._classes.clear()
    assert repr(unpack(packed)) == repr(value)


def test_a_packed_class_is_found_inside_a_function_and_missed_once_it_is_gone():
    class Local(SimpleNamespace): ...

    packed = pack(Local(n=1))
    encoding._classes.clear()
    assert type(unpack(packed)) is Local
    with pytest.raises(tenure.Conflict, match="Gone, and builtins has no such class"):
        unpack({"$typed": ["object", "builtins:Gone", [], None]})


def test_only_data_is_packed_and_unpacked():
    assert pack({"a": [1, None]}) == {"a": [1, None]}
    with pytest.raises(tenure.InvalidArgument, match="SecretStr"):
        pack(Login("ann", SecretStr("password")))
    with pytest.raises(tenure.InvalidArgument, match="not a class of data"):
        unpack({"$typed": ["leaf", "threading:Thread", None]})


# ---- Names ----


class Search(Bank):
    page_token = booking_token = None


class SearchClient(Search): ...


class CandidatePool(Cart): ...


@dataclass
class Mail:
    headers: dict = field(default_factory=dict)
    key: SecretStr | None = None
    to: str = ""

    async def send(self): ...


@pytest.mark.parametrize(
    "make, change, read",
    [
        (Search, lambda it: setattr(it, "page_token", "kept"), lambda it: it.page_token),
        (SearchClient, lambda it: setattr(it, "page_token", "kept"), lambda it: it.page_token),
        (CandidatePool, lambda it: it.items.append("kept"), lambda it: it.items[0]),
        (list, lambda it: it.append(Mail({}, SecretStr("hidden"), "kept")), lambda it: it[0].to),
    ],
)
async def test_a_name_does_not_keep_data_out_of_the_record(make, change, read):
    async def run(deps):
        await use(change, deps.other)
        await wait_for_a_person()
        return read(deps.other)

    async with throwaway(durable(run, lambda turn: Deps(other=make())), max_waiting=0) as runtime:
        assert (await see_through(session := runtime.session(), "go", World())).output == "kept"
        assert "hidden" not in repr(await log(session))


@pytest.mark.parametrize(
    "make, change, named",
    [
        (Search, lambda it: setattr(it, "booking_token", "hidden"), "deps.other.booking_token"),
        (Mail, lambda it: it.headers.update(to="hidden"), "deps.other.headers"),
        (CandidatePool, lambda it: setattr(it, "login", "hidden"), "deps.other.login"),
        (Basket, lambda it: setattr(it, "pages", iter([])), "deps.other.pages"),
    ],
)
async def test_what_may_be_data_or_a_secret_is_refused_and_not_stored(make, change, named):
    agent = durable(lambda deps: use(change, deps.other), lambda turn: Deps(other=make()))
    async with throwaway(agent) as runtime:
        assert named in (await outcome_of(session := runtime.session())).error
        assert "hidden" not in repr(await log(session))


async def test_a_client_that_connects_late_fails_no_call_and_loses_nothing():
    def connect(deps):
        deps.other.http = httpx.AsyncClient(verify=False)

    await same_alone(lambda deps: use(connect, deps), lambda: Deps(other=CandidatePool("ann")))


# ---- Stops ----


async def test_a_stop_just_as_a_tool_ends_keeps_what_it_wrote_to_the_state():
    async def note(deps):
        deps.other["refunded"] = 500

    async def run(deps):
        if current_turn().text == "go":
            await use(note, deps)
        return deps.other.get("refunded")

    with replaying_after_every_call(stop=lambda: True):
        async with throwaway(durable(run, lambda turn: Deps(other=turn.state))) as runtime:
            session = runtime.session()
            assert (await see_through(session, "go", World())).outcome == "cancelled"
            assert await output_of(session, "well?") == 500


async def test_a_stop_just_as_concurrent_tools_end_keeps_what_they_wrote_to_the_state():
    async def note(deps, name, both):
        await both.wait()
        deps.other[name] = 500

    async def run(deps):
        if current_turn().text == "go":
            both = asyncio.Barrier(2)
            await asyncio.gather(*(use(note, deps, name, both, id=name) for name in "ab"))
        return dict(deps.other)

    with replaying_after_every_call(stop=lambda: True):
        async with throwaway(durable(run, lambda turn: Deps(other=turn.state))) as runtime:
            session = runtime.session()
            assert (await see_through(session, "go", World())).outcome == "cancelled"
            assert await output_of(session, "well?") == {"a": 500, "b": 500}


@pytest.mark.parametrize("stop", ["before it fails", "as it fails"])
async def test_a_stop_keeps_what_a_failing_tool_changed(stop):
    running, stopped = asyncio.Event(), asyncio.Event()

    async def refund(deps):
        if stop == "before it fails":
            running.set()
            await stopped.wait()
        deps.total += 500
        deps.other["refunded"] = 500
        raise ValueError("No mail was sent.")

    async def run(deps):
        try:
            if current_turn().text == "go":
                await use(refund, deps)
        finally:
            stopped.set()
        return [deps.total, dict(deps.other)]

    is_first = iter([stop == "as it fails"])
    with replaying_after_every_call(stop=lambda: next(is_first, False)):
        async with throwaway(durable(run, lambda turn: Deps(other=turn.state))) as runtime:
            await (session := runtime.session()).send("go", input_id="m")
            await (running.wait() if stop == "before it fails" else question(session))
            await session.interrupt()
            assert (await session.result("m")).outcome == "cancelled"
            assert await output_of(session, "well?") == [500, {"refunded": 500}]


async def after_stops(make, *tools, texts=("go",), **settings):
    """What the turn after them is given, if each turn uses the tools and is then stopped."""

    async def run(deps):
        if current_turn().text in texts:
            for tool in tools:
                with suppress(ValueError):
                    await use(tool, deps, id=str(current_turn().number))
            await current_turn().approve("stop here")
        await wait_for_a_person()
        return [deps.total, deps.log, deps.other]

    async with throwaway(durable(run, make), **settings) as runtime:
        session = runtime.session()
        for text in texts:
            await session.send(text, input_id=text)
            await question(session)
            await session.interrupt()
            assert (await session.result(text)).outcome == "cancelled"
        return [(await see_through(session, "well?", World())).output for _ in range(2)]


async def refund(deps):
    deps.total += 500
    deps.log.append("refunded")


@pytest.mark.parametrize("max_waiting", [0, 10])
async def test_the_turn_after_stops_goes_on_from_their_changes(max_waiting):
    async def fail(deps):
        deps.total += 1
        raise ValueError

    async def delegate(deps):
        await asyncio.gather(use(refund, deps, id="a"), use(refund, deps, id="b"))

    how = {"texts": "ab", "max_waiting": max_waiting}
    first, second = await after_stops(lambda turn: Deps(log=["new"]), fail, delegate, **how)
    assert first == [2002, ["new", *["refunded"] * 4], None]
    assert second == [0, ["new"], None]


async def test_a_sub_agent_s_change_outlasts_a_stop_of_the_tool_around_it():
    async def delegate(deps):
        await use(refund, deps)
        await current_turn().approve("stop here")

    assert (await after_stops(lambda turn: Deps(), delegate))[0] == [500, ["refunded"], None]


async def test_one_object_for_all_turns_has_a_stopped_turn_s_changes_once():
    deps = Deps()
    assert await after_stops(lambda turn: deps, refund) == [[500, ["refunded"], None]] * 2


async def test_what_is_loaded_anew_after_a_stop_is_taken_as_it_is():
    first, _ = await after_stops(lambda turn: Deps(total=7 * turn.number), refund)
    assert first == [14, ["refunded"], None]


async def test_data_about_something_else_gets_no_changes_from_a_stopped_turn(caplog):
    first, _ = await after_stops(lambda turn: Deps(other=turn.text), refund)
    assert first == [0, [], "well?"]
    assert "changes.not_carried_over" in caplog.text


async def test_another_time_does_not_make_the_data_about_something_else():
    def make(turn):
        return Deps(cart=datetime(2030, 1, 1) + timedelta(minutes=turn.number))

    assert (await after_stops(make, refund))[0] == [500, ["refunded"], None]
