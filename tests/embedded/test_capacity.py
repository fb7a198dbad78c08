"""Many sessions, few slots, little memory and little disk."""

import asyncio

import tenure
from tenure.api.service import Caller
from tenure.host.host import Host
from tests.support.sessions import log, output, output_of, question


async def test_500_turns_run_at_once():
    everyone = asyncio.Barrier(500)
    async with tenure.open(lambda turn: turn.step("meet", everyone.wait)) as runtime:
        places = await asyncio.gather(*(output_of(runtime.session()) for _ in range(500)))
    assert sorted(places) == list(range(500))


async def test_past_max_active_tenants_and_their_sessions_run_mailboxs(world):
    async def agent(turn):
        await world.wait()
        world.write(turn.text)

    async with Host({"default": agent}, tenure.Settings(max_active=1)) as host:
        big, small = host.runtime(Caller("big")), host.runtime(Caller("small"))
        sessions = {"a": big.session("a"), "b": big.session("b"), "c": big.session("c")}
        sessions["z"] = small.session("z")
        order = ["a1", "a2", "b1", "b2", "c1", "z1"]
        for id in order:
            await sessions[id[0]].send(id, input_id=id)
        world.open()
        await asyncio.gather(*(output(sessions[id[0]], id) for id in order))
    assert world.lines() == ["a1", "b1", "z1", "c1", "a2", "b2"]


async def test_past_the_backlog_an_input_is_rate_limited(world):
    async with tenure.open(lambda turn: world.wait(), max_active=1, backlog_max=2) as runtime:
        receipts = [await runtime.session(id).send("go") for id in "abcd"]
    assert [receipt.code for receipt in receipts] == [None, None, None, "RATE_LIMITED"]


async def test_a_turn_that_waits_for_a_person_holds_no_slot():
    async def agent(turn):
        return turn.text == "quick" or bool(await turn.approve("ask"))

    async with tenure.open(agent, max_active=1) as runtime:
        await runtime.session("asking").send("ask")
        await question(runtime.session("asking"))
        assert await output_of(runtime.session("other"), "quick")


async def test_no_message_is_lost_to_a_session_that_is_leaving_memory():
    async def agent(turn):
        turn.state["count"] = turn.state.get("count", 0) + 1
        return turn.state["count"]

    async def chat(session):
        return [await output_of(session) for _ in range(30)]

    async with tenure.open(agent, idle_timeout=0) as runtime:
        counts = await asyncio.gather(*(chat(runtime.session()) for _ in range(8)))
    assert counts == [list(range(1, 31))] * 8


async def test_storage_grows_with_what_changed(home):
    async def agent(turn):
        messages = turn.state.setdefault("messages", [])
        messages.append(f"{len(messages):1000}")
        await turn.step("think", len, messages)

    def stored():
        return sum(path.stat().st_size for path in home.rglob("*") if path.is_file())

    async def talk(turns):
        async with tenure.open(agent, home=home) as runtime:
            for _ in range(turns):
                await output_of(runtime.session("s"))
            return await log(runtime.session("s"))

    await talk(50)
    after_50 = stored()
    events = await talk(150)
    assert stored() < 5 * after_50
    assert max(len(repr(event.payload)) for event in events) < 1500
