"""Adds the server in `notes.py`, and reaches `tenure mcp` with no process of its own."""

import asyncio
import shutil
import sys
from contextlib import asynccontextmanager
from functools import partial

import pytest
from mcp import Client

from tenure.api.service import Caller
from tenure.extensions.callers.client import ToolClient
from tenure.extensions.callers.mcp_server import ToolServer
from tenure.extensions.install import mcp_servers
from tenure.extensions.sandbox.permissions import Permissions
from tenure.host.attach import attach_for_tool_call
from tests.extensions.servers import notes
from tests.extensions.support import ext, grants_of

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+"
PNG += "M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


def notes_command(folder, *flags):
    return [sys.executable, "-S", str(shutil.copy(notes.__file__, folder)), *flags]


def add_notes(home, *flags, **server):
    """Does what `add-mcp` and `allow` do, but for the run that lists the tools."""
    run = notes_command(home.parent, *flags)
    manifest = mcp_servers.draft(home, "notes", run=run, server=server)
    mcp_servers.add(home, manifest, lambda name: notes.TOOLS, pytest.fail)
    ext(home, "allow", "notes")


async def add_server(home, name, run=None, *, read=(), warn=pytest.fail, **server):
    """Does all that `add-mcp` and `allow` do, in this process."""

    async def describe():
        client = ToolClient(subject="local", session_id="shell", describes=True, may_build=True)
        async with attach_for_tool_call(home, Caller()) as runtime:
            report = await client.call(runtime, home, 1, tool=name, arguments={})
        if report.error:
            raise report.error
        return report.value["tools"]

    sandbox = mcp_servers.asked_for_server(run or [], Permissions(read=list(map(str, read))))
    manifest = mcp_servers.draft(home, name, run=run, server=server, sandbox=sandbox)
    add = partial(mcp_servers.add, home, manifest)
    await asyncio.to_thread(add, lambda name: asyncio.run(describe()), warn)
    ext(home, "allow", name)


async def server_nodes(bench):
    return [node for node in await bench.nodes() if ":server" in node.path]


async def started_servers(bench):
    """A worker reports its servers now and then, at first perhaps before they have a process."""
    return [node for node in await server_nodes(bench) if node.detail["pid"]]


@asynccontextmanager
async def mcp_client(home, **options):
    tools = ToolServer(home, grants_of(home), partial(attach_for_tool_call, home), None)
    async with Client(tools.server, cache=None, **options) as client:
        try:
            yield client
        finally:
            await tools.close(10)
