"""`Runtime.audit`, which finds the broker's decisions through the search index."""

import asyncio
import json

import pytest

import tenure
from tests.extensions.support import (
    hello,
    install,
    printed,
)
from tests.support.sessions import output_of
from tests.support.world import World


async def greet_midway(turn):
    """Its call changes nothing that a listing shows, and its turn then goes on running."""
    world = World(turn.text)
    await turn.step("before", world.wait, "before")
    await turn.tool("hello.greet", {"name": "Ada"})
    await turn.step("after", world.wait, "after")


async def greet(turn):
    return await turn.tool("hello.greet", {"name": turn.text})


async def test_decisions_are_found_at_once_by_any_filter_and_go_with_their_session(home, tmp_path):
    install(home, hello(tmp_path / "hello"))
    world = World(tmp_path)
    async with tenure.open({"greet": greet, "slow": greet_midway}, home=home) as runtime:
        await output_of(runtime.session("Émile"), "Bob")
        await runtime.session("slow", agent="slow").send(str(tmp_path))
        await world.reached("before")
        earlier = await runtime.audit()
        assert {event.session_id for event in earlier} == {"Émile"}

        world.open("before")
        await world.reached("after")
        later = await runtime.audit(session="slow")
        assert later
        assert await runtime.audit(text="HELLO.gre", decision="allow") == later + earlier
        assert await runtime.audit(after=later[-1]) == await runtime.audit(text="emile") == earlier
        assert await runtime.audit(since=later[-1].time) == later
        assert await runtime.audit(decision="deny") == await runtime.tenant("rival").audit() == []
        with pytest.raises(tenure.InvalidArgument, match="allow"):
            await runtime.audit(decision="allowed")

        await runtime.session("Émile").delete()
        assert await runtime.audit() == later
        world.open_all()


async def test_the_command_lists_the_same_from_a_hosts_index_as_from_the_logs(home, tmp_path):
    install(home, hello(tmp_path / "hello"))
    asking = ["audit", "--json", "--decision", "allow", "--last", "inf"]
    async with tenure.open(greet, home=home, listen="127.0.0.1:0") as runtime:
        for id in "ba":
            await output_of(runtime.session(id), "Bob")
        indexed = await asyncio.to_thread(printed, home, *asking)
    sessions = [json.loads(line)["session"] for line in indexed.splitlines()]
    assert [*dict.fromkeys(sessions)] == ["b", "a"]
    assert await asyncio.to_thread(printed, home, *asking) == indexed
