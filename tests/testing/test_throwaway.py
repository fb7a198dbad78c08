import asyncio
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from tenure.testing import throwaway
from tests.support.sessions import logged
from tests.support.waiting import eventually

WEEK = 7 * 86_400


async def test_the_clock_jumps_over_an_approvals_timeout():
    async def agent(turn):
        return (await turn.approve("deploy", timeout=WEEK)).by

    async with throwaway(agent) as runtime:
        session = runtime.session("s")
        receipt = await session.send("go")
        await eventually(runtime.pending)
        await runtime.advance(WEEK - 3600)
        await runtime.restart()
        assert await runtime.pending()
        await runtime.advance(3600)
        assert (await session.result(receipt.input_id)).output == "timeout"


@pytest.mark.parametrize("max_waiting", [0, 1000])
@pytest.mark.parametrize("library", ["asyncio", "anyio"])
async def test_the_clock_jumps_over_the_agents_own_timeout(library, max_waiting):
    async def agent(turn):
        try:
            if library == "asyncio":
                return bool(await asyncio.wait_for(turn.approve("deploy"), WEEK))
            with anyio.fail_after(WEEK):
                return bool(await turn.approve("deploy"))
        except TimeoutError:
            return "too late"

    async with throwaway(agent, max_waiting=max_waiting) as runtime:
        session = runtime.session("s")
        receipt = await session.send("go")
        await eventually(runtime.pending)
        await runtime.advance(WEEK - 3600)
        assert await runtime.pending()
        await runtime.advance(3600)
        assert (await session.result(receipt.input_id)).output == "too late"
        assert not await runtime.pending()


async def test_a_turn_that_was_kept_in_memory_does_not_go_on_after_a_crash():
    runs = []

    async def agent(turn):
        runs.append(reached := [])
        await turn.approve("deploy")
        reached.append("answered")

    async with throwaway(agent) as runtime:
        session = runtime.session("s")
        receipt = await session.send("go")
        await logged(session, "turn.suspended")
        [question] = await runtime.pending()
        run = runtime._current
        run.ended = run.crashed = True  # So that the answer reaches the host as it dies.
        answering = asyncio.ensure_future(session.approve(question.id))
        await eventually(lambda: run.lost)
        await runtime.crash()
        await answering
        assert (await session.result(receipt.input_id)).outcome == "succeeded"
    assert "turn.resumed" in {event.type for append in run.lost for event in append.events}
    assert runs == [[], ["answered"]]


async def test_a_crash_loses_the_result_of_a_running_effect_and_keeps_waiting_callers():
    began, go_on, runs = asyncio.Event(), asyncio.Event(), []

    async def pay():
        began.set()
        await go_on.wait()
        runs.append("paid")

    async def agent(turn):
        return await turn.effect("pay", pay)

    async with throwaway(agent) as runtime:
        session = runtime.session("s")
        ending = asyncio.ensure_future(session.result((await session.send("go")).input_id))
        await began.wait()
        asyncio.get_running_loop().call_soon(go_on.set)
        await runtime.crash(grace=60)
        [question] = await runtime.pending()
        await session.resolve(question.id, "done", "by hand")
        assert (await ending).output == "by hand"
    assert runs == ["paid"]


async def test_a_crash_does_not_wait_for_an_effect_that_never_ends():
    began = asyncio.Event()

    async def hang():
        began.set()
        await asyncio.Event().wait()

    async def agent(turn):
        await turn.effect("hang", hang)

    async with throwaway(agent, shutdown_timeout=3600) as runtime:
        await runtime.session("s").send("go")
        await began.wait()
        await runtime.crash()
        assert [question.kind for question in await runtime.pending()] == ["confirmation"]


async def test_it_leaves_the_configured_home_alone(monkeypatch):
    monkeypatch.setenv("TENURE_HOME", "precious")
    async with throwaway(lambda turn: "hi") as runtime:
        await runtime.session("s").send("go")
    assert not list(Path().iterdir())


def test_the_plugin_gives_a_users_test_a_runtime():
    Path("test_mine.py").write_text(
        "import asyncio\n"
        "def test_echo(tenure_runtime):\n"
        "    async def run():\n"
        "        async with tenure_runtime(lambda turn: turn.text) as runtime:\n"
        "            session = runtime.session()\n"
        "            return await session.result((await session.send('hi')).input_id)\n"
        "    assert asyncio.run(run()).output == 'hi'\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tenure.testing.plugin", "test_mine.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout + done.stderr
