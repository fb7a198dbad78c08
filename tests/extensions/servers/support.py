"""Adds the server in `notes.py`, and reaches `tenure mcp` with no process of its own."""

import shutil
import sys
from contextlib import asynccontextmanager
from functools import partial

import pytest
from mcp import Client

from tenure.extensions.callers.mcp_server import ToolServer
from tenure.extensions.install import mcp_servers
from tenure.extensions.sandbox.permissions import SandboxGrant
from tenure.host.attach import attach_for_tool_call
from tests.extensions.servers import notes
from tests.extensions.support import ext

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


def notes_command(folder, *flags):
    return [sys.executable, "-S", str(shutil.copy(notes.__file__, folder)), *flags]


def add_notes(home, *flags, more=(), trust_hints=False, **server):
    """Does what `add-mcp` and `allow` do, but for the run that lists the tools."""
    run = notes_command(home.parent, *flags)
    manifest = mcp_servers.draft(home, "notes", run=run, server=server)
    how = {"sandbox": SandboxGrant(), "trust_hints": trust_hints}
    mcp_servers.add(home, manifest, lambda name: [*notes.TOOLS, *more], pytest.fail, **how)
    ext(home, "allow", "notes")


async def server_nodes(bench):
    return [node for node in await bench.nodes() if ":server" in node.path]


@asynccontextmanager
async def mcp_client(home, **options):
    tools = ToolServer(home, partial(attach_for_tool_call, home), None)
    async with Client(tools.server, cache=None, **options) as client:
        try:
            yield client
        finally:
            await tools.close(10)
