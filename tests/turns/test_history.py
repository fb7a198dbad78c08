import asyncio
import threading

import pytest

import tenure
from tests.support.sessions import logged, outcome_of, question, questions
from tests.support.waiting import eventually


async def recall(turn):
    return [
        [past.outcome, past.retried, [[c.name, c.key, c.status, c.value] for c in past.calls]]
        for past in await turn.history(calls=True)
    ]


async def test_a_cancelled_turn_lists_what_was_done_and_what_is_unknown_until_it_lands(home):
    started, release = threading.Event(), threading.Event()

    def slow():
        started.set()
        release.wait()
        return "late"

    async def agent(turn):
        if turn.text == "recall":
            return await recall(turn)
        await turn.step("read", lambda: 1, key="a")
        await turn.effect("slow", slow, key="b")
        return await turn.effect("never", lambda: 3)

    async with tenure.open(agent, home=home, cancel_timeout=0.05) as runtime:
        session = runtime.session()
        await session.send("work")
        await eventually(started.is_set)
        before = await outcome_of(session, "recall", policy="interrupt")
        await question(session)
        release.set()
        await questions(session, 0)
        after = await outcome_of(session, "recall")

    read = ["read", "a", "done", 1]
    assert before.output == [["cancelled", False, [read, ["slow", "b", "unknown", None]]]]
    assert after.output[0] == ["cancelled", False, [read, ["slow", "b", "done", "late"]]]


@pytest.mark.parametrize("keep", [False, True])
async def test_a_cancelled_turns_text_is_stored_only_if_it_asked(home, keep):
    async def agent(turn):
        if turn.text == "recall":
            return [past.said for past in await turn.history()]
        if keep:
            turn.keep_text()
        turn.emit("So far")
        return await turn.approve("go on")

    async with tenure.open(agent, home=home, idle_timeout=0.01) as runtime:
        session = runtime.session()
        await session.send("talk")
        await logged(session, "turn.suspended")
        assert (await outcome_of(session, "recall", policy="interrupt")).output == ["So far" * keep]


async def test_a_retry_takes_over_the_calls_of_the_failed_turn_also_in_a_fork(home):
    seen = []

    async def agent(turn):
        if turn.text == "recall":
            return await recall(turn)
        await turn.step("first", lambda: 1)
        seen.append(await recall(turn))
        return await turn.step("second", lambda: 2 // (len(seen) - 1))

    async with tenure.open(agent, home=home) as runtime:
        session = runtime.session()
        assert (await outcome_of(session, "work")).outcome == "failed"
        await session.result((await session.retry()).input_id)
        fork = await session.fork()
        own = await outcome_of(session, "recall")
        await session.delete()
        inherited = await outcome_of(fork, "recall")

    assert seen == [[], [["failed", True, []]]]
    calls = [["first", None, "done", 1], ["second", None, "done", 2]]
    assert own.output == inherited.output == [["failed", True, []], ["succeeded", False, calls]]


async def test_only_failures_of_the_named_kind_are_retried(home):
    errors = [ConnectionError(), ValueError("for good"), AssertionError()]

    def flaky():
        raise errors.pop(0)

    async def agent(turn):
        await turn.step("flaky", flaky, retries=5, retry_on=ConnectionError)

    async with tenure.open(agent, home=home) as runtime:
        assert (await outcome_of(runtime.session(), "go")).error == "ValueError: for good"


async def test_text_that_a_steps_result_holds_is_streamed_again_after_a_restart(home):
    async def agent(turn):
        def answer():
            turn.emit("Hel")
            turn.emit("lo")
            return {"parts": [{"text": "Hello"}]}

        await turn.step("model", answer)
        await turn.approve("go on")
        turn.emit("!")

    async with tenure.open(agent, home=home) as runtime:
        await runtime.session("s").send("hi", input_id="m")
        asked = await question(runtime.session("s"))
    async with tenure.open(agent, home=home) as runtime:
        session = runtime.session("s")

        async def listen():
            return "".join([delta async for delta in session.stream("m")])

        heard, _ = await asyncio.gather(listen(), session.approve(asked.id))
    assert heard == "Hello!"
