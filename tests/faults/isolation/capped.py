"""Loads that a host must bear under a cap on memory and CPU time.

`python -m tests.faults.isolation.capped CASE SCALE` runs one in the current folder. Each fails
if it goes wrong, and prints the megabytes by which the process grew at its peak.
"""

import asyncio
import dataclasses
import gc
import inspect
import resource
import socket
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pydantic

import tenure
from tenure.api.service import Caller
from tenure.host.host import host_of
from tests.protocol.wire import request
from tests.support.sessions import logged, outcome_of, output_of
from tests.support.waiting import DEADLINE, eventually

MB = 1024 * 1024
MEMORY_MAX, CPU_SECONDS_MAX = 1500 * MB, 120


class Model(pydantic.BaseModel):
    parts: list[str | bytes]


@dataclasses.dataclass
class Record:
    parts: list


async def repeated_text(scale):
    """Gigabytes as JSON, and a megabyte in memory, by every way that a value can come in."""
    count, text = 3000 * scale, "x" * MB
    texts = [text] * count

    def annotated() -> list[str]:
        return texts

    def append_each(turn):
        log = turn.state.setdefault("log", [])
        for each in texts[:3000]:
            log.append(each)

    values = [
        texts,
        tuple(texts),
        ["é" * MB] * count,
        [text + "\ud800"] * count,
        [{text: 0}] * count,
        {(number, text) for number in range(count)},
        [2**12_000] * count * 300,
        Record(texts),
        Model(parts=texts),
        Model(parts=[text.encode()] * count),
        [Model(parts=[text])] * count,
    ]
    ways = [lambda turn, value=value: turn.step("s", lambda: value) for value in values] + [
        lambda turn: texts,
        lambda turn: turn.step("s", annotated),
        lambda turn: turn.step("s", len, texts),
        lambda turn: turn.step("s", int, key=texts),
        lambda turn: turn.effect("e", len, texts),
        lambda turn: turn.effect("e", lambda: texts),
        lambda turn: turn.approve("a", preview=texts),
        lambda turn: turn.child("default", texts),
        lambda turn: turn.state.update(log=texts),
        lambda turn: turn.state.setdefault("log", []).extend(texts),
        lambda turn: turn.state.update(dict.fromkeys(map(str, range(3000)), text)),
        append_each,
        lambda turn: turn.step("s", append_each, turn),
    ]

    async def agent(turn):
        value = ways[turn.inputs[0]](turn)
        return await value if inspect.isawaitable(value) else value

    async with tenure.open(agent, home="home") as runtime:
        for number in range(len(ways)):
            result = await outcome_of(runtime.session(str(number)), number)
            assert "larger than the limit" in str(result.error), (number, result.error)
        with suppress(tenure.InvalidArgument):
            await runtime.session("s").send(texts)
            raise AssertionError("It was taken.")


async def large_state(scale):
    """Two values of 20 MB for each unit of `scale`. Up to 128 MiB they must be kept."""
    size = 20_000_000 * scale

    async def agent(turn):
        if turn.text == "write":
            turn.state["a"] = turn.state["b"] = "x" * size
        return sum(map(len, turn.state.values()))

    async with tenure.open(agent, home="home") as runtime:
        result = await outcome_of(runtime.session("s"), "write")
    async with tenure.open(agent, home="home") as runtime:
        kept = await output_of(runtime.session("s"), "read")
    if 2 * size < 128 * MB:
        assert kept == 2 * size, result.error
    else:
        assert kept == 0 and "limit of 134,217,728 bytes" in result.error


async def stalled_readers(scale):
    """Readers, half of them on sockets, that stop early in a long log. It then grows by 60 MB."""

    async def agent(turn):
        for number in range(turn.inputs[0]["steps"]):
            await turn.step("read", lambda n: f"{n:{turn.inputs[0]['size']}}", number)

    async def stall(events):
        for _ in range(12):
            await anext(events)
        return events

    def subscribe():
        client = socket.socket(socket.AF_UNIX)
        client.settimeout(DEADLINE)
        client.connect("socket")
        client.sendall(request(1, "initialize", protocolVersion="1.0") + b"\n")
        client.sendall(request(2, "session.resume", sessionId="s") + b"\n")
        heard = b""
        while b"item.completed" not in heard:
            heard += client.recv(4096)
        return client

    async with tenure.open(agent, home="home", socket="socket") as runtime:
        session = runtime.session("s")
        await output_of(session, {"steps": 200, "size": 50_000})
        readers = [await stall(way()) for way in [session.events, session.watch] * 10 * scale]
        clients = [await asyncio.to_thread(subscribe) for _ in range(20 * scale)]
        for _ in range(30):
            await output_of(session, {"steps": 2, "size": MB})
        last = (await session.snapshot()).last_seq
        assert [(await anext(readers[1])).seq for _ in range(12, last)] == [*range(13, last + 1)]
        for reader in readers:
            await reader.aclose()
        for client in clients:
            client.close()


async def small_emits(scale):
    """Two steps take turns to emit, for one listener that keeps up and one that has stalled."""
    count = 250_000 * scale

    async def agent(turn):
        async def talk(word):
            for number in range(count):
                turn.emit(f"{word}{number % 10_000:5}")
                if number % 100 == 0:
                    await asyncio.sleep(0)

        await asyncio.gather(turn.step("a", talk, "a"), turn.step("b", talk, "b"))

    async def length(stream):
        total = 0
        async for delta in stream:
            total += len(delta)
        return total

    async with tenure.open(agent, home="home") as runtime:
        session = runtime.session("s")
        await session.send("go", input_id="m")
        stalled = session.stream("m")
        first = await anext(stalled)
        assert await length(session.stream("m")) == 12 * count
        assert len(first) + await length(stalled) == 12 * count


async def passing_sessions(scale):
    """Each tenant has one session, which is deleted in the middle of its turn."""

    async def agent(turn):
        await asyncio.Event().wait()

    async def come_and_go(tenant):
        session = host_of(runtime).runtime(Caller(tenant)).session("s")
        await session.send("go")
        await logged(session, "turn.started")
        await session.delete()

    async def objects_after(tenants):
        for first in range(0, len(tenants), 50):
            await asyncio.gather(*(come_and_go(str(each)) for each in tenants[first : first + 50]))

        async def all_gone():
            [sessions] = [n for n in (await runtime.tree()).children if n.path == "/sessions"]
            return not sessions.children

        await eventually(all_gone)
        gc.collect()
        return len(gc.get_objects())

    count = 100 * scale
    async with tenure.open(agent, home="home") as runtime:
        before = await objects_after(range(200))
        left = await objects_after(range(200, 200 + count)) - before
        assert left < count / 2, f"{left} objects are left of {count} tenants."


def main(case, scale):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_MAX, MEMORY_MAX))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS_MAX, CPU_SECONDS_MAX))
    before = psutil.Process().memory_info().rss
    asyncio.run(globals()[case](int(scale)))
    print(max(0, peak() - before) // MB)


def peak():
    """`getrusage` would count what the parent held when it forked."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


if __name__ == "__main__":
    main(*sys.argv[1:])
