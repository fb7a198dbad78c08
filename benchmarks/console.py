"""The console: how soon it answers on a full host, and what an open one costs a busy host."""

import asyncio
import time
from statistics import mean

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
_WARM_UP_SECONDS = 1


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


async def throughput(spells: int, seconds: float) -> Figures:
    """Short spells with and without the page alternate, so that noise hits both alike."""
    from tests.support.browser import chromium

    turns, going = 0, True

    async def keep_asking(id: str) -> None:
        nonlocal turns
        while going:
            await ask(runtime.session(id), "hello")
            turns += 1

    async def rate() -> float:
        await asyncio.sleep(_WARM_UP_SECONDS)
        before, started = turns, time.perf_counter()
        await asyncio.sleep(seconds)
        return (turns - before) / (time.perf_counter() - started)

    opened, closed = list[float](), list[float]()
    async with tenure.open(echo, listen=ANY_LOCAL_PORT) as runtime, chromium() as browser:
        endpoint, page = find_endpoint(load_settings({}).home), await browser.new_page()
        assert endpoint
        await page.goto(endpoint.url)
        await page.get_by_label("Token").fill(endpoint.token)
        await page.keyboard.press("Enter")
        await page.get_by_text("Live", exact=True).wait_for()
        load = asyncio.create_task(for_each(_SENDERS, keep_asking, _SENDERS))
        for _ in range(spells):
            await page.goto("about:blank")
            closed.append(await rate())
            await page.goto(f"{endpoint.url}/#/tree")
            await page.get_by_title("/sessions/default/").first.wait_for()
            opened.append(await rate())
        going = False
        await load
    return {
        "turns/s, open": mean(opened),
        "turns/s, closed": mean(closed),
        "open / closed": mean(opened) / mean(closed),
    }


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
        [Case("Tenure", throughput, spells=10, seconds=3)],
        [Target("open / closed", at_least=0.95)],
    ),
]
