"""Installed tools, called by an agent that runs in a worker."""

import asyncio
import os
import signal

import pytest

from tests.extensions.agents import bench_at
from tests.extensions.support import cli, is_alive, lines
from tests.extensions.test_calls import doing, family
from tests.support.waiting import eventually
from tests.workers.support import serving


@pytest.mark.usefixtures("no_sandbox")
async def test_a_call_is_in_the_hosts_tree_and_its_processes_end_with_its_worker(home, kit, log):
    app = "tests.extensions.agents:caller"
    async with bench_at(home, app, workers=1, listen="127.0.0.1:0") as bench:
        assert await bench.call(*doing("read", log.with_name("first"), "")) == "done, version 1"
        assert (await asyncio.to_thread(cli, home, "x", "kit", "look")).stdout

        async def none_left():
            return not await bench.nodes()

        async def running():
            """A call is prepared under another node, which a report may still show."""
            return [node for node in await bench.nodes() if node.detail.get("phase") == "Running"]

        await eventually(none_left)  # A worker reports its calls at intervals.

        result = await bench.start(*doing("read", log.with_name("second"), "wait"))
        (node,) = await eventually(running)
        assert (node.detail["session"], node.detail["worker"]) == ("s", "1")
        await bench.runtime.kill(node.path)
        assert (await result).output["outcome"] == "cancelled"

        await bench.runtime.session("s").send(list(doing("write", log, "hidden family")))
        pids = await family(log)
        await eventually(running)
        os.kill(*await serving(bench.runtime, 1), signal.SIGKILL)
        (pending,) = await eventually(bench.runtime.pending)
        assert not any(map(is_alive, pids)) and await bench.nodes() == []
        assert lines(log) == [pending.action_id]
