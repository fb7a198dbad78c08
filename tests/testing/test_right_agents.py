"""`crash_at_every_call` tries each order of answers, and raises no false alarm."""

import asyncio
import itertools
import time
import uuid
from collections import Counter
from unittest.mock import AsyncMock

import httpx
import pytest

import tenure
from tenure.testing import crash_at_every_call

DAY = 86_400
shipped = []


async def test_each_order_of_answers_is_tried_in_memory_and_with_a_replay_at_each_answer():
    starts, tried = [], []

    async def agent(turn):
        async def one(invoice):
            await turn.approve(invoice)
            answered.append(invoice)

        answered = turn.state["answered"] = []
        starts.append(1)
        await asyncio.gather(*map(one, "abc"))

    def check(trial):
        assert trial.state == {"answered": trial.answers}
        assert not trial.raced
        if not trial.crash:
            assert len(starts) == (4 if trial.replayed else 1)
            tried.append((trial.replayed, *trial.answers))

    await crash_at_every_call(agent, "go", reset=starts.clear, check=check, idle_timeout=0.001)
    orders = list(itertools.permutations("abc"))
    assert sorted(tried) == [(replayed, *order) for replayed in (False, True) for order in orders]


async def test_the_number_of_orders_is_bounded():
    async def agent(turn):
        asked = [asyncio.ensure_future(turn.approve(name)) for name in "abcdef"]
        await asyncio.wait(asked, return_when=asyncio.FIRST_COMPLETED)

    trials = await crash_at_every_call(agent, "go", max_orders=2)
    assert [trial.answers for trial in trials if trial.replayed] == [["a"], ["f"]]
    with pytest.raises(tenure.InvalidArgument, match="max_orders"):
        await crash_at_every_call(agent, "go", max_orders=0)


async def test_clients_ledgers_caches_and_mocks_raise_no_alarm():
    mock, ledger, ids = AsyncMock(return_value=None), [], itertools.count()

    class Client:
        def __init__(self, http):
            self.http, self.token, self.last_query = http, None, None
            self.calls, self.log, self.cache, self.errors = 0, [], {}, []

        async def request(self, what):
            self.token = self.token or uuid.uuid4().hex
            self.calls += 1
            self.log.append(what)
            ledger.append(what)
            await mock(what, self.token)
            if what not in self.cache:
                self.cache[what] = (await self.http.get("http://shop.test/")).text

        async def find(self, query):
            self.last_query = query
            self.errors.append("slow")
            await self.request(query)
            return next(ids)

        async def pay(self, id):
            await self.request(f"pay {id} {self.errors}")

    async def agent(turn):
        transport = httpx.MockTransport(lambda request: httpx.Response(200))
        client = Client(httpx.AsyncClient(transport=transport))
        id = turn.state["id"] = await turn.step("find", client.find, "socks")
        client.errors.clear()
        await turn.approve("pay", preview=id)
        await turn.effect("pay", client.pay, id)

    trials = await crash_at_every_call(agent, "go", reset=ledger.clear)
    assert len({trial.state["id"] for trial in trials}) == len(trials)


async def test_what_differs_even_between_clean_runs_is_not_blamed_on_a_replay():
    async def agent(turn):
        turn.state["seen"] = time.time()
        await turn.effect("log", shipped.append, time.time(), key="once")

    def check(trial):
        assert len(shipped) == 1

    trials = await crash_at_every_call(agent, "go", reset=shipped.clear, check=check)
    assert len({trial.state["seen"] for trial in trials}) == len(trials) == 7


async def test_a_race_between_steps_may_go_either_way():
    runs = itertools.count()
    fast = []

    async def quote(shop):
        await asyncio.sleep(0 if shop in fast else 60)
        return shop

    async def agent(turn):
        quotes = [asyncio.ensure_future(turn.step("quote", quote, shop)) for shop in "ab"]
        [won], [lost] = await asyncio.wait(quotes, return_when=asyncio.FIRST_COMPLETED)
        lost.cancel()
        shop = turn.state["shop"] = won.result()
        await turn.approve("buy", preview=shop)
        return await turn.effect(f"buy at {shop}", str, shop)

    def reset():
        fast[:] = "ab"[next(runs) % 2]

    trials = await crash_at_every_call(agent, "go", reset=reset)
    assert {(trial.result.output, trial.raced) for trial in trials} == {("a", False), ("b", True)}


async def test_time_and_chance_are_the_same_in_runs_that_are_compared():
    async def clerk(turn):
        turn.state["session"] = turn.session_id
        return str(turn.uuid())

    async def agent(turn):
        decision = await turn.approve("go", preview=[turn.now(), turn.uuid()])
        inside = await turn.step("draw", turn.random)
        ids = await asyncio.gather(turn.child(clerk, ""), turn.child(clerk, ""))
        turn.state["drawn"] = [turn.random(), inside, *ids, decision.at]
        return turn.now().isoformat()

    trials = await crash_at_every_call({"agent": agent, "clerk": clerk}, "go")
    [drawn] = {tuple(trial.state["drawn"]) for trial in trials}
    assert len(set(drawn)) == 5


@pytest.mark.parametrize("answered", [True, False])
async def test_a_timeout_fires_only_around_an_approval_that_is_ignored(answered):
    async def agent(turn):
        try:
            async with asyncio.timeout(DAY):
                await turn.step("think", asyncio.sleep, 0.02)
                return bool(await turn.approve("hold"))
        except TimeoutError:
            return False
        finally:
            async with turn.cleanup():
                await turn.effect("release", int)

    trials = await crash_at_every_call(agent, "go", ignore=lambda request: not answered)
    for trial in trials:
        assert (trial.result.output, trial.effects) == (answered, Counter(release=1))
        assert trial.decisions["a timeout's firing"] == (not answered)


async def test_a_turn_that_cannot_be_suspended_is_answered_all_the_same(monkeypatch):
    monkeypatch.setattr("tenure.testing.crashes.responder.SUSPEND_TIMEOUT", 0.05)

    async def agent(turn):
        answered = asyncio.Event()
        working = asyncio.ensure_future(turn.step("work", answered.wait))
        await turn.approve("stop")
        answered.set()
        return await working

    assert {trial.result.output for trial in await crash_at_every_call(agent, "go")} == {True}


async def test_an_effect_may_write_state_and_ask_for_approval():
    async def agent(turn):
        async def pay():
            await turn.approve("pay")
            turn.state["receipt"] = "R1"

        await turn.effect("pay", pay, idempotent=True)

    trials = await crash_at_every_call(agent, "go")
    assert {trial.state["receipt"] for trial in trials} == {"R1"}
