"""One runtime for each profile and set of settings, which tests share under new session ids."""

import asyncio
import tempfile
from pathlib import Path
from uuid import uuid4

import pytest
import pytest_asyncio

from tests.contract import profiles
from tests.support.fixtures import world as world
from tests.support.variants import variants

LIMITS = '{"pair": {"concurrency": 2}, "single": {"concurrency": 1, "per_minute": 1000}}'
SETTINGS = {"cancel_timeout": 1, "idle_timeout": 0.2, "limits": LIMITS}
"""Short, so that deadlines pass, turns park and sessions leave memory all through the suite."""


@pytest_asyncio.fixture(
    scope="package",
    loop_scope="session",
    params=variants(profiles, "runtime", one_worker_each=True),
)
async def open_runtime(request):
    """`await open_runtime(**settings)` gives the profile's runtime for those settings."""
    opened, holders, done = {}, [], asyncio.Event()

    async def hold(ready, settings):
        """In a task of its own, since a context may have to be left by the task that entered it."""
        # Not under tmp_path, whose long names leave no room for a Unix socket's.
        with tempfile.TemporaryDirectory(prefix="tenure-") as folder:
            async with request.param(request, Path(folder), **SETTINGS | settings) as runtime:
                ready.set_result(runtime)
                await done.wait()

    async def open_runtime(**settings):
        name = repr(sorted(settings.items()))
        if name not in opened:
            ready = asyncio.get_running_loop().create_future()
            holders.append(asyncio.create_task(hold(ready, settings)))
            opened[name] = ready, holders[-1]
        ended, _ = await asyncio.wait(opened[name], return_when=asyncio.FIRST_COMPLETED)
        return ended.pop().result()

    yield open_runtime
    done.set()
    await asyncio.gather(*holders)


@pytest_asyncio.fixture(loop_scope="session")
async def runtime(open_runtime):
    return await open_runtime()


@pytest.fixture
def start(runtime, world):
    """`start(agent)` gives a new session of that agent, in this test's world."""

    def start(agent, suffix=""):
        metadata = {"world": str(world.folder)}
        return runtime.session(uuid4().hex + suffix, agent=agent.__name__, metadata=metadata)

    return start
