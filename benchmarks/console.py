"""The console: how soon it answers on a full host, and what an open one costs a busy host."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

import tenure
from benchmarks.harness import Benchmark, Case, Figures, Target
from benchmarks.harness.gauges import p95, timed
from benchmarks.harness.load import admit, ask, echo, for_each, one_step
from benchmarks.harness.stores import copy_session
from benchmarks.harness.worker import in_new_process
from tenure.host.endpoint import ANY_LOCAL_PORT, find_endpoint
from tenure.host.settings import load_settings

_LOOKS = 40
_TREE_LIMIT, _PAGE = 48, 51  # What the page asks for.
_SENDERS = 100
_WARM_UP_SECONDS = 2


async def answers(live: int, stored: int) -> Figures:
    """Every live session is inside a step. Another process calls, over a WebSocket."""
    async with tenure.open(echo) as runtime:
        await ask(runtime.session("model"), "hello")
    copy_session("model", stored)

    end, inside = asyncio.Event(), asyncio.Semaphore(0)

    async def work() -> None:
        inside.release()
        await end.wait()

    async with tenure.open(one_step(work), listen=ANY_LOCAL_PORT, max_active=live) as runtime:
        await for_each(live, lambda n: admit(runtime.session(n), "work"))
        for _ in range(live):
            await inside.acquire()
        figures = await asyncio.to_thread(in_new_process, look, live=live, stored=stored)
        end.set()
    return figures


async def look(live: int, stored: int) -> Figures:
    middle = f"copy-{stored // 2:07}"
    async with tenure.connect() as runtime:
        calls = {
            "tree": lambda: runtime.tree(limit=_TREE_LIMIT),
            "list": lambda: runtime.sessions(after=middle, limit=_PAGE),
            "list by a rare state": lambda: runtime.sessions(state="FAILED", limit=_PAGE),
            "diagnostics": runtime.diagnostics,
            "whole tree, for a filter": runtime.tree,
        }
        assert len(await calls["list"]()) == _PAGE
        assert len(await runtime.sessions(state="RUNNING")) == live
        timings = {name: list[float]() for name in calls}
        for _ in range(_LOOKS):
            for name, call in calls.items():
                with timed(timings[name]):
                    await call()
    return {f"{name} p95 ms": p95(each) for name, each in timings.items()}


async def throughput(view: str | None, seconds: float) -> Figures:
    """The host's own processor time is given too, since the browser shares this machine."""
    turns, going = 0, True

    async def keep_asking(id: str) -> None:
        nonlocal turns
        while going:
            await ask(runtime.session(id), "hello")
            turns += 1

    async with tenure.open(echo, listen=ANY_LOCAL_PORT) as runtime, _watching(view):
        load = asyncio.create_task(for_each(_SENDERS, keep_asking, _SENDERS))
        await asyncio.sleep(_WARM_UP_SECONDS)
        before, started, cpu = turns, time.perf_counter(), time.process_time()
        await asyncio.sleep(seconds)
        done, elapsed, cpu = (
            turns - before,
            time.perf_counter() - started,
            time.process_time() - cpu,
        )
        going = False
        await load
    return {"turns/s": done / elapsed, "host's CPU ms a turn": 1000 * cpu / done}


@contextlib.asynccontextmanager
async def _watching(view: str | None) -> AsyncIterator[None]:
    """Real Chromium, signed in to the host in this directory, with `view` open."""
    if view is None:
        yield
        return
    from tests.support.browser import chromium

    endpoint = find_endpoint(load_settings({}).home)
    assert endpoint
    async with chromium() as browser:
        page = await browser.new_page()
        await page.goto(f"{endpoint.url}/#/{view}")
        await page.get_by_label("Token").fill(endpoint.token)
        await page.keyboard.press("Enter")
        await page.get_by_text("Live", exact=True).wait_for()
        yield
        await page.get_by_title("/sessions/default/").first.wait_for()


BENCHMARKS = [
    Benchmark(
        "answers",
        "The console's calls, with 10,000 live and 1,000,000 stored sessions",
        [Case("Tenure", answers, live=10_000, stored=1_000_000)],
        [
            Target(f"{name} p95 ms", at_most=200)
            for name in ("tree", "list", "list by a rare state")
        ],
        rounds=1,
        timeout=900,
        default=False,
    ),
    Benchmark(
        "cost",
        "Throughput with the live tree open in Chromium",
        [
            Case("open", throughput, view="tree", seconds=10),
            Case("closed", throughput, view=None, seconds=10),
        ],
        [Target("turns/s", at_least=0.95, relative=True)],
        rounds=5,
    ),
]
