import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tenure
from tests.support.waiting import DEADLINE, eventually
from tests.support.world import World


class Served:
    """`tenure serve` in a process of its own, with a client."""

    def __init__(self, home, settings):
        self.home = home
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tenure", "serve", "tests.cluster.agent:agent", "--home", home],
            env=os.environ | {f"TENURE_{k.upper()}": str(v) for k, v in settings.items()},
        )
        self.pid = self.process.pid

    async def ready(self, clients):
        await eventually(lambda: (self.home / "endpoint.json").exists() or self.process.poll())
        self.runtime = await clients.enter_async_context(tenure.connect(home=self.home))
        await self.runtime.sessions()
        return self

    def session(self, id="s"):
        return self.runtime.session(id)

    async def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return await asyncio.to_thread(self.process.wait, DEADLINE)


@pytest.fixture
async def serve(postgres_url):
    """`await serve(count, **settings)` starts hosts on the test's database."""
    started = []

    async def serve(count, **settings):
        for _ in range(count):
            started.append(Served(Path(f"home{len(started)}"), {"store": postgres_url} | settings))
        return [await host.ready(clients) for host in started[-count:]]

    try:
        async with contextlib.AsyncExitStack() as clients:
            yield serve
    finally:
        for host in started:
            await host.stop(signal.SIGKILL)


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    yield world
    world.open_all()
