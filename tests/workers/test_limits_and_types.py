"""Shared limits and input types, when the agents' code is not in the host's process."""

import os
import signal
from pathlib import Path

from tenure.actors.shares import Shares
from tests.support.sessions import logged, outcome_of, output, output_of, path_of, question
from tests.support.waiting import eventually
from tests.workers.support import is_gone, pooled, serving

LIMITED = """
import os
from tests.support.world import World

async def call(name):
    World(".").write([name, os.getpid()])
    await World(".").wait(name)

async def agent(turn):
    await getattr(turn, turn.text)("call", call, turn.session_id, limit="api")
"""

HANGS = """
import threading
from tests.workers.app import hold_the_loop_until

began = threading.Event()

def hang():
    began.set()
    threading.Event().wait()

async def agent(turn):
    if turn.text == "hang":
        hold_the_loop_until(began, turn)
        await turn.step("call", hang, limit="api", timeout=0.2)
    return await turn.step("call", str, limit="api")
"""

NESTS = """
async def agent(turn):
    async def call():
        return await turn.step("inner", str, "done", limit=turn.input[1])

    return await turn.step("outer", call, limit=turn.input[0])
"""

TYPED = """
import pydantic, tenure

class Order(pydantic.BaseModel):
    {field}: int

async def agent(turn: tenure.Turn{parameter}):
    return repr(turn.input)
"""


async def test_a_dead_workers_shares_come_back_and_its_waiting_turns_keep_their_places(world):
    Path("limited.py").write_text(LIMITED)
    async with pooled("limited.py:agent", limits={"api": {"concurrency": 2}}) as runtime:
        for name, kind in {"effect": "effect", "step": "step"}.items():
            await runtime.session(name).send(kind, input_id="m")
            await world.reached(name)
        for name in ("first", "second"):
            await runtime.session(name).send("step", input_id="m")
            await logged(runtime.session(name), "turn.suspended")

        os.kill(world.lines()[0][1], signal.SIGKILL)

        await eventually(lambda: len(world.lines()) == 4)
        assert {name for name, _ in world.lines()[2:]} == {"first", "second"}
        assert (await question(runtime.session("effect"))).kind == "confirmation"
        world.open_all()
        for name in ("first", "second", "step"):
            await output(runtime.session(name), "m")
        [use] = await runtime.limits()
        assert (use.in_use, use.waiting) == (0, 0)


async def test_an_effect_keeps_its_share_if_its_actor_dies_before_it_is_known_to_have_begun(
    world, monkeypatch
):
    use = Shares.use

    def hear_of_no_start(shares, sender, message, reply):
        return None if message.verb == "start" else use(shares, sender, message, reply)

    monkeypatch.setattr(Shares, "use", hear_of_no_start)
    Path("limited.py").write_text(LIMITED)
    async with pooled("limited.py:agent", limits={"api": {"concurrency": 1}}) as runtime:
        first, second = runtime.session("first"), runtime.session("second")
        await first.send("effect", input_id="m")
        await world.reached("first")
        await second.send("effect", input_id="m")
        await logged(second, "turn.suspended")
        await runtime.kill(path_of(first))
        await logged(first, "turn.suspended")
        [api] = await runtime.limits()
        assert [waiter.session_id for waiter in api.waiters] == ["second"]
        world.open_all()
        await output(first, "m")
        await output(second, "m")


async def test_the_share_of_a_thread_that_never_ends_comes_back_with_its_workers_end():
    Path("hangs.py").write_text(HANGS)
    limits = {"api": {"concurrency": 1}}
    async with pooled("hangs.py:agent", limits=limits, cancel_timeout=0.5) as runtime:
        [first] = await serving(runtime, 1)
        assert "TimeoutError" in (await outcome_of(runtime.session(), "hang")).error
        assert await output_of(runtime.session(), "next") == ""
        assert is_gone(first)


async def test_a_worker_is_told_of_limits_that_nest_in_the_wrong_order():
    Path("nests.py").write_text(NESTS)
    limits = {"web": {"concurrency": 1}, "api": {"concurrency": 1}}
    async with pooled("nests.py:agent", limits=limits) as runtime:
        assert "lists 'web' first" in (await outcome_of(runtime.session(), ["api", "web"])).error
        assert await output_of(runtime.session(), ["web", "api"]) == "done"


async def test_content_is_checked_by_the_type_that_the_last_reload_gave():
    app = Path("typed.py")
    app.write_text(TYPED.format(field="id", parameter=""))
    async with pooled("typed.py:agent") as runtime:
        session = runtime.session()
        assert await output_of(session, "text") == "'text'"
        for field, other in (("id", "number"), ("number", "id")):
            app.write_text(TYPED.format(field=field, parameter="[Order]"))
            await runtime.reload()
            assert f"{field}: Field required" in (await session.send({other: 1})).reason
            assert await output_of(session, {field: 1}) == f"Order({field}=1)"
