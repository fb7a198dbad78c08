"""Hosts with workers, and how a test looks at their processes."""

from uuid import uuid4

import psutil

import tenure
from tests.support.sessions import nodes
from tests.support.waiting import eventually

APP = "tests.workers.app:AGENTS"


def pooled(app=APP, workers=1, **settings):
    return tenure.open(app, workers=workers, **{"home": "home"} | settings)


def start(runtime, world, agent):
    return runtime.session(uuid4().hex, agent=agent, metadata={"world": str(world.folder)})


async def workers_of(runtime):
    """The nodes below `/workers`, by name."""
    below = (node for node in nodes(await runtime.tree()) if node.path.startswith("/workers/"))
    return {node.path.removeprefix("/workers/"): node for node in below}


async def serving(runtime, count):
    """Waits until so many workers are serving and there is no other, and gives their pids."""

    async def pids():
        details = [node.detail for node in (await workers_of(runtime)).values()]
        ready = [each.get("phase") for each in details] == ["serving"] * count
        return ready and [each["pid"] for each in details]

    return await eventually(pids)


async def written(world, book, times=1):
    await world.reached(book, times)
    return world.lines(book)[times - 1]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def gone(*pids):
    await eventually(lambda: all(map(is_gone, pids)))
