"""The sidecar's budgets: its start, its round trips, and a crowd of listeners."""

import asyncio
import contextlib
import http.client
import json
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection, connect

import tenure
from benchmarks.harness import Benchmark, Case, Figures, Target
from benchmarks.harness.gauges import memory_mb, p95, timed
from tenure.host.endpoint import Endpoint, find_endpoint
from tenure.protocol.channel import LineChannel

Receive = Callable[[], Awaitable[Any]]

APP = "benchmarks._sidecar_agents:AGENTS"
HOME = Path(".tenure")


@contextlib.contextmanager
def ready_sidecar(*options: str, app: str = APP) -> Iterator[Endpoint]:
    """It is ended by SIGKILL, so its unfinished turns are left for the next one to recover."""
    process = subprocess.Popen([sys.executable, "-m", "tenure", "serve", app, *options])
    try:
        while not ((endpoint := find_endpoint(HOME)) and is_ready(endpoint)):
            if process.poll() is not None:
                raise ChildProcessError("The sidecar did not start.")
            time.sleep(0.005)
        yield endpoint
    finally:
        process.kill()
        process.wait()


def is_ready(endpoint: Endpoint) -> bool:
    with contextlib.closing(http.client.HTTPConnection(urlsplit(endpoint.url).netloc)) as client:
        client.request("GET", "/readyz")
        return client.getresponse().status == 200


async def start(unfinished: int) -> Figures:
    """From the command to a 200 from /readyz, each time on a copy of the same home."""
    with ready_sidecar():
        async with tenure.connect() as runtime:
            sessions = [runtime.session(agent="linger") for _ in range(unfinished)]
            await asyncio.gather(*(session.send("wait") for session in sessions))
    HOME.rename("crashed")
    timings: list[float] = []
    for _ in range(10):
        shutil.copytree("crashed", HOME)
        with contextlib.ExitStack() as stack, timed(timings):
            stack.enter_context(ready_sidecar())
        shutil.rmtree(HOME)
    return {"p95 ms": p95(timings)}


async def round_trip(way: str) -> Figures:
    """One call at a time from the Python client: a snapshot, and a send that is committed."""
    async with contextlib.AsyncExitStack() as stack:
        if way == "websocket":
            stack.enter_context(ready_sidecar())
        runtime = await stack.enter_async_context(
            tenure.spawn(APP) if way == "stdio" else tenure.connect()
        )
        idle, busy = runtime.session("idle"), runtime.session("busy")
        await idle.create()
        reads: list[float] = []
        sends: list[float] = []
        for _ in range(1000):
            with timed(reads):
                await idle.snapshot()
            with timed(sends):
                receipt = await busy.send(1)
            await busy.result(receipt.input_id)
    return {"send p95 ms": p95(sends), "read p95 ms": p95(reads)}


def readiness() -> Figures:
    """A new connection for each request, as a probe makes."""
    timings: list[float] = []
    with ready_sidecar() as endpoint:
        for _ in range(500):
            with timed(timings):
                assert is_ready(endpoint)
    return {"p95 ms": p95(timings)}


async def listeners(stalled: bool, count: int = 1000, flood_mb: int = 200) -> Figures:
    """Each listener has a WebSocket. All follow one session, and the first a flooded one too.

    The first is on the Unix socket instead, where no unanswered ping ends a stall early.
    Without `stalled` it reads the flood, which shows what the flood itself costs.
    """
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4 * count), most))
    with ready_sidecar("--socket", "socket") as endpoint:
        at_rest = memory_mb(endpoint.pid)
        reader, writer = await asyncio.open_unix_connection("socket")
        first = LineChannel(reader, writer)
        await subscribe(first.send, first.receive, "talk", "flood")
        sockets = [await listen(endpoint) for _ in range(count - 1)]
        if stalled:
            writer.transport.pause_reading()
        readers = [asyncio.create_task(hear(socket.recv, {"talk": 20})) for socket in sockets]
        first_reader = asyncio.create_task(hear(first.receive, {"talk": 20, "flood": flood_mb * 2}))
        async with tenure.connect() as runtime:
            with ProcessPoolExecutor(1, get_context("spawn")) as elsewhere:
                receipts = await asyncio.wrap_future(elsewhere.submit(talk, 20))
            await asyncio.gather(*readers)
            before = memory_mb(endpoint.pid)
            flood = runtime.session("flood")
            for _ in range(flood_mb * 2):
                receipt = await flood.send("x" * 250_000)  # It comes in two events.
                await flood.result(receipt.input_id)
            after = memory_mb(endpoint.pid)
        writer.transport.resume_reading()
        await first_reader
    return {
        "growth in the flood MB": after - before,
        "KB a listener": (before - at_rest) * 1000 / count,
        "sidecar MB": after,
        "receipt p95 ms": p95(receipts),
    }


def talk(inputs: int) -> list[float]:
    """In a process of its own, where no listener's reading delays the receipts."""
    receipts: list[float] = []
    with tenure.sync.connect() as runtime:
        for number in range(inputs):
            with timed(receipts):
                runtime.session("talk").send(number)
    return receipts


async def listen(endpoint: Endpoint) -> ClientConnection:
    socket = await connect(
        f"ws{str(endpoint.url).removeprefix('http')}/rpc",
        additional_headers={"Authorization": f"Bearer {endpoint.token}"},
        proxy=None,
        ping_interval=None,
    )
    await subscribe(socket.send, socket.recv, "talk")
    return socket


async def subscribe(send: Callable[[bytes], Awaitable[None]], receive: Receive, *ids: str) -> None:
    calls = [("initialize", {"protocolVersion": "1.0"})]
    calls += [("session.resume", {"sessionId": id}) for id in ids]
    for method, params in calls:
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        await send(json.dumps(request).encode())
        assert "result" in json.loads(await receive())


async def hear(receive: Receive, turns: dict[str, int]) -> None:
    """Reads so many turns of each session, and checks that no event is missing or repeated."""
    seqs = dict.fromkeys(turns, 0)
    while any(turns.values()):
        event = json.loads(await receive())["params"]
        id = event["sessionId"]
        seqs[id] += 1
        assert event["seq"] == seqs[id]
        turns[id] -= event["type"] == "turn.ended"


BENCHMARKS = [
    Benchmark(
        "start",
        "Sidecar start to ready",
        [Case("nothing to recover", start, unfinished=0)],
        [Target("p95 ms", at_most=1200)],
    ),
    Benchmark(
        "recovery",
        "Sidecar start to ready, after a crash",
        [Case("1,000 unfinished turns", start, unfinished=1000)],
        [Target("p95 ms", at_most=3000)],
    ),
    Benchmark(
        "stdio",
        "Round trip on stdio",
        [Case("stdio", round_trip, way="stdio")],
        [Target("send p95 ms", at_most=5), Target("read p95 ms", at_most=5)],
    ),
    Benchmark(
        "websocket",
        "Round trip on the WebSocket",
        [Case("WebSocket", round_trip, way="websocket")],
        [Target("send p95 ms", at_most=20), Target("read p95 ms", at_most=20)],
    ),
    Benchmark("readyz", "GET /readyz", [Case("idle", readiness)], [Target("p95 ms", at_most=50)]),
    Benchmark(
        "listeners",
        "1,000 listeners, and 200 MB of events for one of them",
        [
            Case("that one is stalled", listeners, stalled=True),
            Case("all are reading", listeners, stalled=False),
        ],
        [Target("growth in the flood MB", at_most=100)],
    ),
]
