"""Many sessions: running, stored, waiting, recovering, and more than there is room for."""

import asyncio
import os
import signal
import statistics
import threading
import time
from collections import Counter

import apsw

import tenure
from benchmarks import compare
from benchmarks.harness import Benchmark, Case, Figures, Target
from benchmarks.harness.gauges import disk_mb, memory_mb, p95, peak_memory_mb, timed
from benchmarks.harness.load import admit, ask, echo, for_each, one_step, output, rendezvous
from benchmarks.harness.stores import copy_session
from benchmarks.harness.worker import in_new_process, until_killed
from tenure.api.service import Caller
from tenure.host.host import Host
from tenure.host.settings import load_settings


async def running(turns: int) -> Figures:
    """Ten senders start the turns, whose steps all end together, 1 s after the last one began.

    Throughout, one more session is sent an input every 10 ms or so, to time its receipts.
    """
    meet, receipts = rendezvous(turns), list[float]()

    async def think() -> None:
        await meet()
        await asyncio.sleep(1)

    async def agent(turn: tenure.Turn) -> None:
        if turn.text == "think":
            await turn.step("think", think)

    async def probe(session: tenure.Session) -> None:
        while True:
            with timed(receipts):
                input_id = await admit(session, "probe")
            await output(session, input_id)
            await asyncio.sleep(0.01)

    async with tenure.open(agent, max_active=turns + 1) as runtime, asyncio.TaskGroup() as group:
        started, prober = time.perf_counter(), group.create_task(probe(runtime.session("probe")))
        await for_each(turns, lambda n: admit(runtime.session(n), "think", input_id=n), at_once=10)
        await for_each(turns, lambda n: output(runtime.session(n), n))
        elapsed = time.perf_counter() - started
        prober.cancel()
    return {
        "peak MB": peak_memory_mb(),
        "receipt p95 ms": p95(receipts),
        "slowest receipt ms": max(receipts),
        "s for all": elapsed,
    }


async def stored(sessions: int) -> Figures:
    """Filling is slow, so this one measurement has both homes, and starts on each in turn."""
    for home in ("full", "empty"):
        async with tenure.open(echo, home=home) as runtime:
            await ask(runtime.session("model"), "hello")
    copy_session("model", sessions, home="full")

    starts, memory = ({"full": list[float](), "empty": list[float]()} for _ in range(2))
    for _ in range(7):
        for home in starts:
            starts[home].append(compare.time_to_first_result("tenure", home=home))
            memory[home].append(in_new_process(idle_memory, home=home)["MB"])
    start, empty_start = map(statistics.median, starts.values())
    idle, empty_idle = map(statistics.median, memory.values())
    return {
        "start ms": start,
        "start / empty": start / empty_start,
        "idle MB": idle,
        "idle MB / empty": idle / empty_idle,
        "MB on disk": disk_mb("full"),
    }


async def idle_memory(home: str) -> Figures:
    async with tenure.open(echo, home=home):
        await asyncio.sleep(0.2)
        return {"MB": memory_mb()}


async def approvals(count: int) -> Figures:
    """Really runs every turn up to its approval, then watches the same process at rest."""

    async def agent(turn: tenure.Turn) -> bool:
        return bool(await turn.approve("refund", preview=turn.text, timeout=86_400))

    async with tenure.open(agent) as runtime:
        await for_each(count, lambda n: admit(runtime.session(n), "refund", input_id=n))
        for _ in range(60):  # Past `idle_timeout`, whoever is still there has stayed for good.
            if not (actors := _session_actors(await runtime.tree())):
                break
            await asyncio.sleep(1)
        started, cpu = time.perf_counter(), time.process_time()
        await asyncio.sleep(3)
        figures = {
            "idle CPU %": 100 * (time.process_time() - cpu) / (time.perf_counter() - started),
            "session actors": actors,
            "threads": threading.active_count(),
            "MB": memory_mb(),
        }
        pending = await runtime.pending()
        assert len(pending) == count
        session, timings = runtime.session(pending[0].session_id), list[float]()
        with timed(timings):
            await session.approve(pending[0].id)
            assert await output(session, pending[0].session_id)
    return figures | {"approval to result ms": timings[0]}


