"""What a tool changes in the data that it is given is there after a replay, and after a Stop."""

import array
import asyncio
import sys
import threading
from collections import Counter, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from decimal import Decimal
from enum import Enum
from types import ModuleType
from typing import Any, Generic, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import httpx
import pytest
from pydantic import BaseModel, SecretStr

import tenure
from tenure.integrations import current_turn
from tenure.integrations.changes import encoding
from tenure.integrations.conversation import recording
from tenure.integrations.packing import pack, unpack
from tenure.testing import throwaway
from tests.integrations.differential import Agents, Case, World, compare, see_through
from tests.integrations.plain import ask, durable, use
from tests.support.sessions import log, outcome_of, output_of, question

T = TypeVar("T")


class Size(Enum):
    LARGE = "large"


class Page(BaseModel, Generic[T]):
    items: list[T]


class Point(NamedTuple):
    x: int
    y: int


class Cart:
    def __init__(self, *items):
        self.items = list(items)

    def __repr__(self):
        return f"Cart{self.items}"


@dataclass(frozen=True, slots=True)
class Login:
    user: str
    password: SecretStr


class BankClient:
    token = "first"

    def __repr__(self):
        return "client"


@dataclass
class Deps:
    total: float = 0
    log: list = field(default_factory=list)
    notes: dict = field(default_factory=dict)
    seen: set = field(default_factory=set)
    cart: Cart = field(default_factory=Cart)
    page: Page[int] = field(default_factory=lambda: Page[int](items=[]))
    login: Login = Login("ann", SecretStr("old password"))
    bank: BankClient = field(default_factory=BankClient)
    other: Any = None


VALUES = [
    datetime(2030, 1, 2, 3, tzinfo=ZoneInfo("Europe/Oslo")),
    timedelta(days=-1, microseconds=1),
    Decimal("1.10"),
    Size.LARGE,
    b"\xff",
    float("inf"),
    Point(1, 2),
    Page[Point](items=[Point(1, 2)]),
    {1: (2,), (3, 4): frozenset({5})},
    Counter("aab"),
    defaultdict(list, a=[1]),
    deque([1], maxlen=2),
    {"$typed": ["leaf"]},
    Cart("pen"),
]


def same_alone(run, make=Deps):
    """Compares `run(deps)`, and what `deps` then holds."""

    async def shown(deps):
        await run(deps)
        return repr(deps)

    def build(world):
        return Agents(lambda content: shown(make()), lambda: durable(shown, lambda turn: make()))

    return compare(Case("Changes", build))


async def wait_for_a_person():
    if recording():
        await current_turn().approve("Replay after a wait")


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


def test_only_data_is_packed_and_unpacked():
    assert pack({"a": [1, None]}) == {"a": [1, None]}
    with pytest.raises(tenure.InvalidArgument, match="SecretStr"):
        pack(Login("ann", SecretStr("password")))
    with pytest.raises(tenure.InvalidArgument, match="not a class of data"):
        unpack({"$typed": ["leaf", "threading:Thread", None]})
