"""A duplicate input id that is no longer in memory is found by the append, on either store."""

import asyncio

import pytest

import tenure
from tests.support.sessions import log, output, output_of, payloads


@pytest.fixture(autouse=True, params=["sqlite", "postgres"])
def _store(request, monkeypatch):
    monkeypatch.setattr("tenure.actors.session.ROWS_REMEMBERED", 0)
    if request.param == "postgres":
        monkeypatch.setenv("TENURE_STORE", request.getfixturevalue("postgres_url"))


class Agent:
    """Echoes its input. For "hold" it first waits inside an effect."""

    def __init__(self):
        self.runs, self.holding, self.go_on = [], asyncio.Event(), asyncio.Event()

    async def run(self, turn):
        self.runs.append(turn.inputs[0])
        if turn.inputs[0] == "hold":
            await turn.effect("hold", self._hold)
        return turn.inputs[0]

    async def _hold(self):
        self.holding.set()
        await self.go_on.wait()


@pytest.fixture
async def agent():
    return Agent()


@pytest.fixture
async def runtime(agent, _store):
    async with tenure.open(agent.run, max_active=1) as runtime:
        await output_of(runtime.session("s"), "first", input_id="m1")
        yield runtime


async def test_it_gets_the_first_receipt_and_leaves_no_trace(runtime, agent):
    session = runtime.session("s")
    before = await log(session)
    receipt = await session.send("first", input_id="m1")
    assert (receipt.status, receipt.duplicate) == ("admitted", True)
    assert await log(session) == before
    assert await output_of(runtime.session("other"), "the one slot") == "the one slot"
    assert agent.runs == ["first", "the one slot"]


async def test_with_other_content_it_is_rejected(runtime):
    receipt = await runtime.session("s").send("second", input_id="m1")
    assert (receipt.status, receipt.code) == ("rejected", "CONFLICT")
    assert await output(runtime.session("s"), "m1") == "first"


@pytest.mark.parametrize("policy", ["queue", "reject", "interrupt"])
async def test_it_does_not_disturb_the_running_turn(runtime, agent, policy):
    session = runtime.session("s")
    await session.send("hold", input_id="m2")
    await agent.holding.wait()
    assert (await session.send("first", input_id="m1", policy=policy)).duplicate
    agent.go_on.set()
    assert await output(session, "m2") == "hold"
    assert agent.runs == ["first", "hold"]
    assert not await payloads(session, "item.uncertain")


async def test_it_is_answered_and_the_turn_goes_on_while_the_blob_store_is_down(
    runtime, agent, monkeypatch
):
    def down(*_):
        raise tenure.DependencyUnavailable("The blob store is down.")

    session = runtime.session("s")
    await session.send("hold", input_id="m2")
    await agent.holding.wait()
    await session.send("large" * 100_000, input_id="m3")
    monkeypatch.setattr(type(runtime.service.parts.ports.blobs), "get", down)
    assert (await session.send("first", input_id="m1")).duplicate
    agent.go_on.set()
    assert await output(session, "m2") == "hold"


async def test_a_closed_session_still_knows_it(runtime):
    await runtime.session("s").close()
    assert (await runtime.session("s").send("first", input_id="m1")).duplicate


async def test_the_inputs_beside_it_are_admitted_once_and_in_order(runtime, agent):
    session, other = runtime.session("s"), runtime.session("other")
    await output_of(other, "other's first")
    sent = [("a", "m2"), ("b", "m3"), ("first", "m1"), ("b", "m3"), ("c", "m4")]
    *receipts, beside = await asyncio.gather(
        *(session.send(content, input_id=id) for content, id in sent),
        other.send("beside", input_id="m1"),
    )
    assert [receipt.duplicate for receipt in receipts] == [False, False, True, True, False]
    assert not beside.duplicate and await output(other, "m1") == "beside"
    await session.result("m4")
    assert [run for run in agent.runs[2:] if run != "beside"] == ["a", "b", "c"]
