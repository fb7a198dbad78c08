"""Agents that misbehave in every way that a worker must contain. Each says where it ran."""

import asyncio
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager

import tenure
from tests.support.world import World

AGENTS = {}
_kept = []


def agent(fn):
    async def served(turn):
        return await fn(turn, World(turn.metadata["world"]))

    AGENTS[fn.__name__] = served
    return fn


@agent
async def where(turn, world):
    return os.getpid()


@agent
async def two_steps(turn, world):
    """Its first step waits at the gate that its input names."""

    async def first():
        world.write(os.getpid(), f"first of {turn.text}")
        await world.wait(turn.text)
        return os.getpid()

    return [await turn.step("first", first), await turn.step("second", os.getpid)]


@agent
async def pays(turn, world):
    """An effect that waits at a gate before it lands, with a child in a session of its own."""

    async def pay():
        sleeper = [sys.executable, "-S", "-c", "import time; time.sleep(170)"]
        child = subprocess.Popen(sleeper, start_new_session=True, env={})
        world.write([os.getpid(), child.pid], f"processes of {turn.text}")
        await world.wait(turn.text)
        return world.write(turn.text)

    def reconcile(action_id):
        return tenure.Done(turn.text) if turn.text in world.lines() else tenure.NotDone

    await turn.step("before", world.count, f"steps of {turn.text}")
    await turn.effect("pay", pay, reconcile=reconcile if turn.text.startswith("known") else None)
    return await turn.step("after", os.getpid)


@agent
async def pays_at_once(turn, world):
    world.write(os.getpid(), "workers")
    return await turn.effect("pay", world.write, "paid")


@agent
async def segfaults(turn, world):
    world.write(os.getpid(), "crashes")
    await world.wait("crash")
    os.kill(os.getpid(), signal.SIGSEGV)


def hold_the_loop_until(began, turn):
    """From the start of the next thread, so that no timeout can call its function off first."""
    threads = turn._attempt.env.threads
    usual = threads.submit

    def submit(*job):
        threads.submit = usual
        usual(*job)
        began.wait()

    threads.submit = submit


@agent
async def hangs(turn, world):
    began = threading.Event()

    def forever():
        world.write(os.getpid(), "hung")
        began.set()
        while True:
            time.sleep(0.01)

    async def on_the_loop():
        forever()

    if turn.text == "step":
        await turn.step("hang", forever)
    elif turn.text == "to_thread":
        await turn.step("hang", asyncio.to_thread, forever, key=1)
    elif turn.text == "effect":
        await turn.effect("hang", forever)
    elif turn.text == "timeout":
        hold_the_loop_until(began, turn)
        await turn.step("hang", forever, timeout=0.05)
    elif turn.text == "loop":
        await turn.step("hang", on_the_loop)
    return os.getpid()


@agent
async def holds_the_gil_once(turn, world):
    def hold_the_gil():
        if world.count("tries") == 1:
            world.write(os.getpid(), "hung")
            ctypes.PyDLL(None).sleep(170)

    await turn.step("hold", hold_the_gil)
    return os.getpid()


@agent
async def leaks(turn, world):
    _kept.append(b"x" * 300 * 2**20)
    return os.getpid()


@agent
async def forks(turn, world):
    def in_a_pool():
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.apply_async(time.sleep, [170])
            return pool.apply(os.getppid)

    return await turn.step("pool", in_a_pool)


@agent
async def asks(turn, world):
    await turn.approve("go on")
    return os.getpid()


@agent
async def delegates(turn, world):
    turn.emit("Asking. ")
    answers = await asyncio.gather(*(turn.child("counts", number) for number in range(3)))
    turn.emit("Done.")
    return [answers, [past.output for past in await turn.history()]]


async def counts(turn):
    return turn.inputs[0] + 1


AGENTS["counts"] = counts


@asynccontextmanager
async def lifespan():
    world = World(os.getcwd())
    world.write(os.getpid(), "opened")
    yield AGENTS
    world.write(os.getpid(), "closed")
