"""Threads that a turn asks of asyncio and anyio come from its own share, behind its fence."""

import asyncio
import contextvars
import functools
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import tenure
from tenure.bridge import to_host_thread
from tenure.turn import jobs
from tests.replay.running import LOOPS
from tests.support.sessions import logged, output, output_of, question
from tests.support.waiting import DEADLINE, eventually


def in_executor(fn, *args):
    return asyncio.get_running_loop().run_in_executor(None, fn, *args)


def abandoning(fn, *args):
    return anyio.to_thread.run_sync(fn, *args, abandon_on_cancel=True)


every_way = pytest.mark.parametrize("offload", [asyncio.to_thread, in_executor, abandoning])


def on_each_loop(test):
    @functools.wraps(test)
    def run(loop, **fixtures):
        with asyncio.Runner(loop_factory=LOOPS[loop]) as runner:
            runner.run(asyncio.wait_for(test(**fixtures), DEADLINE))

    signature = inspect.signature(test)
    loop = inspect.Parameter("loop", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    run.__signature__ = signature.replace(parameters=[loop, *signature.parameters.values()])
    del run.__wrapped__
    return pytest.mark.parametrize("loop", LOOPS)(run)


def thread_name():
    return threading.current_thread().name


async def leave_hanging(offload, hang, count):
    calls = [asyncio.ensure_future(offload(hang, n)) for n in range(count)]
    await eventually(lambda: len(hang.began) == min(count, jobs.SESSION_THREADS_MAX))
    for call in calls:
        call.cancel()
    await asyncio.wait(calls)


@every_way
@on_each_loop
async def test_hung_threads_hold_up_only_their_own_session(home, hang, offload, monkeypatch):
    monkeypatch.setattr(jobs, "SESSION_THREADS_MAX", 45)

    async def agent(turn):
        if turn.text == "hang":
            return await leave_hanging(offload, hang, 50)
        return await offload(str, "read")

    await asyncio.to_thread(str)  # The loop now has a default executor, of its own making.
    async with tenure.open(agent, home=home) as runtime:
        await output_of(runtime.session("bad"), "hang")
        await runtime.session("bad").send("read", input_id="m")
        assert await output_of(runtime.session("other")) == "read"
        assert await offload(str, "outside") == "outside"
        hang.let_go()
        assert await output(runtime.session("bad"), "m") == "read"
    assert len(hang.began) == 45


@every_way
@on_each_loop
async def test_errors_and_context_are_as_outside_a_turn(home, offload, few_threads):
    name = contextvars.ContextVar("name", default="unset")

    def fail():
        raise KeyError(name.get())

    async def observe():
        name.set("set")
        seen = []
        for _ in range(3):  # Each gives its thread back.
            with pytest.raises(KeyError) as caught:
                await offload(fail)
            seen += caught.value.args
        return seen

    async def agent(turn):
        return await observe()

    async with tenure.open(agent, home=home) as runtime:
        assert await output_of(runtime.session("s")) == await observe()


@every_way
@on_each_loop
async def test_threads_that_fill_a_share_can_wait_for_further_threads(home, offload, few_threads):
    async def agent(turn):
        loop, both = asyncio.get_running_loop(), threading.Barrier(2)
        step = functools.partial(turn.step, "inner", str)

        def outer(number):
            both.wait(DEADLINE)
            return asyncio.run_coroutine_threadsafe(step(number), loop).result(DEADLINE)

        return await asyncio.gather(*(offload(outer, n) for n in range(2)))

    async with tenure.open(agent, home=home) as runtime:
        assert await output_of(runtime.session("s")) == ["0", "1"]


@on_each_loop
async def test_a_thread_of_anyio_reaches_the_loop_and_sees_its_cancel(home, few_threads):
    async def agent(turn):
        seen, both = [], threading.Barrier(2)

        def work(scope):
            both.wait(DEADLINE)
            seen.append(anyio.from_thread.run(anyio.to_thread.run_sync, str, "nested"))
            anyio.from_thread.run_sync(scope.cancel)
            with pytest.raises(asyncio.CancelledError):
                anyio.from_thread.check_cancelled()
            seen.append("waited for")

        async def call():
            with anyio.CancelScope() as scope:
                await anyio.to_thread.run_sync(work, scope)

        await asyncio.gather(call(), call())
        return sorted(seen)

    async with tenure.open(agent, home=home) as runtime:
        assert await output_of(runtime.session("s")) == ["nested"] * 2 + ["waited for"] * 2


@on_each_loop
async def test_explicit_pools_and_the_hosts_work_need_no_share(home, hang, few_threads):
    async def agent(turn):
        await leave_hanging(asyncio.to_thread, hang, 2)
        limiter = anyio.CapacityLimiter(1)
        with ThreadPoolExecutor(1, "mine") as mine:
            return [
                await asyncio.get_running_loop().run_in_executor(mine, thread_name),
                await anyio.to_thread.run_sync(lambda: limiter.borrowed_tokens, limiter=limiter),
                await to_host_thread(str, "host"),
            ]

    async with tenure.open(agent, home=home) as runtime:
        assert await output_of(runtime.session("s")) == ["mine_0", 1, "host"]
        assert await asyncio.to_thread(thread_name) != "tenure-agent"


@pytest.mark.parametrize("set_late", [False, True])
@on_each_loop
async def test_a_default_executor_that_the_program_set_is_used(home, set_late):
    async def agent(turn):
        with pytest.raises(ZeroDivisionError):
            await asyncio.to_thread(divmod, 1, 0)
        return await asyncio.to_thread(thread_name)

    async with tenure.open(agent, home=home) as runtime:
        if set_late:
            assert await output_of(runtime.session("s")) == "tenure-agent"
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        assert await output_of(runtime.session("s")) == await asyncio.to_thread(thread_name)


@pytest.mark.parametrize(("size", "borrowed"), [(1, 1), (100, 0)])
@on_each_loop
async def test_anyios_default_limiter_holds_if_it_was_lowered(home, size, borrowed):
    limiter = anyio.to_thread.current_default_thread_limiter()
    limiter.total_tokens = size

    async def agent(turn):
        return await anyio.to_thread.run_sync(lambda: limiter.borrowed_tokens)

    async with tenure.open(agent, home=home) as runtime:
        assert await output_of(runtime.session("s")) == borrowed


@pytest.mark.parametrize("offload", [asyncio.to_thread, anyio.to_thread.run_sync])
@pytest.mark.parametrize("in_effect", [False, True])
@on_each_loop
async def test_a_waiting_function_that_no_cancel_reaches_stops_at_the_fence(
    home, world, hang, few_threads, offload, in_effect
):
    calls = []

    async def pay():
        calls.append(asyncio.ensure_future(offload(world.write, "paid")))
        await asyncio.shield(calls[0])

    async def agent(turn):
        await leave_hanging(asyncio.to_thread, hang, 2)
        await (turn.effect("pay", pay) if in_effect else pay())

    async with tenure.open(agent, home=home, cancel_timeout=0.05) as runtime:
        session = runtime.session("s")
        await session.send("go", input_id="m")
        await eventually(lambda: calls)
        await session.interrupt()
        assert (await session.result("m")).outcome == "cancelled"
        if in_effect:
            await session.resolve((await question(session)).id, "fail")
        hang.let_go()
        await asyncio.wait(calls)
    assert calls[0].cancelled()
    assert world.lines() == []


@on_each_loop
async def test_the_fence_is_checked_in_the_thread_itself(home, world, hang, slow_start):
    calls = []

    async def agent(turn):
        calls.append(in_executor(world.write, "paid"))
        await asyncio.Event().wait()

    async with tenure.open(agent, home=home) as runtime:
        session = runtime.session("s")
        await session.send("go", input_id="m")
        await eventually(lambda: hang.began)
        await session.interrupt()
        await session.result("m")
        hang.let_go()
        await asyncio.wait(calls)
    assert world.lines() == []


@on_each_loop
async def test_work_that_a_finished_turn_left_behind_is_done_before_the_runtime_closes(
    home, world, hang, slow_start
):
    async def agent(turn):
        in_executor(world.write, turn.text)

    async with tenure.open(agent, home=home, cancel_timeout=DEADLINE) as runtime:
        await output_of(runtime.session("s"), "first")
        await output_of(runtime.session("s"), "second")
        asyncio.get_running_loop().call_later(0.2, hang.let_go)
    assert sorted(world.lines()) == ["first", "second"]


@every_way
@on_each_loop
async def test_fenced_code_still_closes_what_it_opened(home, world, offload):
    async def agent(turn):
        try:
            await turn.approve("go on")
        finally:
            await offload(world.write, "closed")

    async with tenure.open(agent, home=home, max_waiting=0) as runtime:
        await runtime.session("s").send("go")
        await logged(runtime.session("s"), "turn.suspended")
        assert await eventually(world.lines) == ["closed"]


@every_way
@on_each_loop
async def test_an_effect_gets_its_threads_while_the_runtime_stops(home, world, offload):
    fenced = asyncio.Event()

    async def pay():
        world.count("began")
        await fenced.wait()
        await offload(world.write, "paid")

    async def agent(turn):
        try:
            await turn.effect("pay", pay)
        finally:
            fenced.set()

    async with tenure.open(agent, home=home) as runtime:
        await runtime.session("s").send("go")
        await world.reached("began")
    assert world.lines() == ["paid"]
