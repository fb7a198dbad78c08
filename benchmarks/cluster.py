"""How soon a host's turns go on elsewhere, on default settings, with no client asking."""

import asyncio
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import tenure
from benchmarks.harness import Benchmark, Case, Figures, Target, servers

SESSIONS = 100


async def takeover(how: str, elsewhere: bool = True) -> Figures:
    """From the signal until the second host has entered the first, and the last, of 100 turns."""
    resumed: list[float] = []
    everyone = asyncio.Event()

    async def agent(turn: tenure.Turn) -> None:
        resumed.append(time.perf_counter())
        if len(resumed) == SESSIONS:
            everyone.set()

    with servers.postgres() as url:
        command = [sys.executable, "-m", __name__, url, *["elsewhere"] * elsewhere]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as first:
            try:
                assert first.stdout and first.stdout.readline()
                async with tenure.open(agent, store=url):
                    await asyncio.sleep(3)  # A server that has just started suspects no one.
                    assert not resumed
                    signalled = time.perf_counter()
                    first.send_signal(signal.Signals[how])
                    await everyone.wait()
            finally:
                first.kill()
    return {"last turn s": resumed[-1] - signalled, "first turn s": resumed[0] - signalled}


async def _first_host(url: str) -> None:
    async def agent(turn: tenure.Turn) -> None:
        await turn.step("think", asyncio.sleep, 3600)

    async with tenure.open(agent, store=url) as runtime:
        await asyncio.gather(*(runtime.session(f"s{n}").send("go") for n in range(SESSIONS)))
        print(flush=True)
        await asyncio.Event().wait()


BENCHMARKS = [
    Benchmark(
        "takeover",
        "100 turns go on at another host",
        [
            Case("kill -9, as on another machine", takeover, how="SIGKILL"),
            Case("kill -9, on the same machine", takeover, how="SIGKILL", elsewhere=False),
            Case("clean stop", takeover, how="SIGINT"),
        ],
        [Target("last turn s", at_most=5)],
    ),
    Benchmark(
        "frozen",
        "100 turns go on at another host, after a freeze",
        [Case("SIGSTOP", takeover, how="SIGSTOP")],
        [Target("last turn s", at_most=35)],
        rounds=1,
    ),
]

if __name__ == "__main__":
    if "elsewhere" in sys.argv:
        # With another machine's name, its pid tells nothing, and only its connection does.
        socket.gethostname = lambda: "elsewhere"
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        asyncio.run(_first_host(sys.argv[1]))
