"""Workers that behave: where turns run, and what an operator sees."""

import asyncio
import os
from pathlib import Path
from typing import get_args

import pytest

import tenure
from tenure.host.host import host_of
from tenure.host.settings import load_settings
from tenure.kernel.commands import CallerCommand
from tenure.turn.port import Message
from tenure.workers import wire
from tests.support.sessions import output, output_of
from tests.workers.support import APP, is_gone, pooled, start, workers_of, written


async def test_turns_are_spread_over_workers_which_open_and_close_the_app(world, patient):
    async with pooled("tests.workers.app:lifespan", workers=2) as runtime:
        sessions = [start(runtime, world, "where") for _ in range(4)]
        places = [await output_of(session) for session in sessions]
        assert [await output_of(session) for session in sessions[::-1]] == places[::-1]
        pids = {node.detail["pid"] for node in (await workers_of(runtime)).values()}
        assert set(places) == pids == set(world.lines("opened"))
        assert len(pids - {os.getpid()}) == 2

        parent = start(runtime, world, "delegates")
        first = await output_of(parent)
        assert first == [[1, 2, 3], []]
        await parent.send("again", input_id="again")
        assert await output(parent, "again") == [[1, 2, 3], [first]]

        assert await output_of(start(runtime, world, "forks")) in pids

        waiting = start(runtime, world, "two_steps")
        await waiting.send("gate", input_id="in")
        pid = await written(world, "first of gate")
        assert "in first" in "\n".join(await waiting.stack())
        seen = {node.detail["pid"]: node.detail for node in (await workers_of(runtime)).values()}
        assert (seen[pid]["turns"], seen[pid]["phase"]) == (1, "serving")
        assert seen[pid]["memory"] > 10 * 2**20
        assert await runtime.app_versions() == {seen[pid]["version"]: 1}
        metrics = (await host_of(runtime).operations.metrics()).decode()
        assert 'tenure_workers{phase="serving"} 2.0' in metrics
        assert 'tenure_worker_memory_bytes{worker="2"}' in metrics
        world.open()
        assert await output(waiting, "in") == [pid, pid]
    assert set(world.lines("closed")) == pids
    assert all(map(is_gone, pids))


async def test_a_stop_waits_for_an_effect_and_its_turn_goes_on_at_the_next_start(world):
    async with tenure.spawn(APP, home="home", workers=1) as runtime:
        await (session := start(runtime, world, "pays")).send("slow", input_id="in")
        processes = await written(world, "processes of slow")
        asyncio.get_running_loop().call_later(0.5, world.open_all)
    assert world.lines() == ["slow"] and all(map(is_gone, processes))
    async with tenure.open(APP, home="home") as runtime:
        await output(runtime.session(session.id), "in")
    assert world.lines() == ["slow"]


async def test_a_turns_spans_are_children_of_the_span_that_admitted_it(world, tmp_path):
    from tests.workers.traced import SPANS, provider

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("opentelemetry.trace.get_tracer_provider", provider)
        async with pooled("tests.workers.traced:app") as runtime:
            world.open()
            await output_of(start(runtime, world, "two_steps"), "gate")
    spans = {name: (id, parent) for name, id, parent in world.lines(SPANS)}
    assert spans["tenure.turn"][1] == spans["tenure.admit"][0]
    assert spans["tenure.step"][1] == spans["tenure.turn"][0]


@pytest.mark.parametrize(
    ("app", "settings", "says"),
    [
        (asyncio.sleep, {}, "given by name"),
        ("nowhere:agent", {}, "no module 'nowhere'"),
        ("dies.py:agent", {}, "exited with status 3 as it started"),
        ("quits.py:agent", {}, "Set API_KEY"),
        (APP, {"worker_memory_max": "1MB"}, "Raise worker_memory_max"),
        (APP, {"backend": "ray"}, "ray_shards"),
    ],
)
async def test_a_pool_that_cannot_start_says_why(app, settings, says, tmp_path, patient):
    (tmp_path / "dies.py").write_text("import os; os._exit(3)")
    (tmp_path / "quits.py").write_text("import sys; sys.exit('Set API_KEY.')")
    with pytest.raises(tenure.CannotStart, match=says):
        async with pooled(app, **settings):
            pass
    assert not [*tmp_path.glob("home/processes/*")]


@pytest.mark.parametrize(
    ("text", "size"), [("512", 512), ("2GiB", 2**31), ("1.5 gb", 15 * 10**8), ("256M", 2**28)]
)
def test_a_memory_limit_may_have_a_unit(text, size):
    assert load_settings({"worker_memory_max": text}).worker_memory_max == size


@pytest.mark.parametrize("kind", [each for each in get_args(Message) if each is not CallerCommand])
def test_every_message_and_its_reply_has_a_form_on_the_wire(kind):
    assert wire.MESSAGES[kind.__name__] is kind
    assert wire._codec(kind) is not wire._PLAIN
    assert wire._reply(kind)


async def test_an_app_that_opens_workers_as_it_is_imported_does_not_multiply():
    Path("eager.py").write_text(
        "import asyncio, tenure\n"
        "async def agent(turn):\n"
        "    async with tenure.open('tests.workers.app:AGENTS', workers=1, home='inner'): ...\n"
        "asyncio.run(agent(None))\n"
    )
    with pytest.raises(tenure.CannotStart, match="__main__"):
        async with pooled("eager:agent"):
            pass
