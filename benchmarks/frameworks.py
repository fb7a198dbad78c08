"""Workload R: what Tenure costs under a framework, as a conversation grows."""

import importlib
import statistics
import time
from typing import Any

import tenure
from benchmarks.harness import Benchmark, Case, Figures, Target
from benchmarks.harness.load import admit, ask
from benchmarks.scripted import QUESTION, Script

_FRAMEWORKS = ("pydantic_ai", "openai_agents", "langgraph")
_REACH = {10: 1.5, 100: 1.25, 300: 1.25}
_SAMPLES = 9
_WARM_UP = 2


async def seed(framework: Any, turns: int) -> list[Any]:
    """Gives both sides a past, and returns the framework's. No turn reads those before it."""
    script, history = Script(chunks=1), []
    async with tenure.open(framework.tenure_agent(script, last_turns=0)) as runtime:
        for _ in range(turns):
            await ask(runtime.session("chat"), QUESTION)
            history += await framework.alone(script, [], QUESTION)
    return history


async def compare(framework: Any, history: list[Any]) -> Figures:
    """The CPU time of all threads, for turns that alternate between Tenure and the framework."""
    script, durable, alone = Script(), list[float](), list[float]()
    async with tenure.open(framework.tenure_agent(script)) as runtime:
        session = runtime.session("chat")
        for _ in range(_WARM_UP + _SAMPLES):
            began = time.process_time()
            deltas = session.stream(await admit(session, QUESTION))
            answer = "".join([delta async for delta in deltas])
            between = time.process_time()
            history = await framework.alone(script, history, QUESTION)
            durable.append(between - began)
            alone.append(time.process_time() - between)
            assert len(answer.split()) == script.chunks, answer
    ours, theirs = (statistics.median(each[_WARM_UP:]) * 1000 for each in (durable, alone))
    return {
        "Tenure / alone": ours / theirs,
        "Tenure CPU ms": ours,
        "alone CPU ms": theirs,
        # A median leaves out the garbage collector's full passes.
        "Tenure / alone, of the means": sum(durable[_WARM_UP:]) / sum(alone[_WARM_UP:]),
    }


async def cpu(framework: str, turn: int) -> Figures:
    """The median of the turns around this one."""
    module = importlib.import_module(f"benchmarks.scripted.{framework}")
    return await compare(module, await seed(module, turn - 1 - _WARM_UP - _SAMPLES // 2))


BENCHMARKS = [
    Benchmark(
        f"{framework}_{turn}",
        f"Workload R in {framework}, at turn {turn}",
        [Case("Tenure", cpu, framework=framework, turn=turn)],
        [Target("Tenure / alone", at_most=ratio)],
    )
    for framework in _FRAMEWORKS
    for turn, ratio in _REACH.items()
]
