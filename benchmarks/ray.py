"""The Ray backend, on a private cluster in a network namespace that has loopback alone."""

import asyncio
import contextlib
import json
import subprocess
import time
from collections.abc import AsyncIterator
from statistics import median
from typing import Any

import psutil

import tenure
from benchmarks.harness import Benchmark, Case, Figures, Target
from benchmarks.harness.gauges import cpu_seconds, p95, timed
from benchmarks.harness.servers import postgres
from benchmarks.harness.worker import OUTPUT, command_for
from tenure.supervision.supervisor import walk
from tests.support.isolation import isolated, require_isolation

BURN_SECONDS = 0.02


async def burn(turn: tenure.Turn) -> None:
    until = time.thread_time() + BURN_SECONDS
    while time.thread_time() < until:
        sum(range(1000))


async def echo(turn: tenure.Turn) -> str:
    return turn.text


def in_namespace(measure: str, **arguments: Any) -> Figures:
    subprocess.run(isolated(*command_for(Case("", globals()[measure], **arguments))), check=True)
    figures: Figures = json.loads(OUTPUT.read_text())
    return figures


@contextlib.asynccontextmanager
async def opened(agent: Any, shards: int, **settings: Any) -> AsyncIterator[tenure.Runtime]:
    """With no shards, the agent runs in this process, on the same kind of store."""
    require_isolation()
    settings |= {"backend": "ray", "ray_shards": shards} if shards else {}
    with postgres() as url:
        async with tenure.open(agent, store=url, **settings) as runtime:
            yield runtime


async def turns(runtime: tenure.Runtime, id: str, count: int = 1) -> None:
    session = runtime.session(id)
    for _ in range(count):
        result = await session.result((await session.send("Hello")).input_id)
        assert result.outcome == "succeeded"


async def burning(shards: int, sessions: int = 200, seconds: float = 20) -> Figures:
    """Counts the turns that end within a stretch of time, all through which each shard has work."""
    count = 0

    async def converse(id: str) -> None:
        nonlocal count
        while True:
            await turns(runtime, id)
            count += 1

    async with opened(burn, shards) as runtime:
        await asyncio.gather(*(turns(runtime, f"s{n}") for n in range(sessions)))
        async with asyncio.TaskGroup() as group:
            callers = [group.create_task(converse(f"s{n}")) for n in range(sessions)]
            await asyncio.sleep(seconds / 4)
            count, began, spent = 0, time.perf_counter(), cpu_seconds()
            await asyncio.sleep(seconds)
            ended, elapsed, spent = count, time.perf_counter() - began, cpu_seconds() - spent
            for caller in callers:
                caller.cancel()
    return {"turns a second": ended / elapsed, "CPU ms a turn": 1000 * spent / ended}


async def latency(shards: int) -> Figures:
    """From the send to the result, one turn at a time."""
    timings: list[float] = []
    async with opened(echo, shards) as runtime:
        await turns(runtime, "s", 20)
        for _ in range(300):
            with timed(timings):
                await turns(runtime, "s")
    return {"median ms": median(timings), "p95 ms": p95(timings)}


async def crowd(shards: int, sessions: int = 10_000, callers: int = 200) -> Figures:
    """Each session has one turn, and then stays in its shard's memory."""

    async def call(first: int) -> None:
        for number in range(first, sessions, callers):
            await turns(runtime, f"s{number}")

    async with opened(echo, shards, idle_timeout=3600) as runtime:
        before, began = use_by_part(), time.perf_counter()
        await asyncio.gather(*map(call, range(callers)))
        seconds, after = time.perf_counter() - began, use_by_part()
        assert sum("state" in node.detail for node in walk(await runtime.tree())) == sessions
    grown = after["shards"][0] - before["shards"][0]
    figures = {"KB a session": grown * 1000 / sessions, "turns a second": sessions / seconds}
    figures |= {f"{part} MB": mb for part, (mb, _) in after.items()}
    for part, (_, spent) in after.items():
        figures[f"{part} CPU ms a turn"] = (spent - before[part][1]) * 1000 / sessions
    return figures


def use_by_part() -> dict[str, list[float]]:
    """Memory in MB, with shared pages divided among their users, and processor seconds."""
    parts = {part: [0.0, 0.0] for part in ("shards", "gateway", "Ray", "PostgreSQL")}
    me = psutil.Process()
    for process in [me, *me.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            command = " ".join(process.cmdline())
            if process == me or "adapters.ray.driver" in command:
                part = parts["gateway"]
            elif command.startswith("ray::Shard"):
                part = parts["shards"]
            else:
                part = parts["PostgreSQL" if process.name() == "postgres" else "Ray"]
            with contextlib.suppress(psutil.AccessDenied):
                part[0] += process.memory_full_info().pss / 1e6
            part[1] += sum(process.cpu_times()[:2])
    return parts


def case(label: str, measure: Any, shards: int) -> Case:
    return Case(label, in_namespace, measure=measure.__name__, shards=shards)


BENCHMARKS = [
    Benchmark(
        "shards",
        "An agent that burns 20 ms of CPU a turn, on Ray",
        [case("two shards", burning, 2), case("one shard", burning, 1)],
        [Target("turns a second", at_least=1.6, relative=True)],
        default=False,
    ),
    Benchmark(
        "latency",
        "One turn alone on PostgreSQL, with and without Ray",
        [case("through a shard", latency, 1), case("in the caller's process", latency, 0)],
        default=False,
    ),
    Benchmark(
        "memory",
        "10,000 sessions in the memory of two Ray shards",
        [case("two shards", crowd, 2)],
        rounds=1,
        timeout=900,
        default=False,
    ),
]