def _session_actors(node: tenure.Node) -> int:
    return node.path.startswith("/sessions/default/") + sum(map(_session_actors, node.children))


async def die_with(turns: int) -> None:
    meet = rendezvous(turns)

    async def work() -> None:
        await meet()
        os.kill(os.getpid(), signal.SIGKILL)

    async with tenure.open(one_step(work), max_active=turns) as runtime:
        await for_each(turns, lambda n: ask(runtime.session(n), "go", input_id=n), at_once=turns)


async def restart(turns: int) -> Figures:
    """After kill -9 with every turn inside a step."""
    until_killed(die_with, turns=turns)
    started = time.perf_counter()
    async with tenure.open(one_step(lambda: asyncio.sleep(0))) as runtime:
        ready = time.perf_counter() - started
        await for_each(turns, lambda n: output(runtime.session(n), n))
        return {"s to ready": ready, "s to finish all": time.perf_counter() - started}


async def overload(seconds: int) -> Figures:
    """One tenant opens 1,000 sessions a second on a host with room for 100 turns of 1 s.

    The limits are a tenth of the defaults or so, for the host to reach a steady state in seconds.
    Memory leaves out SQLite's page cache, which fills with the store to a fixed 32 MB.
    """
    limits = load_settings({"max_active": 100, "backlog_max": 1000, "idle_timeout": 1})
    answers, memory, waits = Counter[str](), list[float](), list[float]()

    async def send(session: tenure.Session) -> None:
        receipt = await session.send("work")
        if receipt.status != "rejected":
            answers["admitted"] += 1
        elif receipt.code == "RATE_LIMITED" and receipt.retry_after_ms and receipt.suggestion:
            answers["refused"] += 1
        else:
            answers["unclear"] += 1

    async def visit(session: tenure.Session) -> None:
        with timed(waits):
            await ask(session, "work")

    agents = {"default": one_step(lambda: asyncio.sleep(1))}
    async with Host(agents, limits) as host, asyncio.TaskGroup() as group:
        loud, quiet = host.runtime(Caller(tenant="loud")), host.runtime(Caller(tenant="quiet"))
        started = time.perf_counter()
        for tick in range(seconds * 100):  # By the clock, whether or not answers keep up.
            await asyncio.sleep(started + tick / 100 - time.perf_counter())
            for _ in range(10):
                group.create_task(send(loud.session()))
            if tick % 50 == 0:
                group.create_task(visit(quiet.session()))
                memory.append(memory_mb() - apsw.memory_used() / 1e6)
    return {
        "refused %": 100 * answers["refused"] / answers.total(),
        "unclear refusals": answers["unclear"],
        "MB at end": memory[-1],
        "MB at end / halfway": memory[-1] / memory[len(memory) // 2],
        "quiet tenant's slowest turn s": max(waits) / 1000,
    }


BENCHMARKS = [
    Benchmark(
        "running",
        "10,000 turns running at once",
        [Case("Tenure", running, turns=10_000)],
        [Target("peak MB", at_most=500), Target("receipt p95 ms", at_most=15)],
        rounds=1,
    ),
    Benchmark(
        "stored",
        "1,000,000 stored sessions, against an empty store",
        [Case("Tenure", stored, sessions=1_000_000)],
        [Target("start / empty", at_most=1.1), Target("idle MB / empty", at_most=1.1)],
        rounds=1,
        timeout=900,
        default=False,
    ),
    Benchmark(
        "approvals",
        "100,000 waiting approvals",
        [Case("Tenure", approvals, count=100_000)],
        [Target("idle CPU %", at_most=1), Target("session actors", at_most=0)],
        rounds=1,
        timeout=900,
        default=False,
    ),
    Benchmark(
        "restart",
        "Restart with 1,000 unfinished turns",
        [Case("Tenure", restart, turns=1000)],
        [Target("s to ready", at_most=3)],
    ),
    Benchmark(
        "overload",
        "Ten times capacity",
        [Case("Tenure", overload, seconds=30)],
        [
            Target("unclear refusals", at_most=0),
            Target("MB at end / halfway", at_most=1.1),
            # Its own second, and at most one more for a slot to come free.
            Target("quiet tenant's slowest turn s", at_most=2.1),
        ],
        rounds=1,
    ),
]
