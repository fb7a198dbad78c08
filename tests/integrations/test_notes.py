"""Notes, charges and empty reads of steering take no commit, and still hold through a crash."""

import asyncio

import pytest

import tenure
from tenure.integrations import current_turn
from tenure.integrations.transcript import NOTE
from tenure.testing import throwaway
from tests.embedded.test_costs import counting
from tests.integrations.frameworks import FRAMEWORKS, pydantic_ai
from tests.integrations.test_frameworks import calling
from tests.support.sessions import logged, outcome_of, output_of, question
from tests.support.waiting import eventually


async def look() -> str:
    """Looks."""
    return "seen"


async def pay() -> str:
    """Pays."""
    return "paid"


async def notes_of(session):
    return [event async for event in session.events() if event.payload.get("name") == NOTE]


@pytest.mark.parametrize("build", FRAMEWORKS)
async def test_a_turn_commits_only_its_start_its_model_calls_its_effect_and_its_end(
    build, model, home
):
    model.script = lambda messages: "Seen." if messages[-1]["role"] == "tool" else [("look", {})]
    async with counting(build(model.url, [look]), home) as (runtime, store):
        await output_of(session := runtime.session(), "a")
        await output_of(session, "b")
        store.commits.clear()
        result = await outcome_of(session, "c")
        assert len(store.commits) == 6
        assert result.spent["tokens"]
        assert len(await notes_of(session)) == 3 * 4


@pytest.mark.parametrize("build", FRAMEWORKS)
async def test_replays_write_no_note_charge_once_and_put_steering_where_it_was(build, model):
    looking, release = asyncio.Event(), asyncio.Event()

    async def look() -> str:
        """Looks."""
        looking.set()
        await release.wait()
        return "seen"

    replies = [[("look", {})], [("pay", {})], "Paid."]
    model.script = lambda messages: replies[
        min(2, sum(each["role"] == "tool" for each in messages))
    ]
    async with throwaway(build(model.url, [look, pay], ask=["pay"])) as runtime:
        session = runtime.session("chat")
        await session.send("go", input_id="m")
        await looking.wait()
        await session.steer("first")
        release.set()
        asked = await question(session)
        notes = await notes_of(session)
        await runtime.crash()
        await session.steer("second")
        await runtime.crash()
        await session.approve(asked.id)
        result = await session.result("m")
        heard, requests = model.heard(), len(model.requests)
        paid = [e.seq async for e in session.events() if e.payload.get("name") == "pay"][-1]
        assert [note for note in await notes_of(session) if note.seq < paid] == notes
        once = await outcome_of(session, "more")
    assert heard == [
        *(("user", "go"), ("assistant", ["look"]), ("tool", "seen"), ("user", "first")),
        *(("assistant", ["pay"]), ("tool", "paid"), ("user", "second")),
    ]
    assert model.heard() == [*heard, ("assistant", "Paid."), ("user", "more")]
    assert (requests, result.spent["tokens"]) == (3, 3 * once.spent["tokens"])


@pytest.mark.parametrize("build", FRAMEWORKS)
async def test_steering_that_comes_during_a_pause_reaches_the_next_request(build, model, home):
    async def look() -> str:
        """Looks."""
        await session.pause()
        return "seen"

    model.script = calling(("look", {}))
    async with tenure.open(build(model.url, [look]), home=home) as runtime:
        receipt = await (session := runtime.session()).send("go")
        await logged(session, "turn.suspended")
        await session.steer("in French")
        await session.resume()
        await session.result(receipt.input_id)
    assert model.heard()[2:] == [("tool", "seen"), ("user", "in French")]


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize("build", FRAMEWORKS)
async def test_two_agents_in_one_turn_each_keep_their_messages_and_steering(build, model, crashes):
    async def look() -> str:
        """Looks."""
        await session.steer("briefly")
        return "seen"

    async def agent(turn):
        if turn.text == "go":
            await writer(turn)
            await editor(turn)
            return await turn.approve("publish") and None
        return await editor(turn)

    replies = iter([[("pay", {})], "Draft.", [("look", {})], "Final.", "Bye."])
    model.script = lambda messages: next(replies)
    writer, editor = build(model.url, [pay]), build(model.url, [look])
    async with throwaway(agent) as runtime:
        await (session := runtime.session("chat")).send("go", input_id="m")
        asked = await question(session)
        if crashes:
            await runtime.crash()
        await session.approve(asked.id)
        await session.result("m")
        await output_of(session, "more")
    assert model.heard() == [
        *(("user", "go"), ("assistant", ["pay"]), ("tool", "paid"), ("assistant", "Draft.")),
        *(("user", "go"), ("assistant", ["look"]), ("tool", "seen"), ("user", "briefly")),
        *(("assistant", "Final."), ("user", "more")),
    ]


async def test_a_replay_of_a_turn_that_read_no_past_keeps_that_past(model, home):
    model.script = lambda messages: [("pay", {})] if messages[-1]["content"] == "b" else "Fine."
    async with tenure.open(pydantic_ai(model.url), home=home) as runtime:
        await output_of(runtime.session("chat"), "a")
    forgetful = pydantic_ai(model.url, [pay], ask=["pay"], last_turns=0)
    async with tenure.open(forgetful, home=home) as runtime:
        await (session := runtime.session("chat")).send("b", input_id="b")
        asked = await question(session)
    async with tenure.open(forgetful, home=home) as runtime:
        await (session := runtime.session("chat")).approve(asked.id)
        await session.result("b")
    async with tenure.open(pydantic_ai(model.url), home=home) as runtime:
        await output_of(runtime.session("chat"), "c")
    assert [text for role, text in model.heard() if role == "user"] == ["a", "b", "c"]


@pytest.mark.parametrize("as_answer", [False, True])
async def test_a_budget_that_joins_a_running_turn_holds(model, as_answer):
    async def look() -> str:
        """Looks."""
        if as_answer:
            return await current_turn().ask("How much?", to="user")
        await session.send("little", policy="steer", budget={"tokens": 1})
        return "seen"

    model.script = calling(("look", {}))
    async with throwaway(pydantic_ai(model.url, [look])) as runtime:
        await (session := runtime.session()).send("go", input_id="m")
        if as_answer:
            await question(session)
            await session.send("little", as_answer=True, budget={"tokens": 1})

        async def is_paused():
            return (await session.snapshot()).state == "PAUSED"

        await eventually(is_paused)
