"""A tool that waits for a person, or for a sub-agent that does."""

import pytest

import tenure
from tenure.integrations import current_turn
from tenure.testing import throwaway
from tests.integrations.plain import durable, use
from tests.support.sessions import leaves_memory, logged, output_of, question


def agent_with(ledger):
    async def refund():
        ledger.append("looked up")
        if await current_turn().approve("refund"):
            ledger.append("refunded")

    async def run(deps):
        return await use(refund) if current_turn().text == "go" else "Free."

    return durable(run)


async def test_a_slow_person_does_not_make_the_tool_start_again():
    ledger = []
    async with throwaway(agent_with(ledger), idle_timeout=0.001) as runtime:
        session, other = runtime.session(), runtime.session()
        await session.send("go", input_id="m")
        asked = await question(session)
        await logged(session, "turn.suspended")
        await output_of(other, "other")
        await leaves_memory(runtime, other)
        await session.approve(asked.id)
        await session.result("m")
    assert ledger == ["looked up", "refunded"]


@pytest.mark.parametrize("max_waiting", [0, 1000])
async def test_a_stop_while_the_tool_only_waits_leaves_no_question(max_waiting):
    ledger = []
    async with throwaway(agent_with(ledger), max_waiting=max_waiting) as runtime:
        session = runtime.session()
        await session.send("go", input_id="m")
        await question(session)
        await session.interrupt()
        assert (await session.result("m")).outcome == "cancelled"
        assert await output_of(session, "other") == "Free."
        assert await runtime.pending() == []
    assert "refunded" not in ledger


async def test_a_file_adds_nothing_to_the_text_of_a_turn():
    image = tenure.File(b"\x89PNG", "image/png")
    async with throwaway(lambda turn: turn.text) as runtime:
        assert await output_of(runtime.session(), ["Look.", image]) == "Look."
        assert await output_of(runtime.session(), image) == ""
