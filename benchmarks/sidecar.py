"""The sidecar's budgets: its start, its round trips, and a crowd of listeners."""

import asyncio
import contextlib
import http.client
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection, connect

import tenure
from benchmarks.harness import Benchmark, Case, Figures, Target
from benchmarks.harness.gauges import memory_mb, p95, timed
from tenure.host.endpoint import Endpoint, find_endpoint

APP = "benchmarks._sidecar_agents:AGENTS"
HOME = Path(".tenure")


@contextlib.contextmanager
def ready_sidecar() -> Iterator[Endpoint]:
    """It is ended by SIGKILL, so its unfinished turns are left for the next one to recover."""
    process = subprocess.Popen([sys.executable, "-m", "tenure", "serve", APP])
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

    Without `stalled` the first listener reads the flood, which shows what the flood itself costs.
    """
    with ready_sidecar() as endpoint:
        at_rest = memory_mb(endpoint.pid)
        first = await listen(endpoint, "talk", "flood")
        sockets = [await listen(endpoint, "talk") for _ in range(count - 1)]
        if stalled:
            first.transport.pause_reading()
        readers = [asyncio.create_task(hear(socket, {"talk": 20})) for socket in sockets]
        first_reader = asyncio.create_task(hear(first, {"talk": 20, "flood": flood_mb * 10}))
        async with tenure.connect() as runtime:
            receipts: list[float] = []
            for number in range(20):
                with timed(receipts):
                    await runtime.session("talk").send(number)
            await asyncio.gather(*readers)
            before = memory_mb(endpoint.pid)
            flood = runtime.session("flood")
            for _ in range(flood_mb * 10):
                await flood.result((await flood.send("x" * 50_000)).input_id)
            after = memory_mb(endpoint.pid)
        first.transport.resume_reading()
        await first_reader
    return {
        "growth in the flood MB": after - before,
        "KB a listener": (before - at_rest) * 1000 / count,
        "sidecar MB": after,
        "receipt p95 ms": p95(receipts),
    }


async def listen(endpoint: Endpoint, *session_ids: str) -> ClientConnection:
    socket = await connect(
        f"ws{str(endpoint.url).removeprefix('http')}/rpc",
        additional_headers={"Authorization": f"Bearer {endpoint.token}"},
        proxy=None,
        ping_interval=None,
    )
    calls = [("initialize", {"protocolVersion": "1.0"})]
    calls += [("session.resume", {"sessionId": id}) for id in session_ids]
    for method, params in calls:
        await socket.send(
            json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        )
        assert "result" in json.loads(await socket.recv())
    return socket


async def hear(socket: ClientConnection, turns: dict[str, int]) -> None:
    """Reads so many turns of each session, and checks that no event is missing or repeated."""
    seqs = dict.fromkeys(turns, 0)
    while any(turns.values()):
        event = json.loads(await socket.recv())["params"]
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
