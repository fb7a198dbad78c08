"""The agent that the command-line tests host. An input's first word says what it does."""

import asyncio
import os
import signal
import sys
import time
from pathlib import Path

import tenure


async def agent(turn):
    verb, _, rest = turn.text.partition(" ")
    if verb in VERBS:
        return await VERBS[verb](turn, rest)
    turn.state["count"] = turn.state.get("count", 0) + 1
    return f"{turn.state['count']}: {turn.text}"


async def ask(turn, rest):
    decision = await turn.approve("refund", preview={"order": rest}, editable=True)
    return f"refunded {decision.arguments or rest}" if decision else f"refused: {decision.reason}"


def write_ledger(line) -> str:
    with open("ledger", "a") as ledger:
        print(line, file=ledger)
    return "R-1"


def write_ledger_and_die(line) -> str:
    write_ledger(line)
    os.kill(os.getpid(), signal.SIGKILL)


def write_ledger_and_doubt(line) -> str:
    write_ledger(line)
    raise tenure.Uncertain("the bank hung up")


async def write_ledger_slowly(line) -> str:
    await until_file("open")
    return write_ledger(line)


def paying_by(pay):
    async def verb(turn, rest):
        return f"paid {await turn.effect('pay', pay, rest)}"

    return verb


async def until_file(name):
    Path("waiting").touch()
    while not Path(name).exists():
        await asyncio.sleep(0.01)


async def wait(turn, rest):
    turn.emit("thinking aloud")
    await turn.step("wait", until_file, "open")
    turn.emit(", and done")
    return "thinking aloud, and done"


async def block(turn, rest):
    Path("waiting").touch()
    while not Path("open").exists():
        time.sleep(0.01)
    return "unblocked"


async def fail(turn, rest):
    if not Path("mended").exists():
        raise ValueError(f"no such order {rest}")
    return "mended"


async def noisy(turn, rest):
    print("from print")
    os.system("echo from a child")
    return f"read {sys.stdin.read()!r}"


async def delegate(turn, rest):
    return await turn.child("default", rest)


async def book(turn, rest):
    name = await turn.ask("Your name?")
    return f"{name}, {await turn.ask('How many?', type=int)}" if rest else f"Hello, {name}"


async def collect(turn, rest):
    return await turn.receive(rest)


async def same(turn, rest):
    return turn.inputs[0]


VERBS = {
    "ask": ask,
    "block": block,
    "book": book,
    "collect": collect,
    "delegate": delegate,
    "die": paying_by(write_ledger_and_die),
    "doubt": paying_by(write_ledger_and_doubt),
    "fail": fail,
    "noisy": noisy,
    "same": same,
    "slow": paying_by(write_ledger_slowly),
    "wait": wait,
}
