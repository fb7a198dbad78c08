"""`tenure mcp`: serve the allowed commands to MCP clients."""

from __future__ import annotations

import asyncio
from pathlib import Path

import click

from tenure.cli.ext_options import budget_option, with_home
from tenure.extensions.broker.rules import LOCAL


@click.command()
@budget_option
@with_home
def mcp(home: Path, budget: dict[str, float] | None) -> None:
    """Serve the allowed commands over MCP, on stdio or HTTP."""
    asyncio.run(_on_stdio(home, budget))


async def _on_stdio(home: Path, budget: dict[str, float] | None) -> None:
    from mcp.server.stdio import stdio_server

    from tenure.cli.x_terminal import host_for_calls
    from tenure.extensions.callers.mcp_server import ToolServer

    async with host_for_calls(home) as runtime, stdio_server() as (read, write):
        tools = ToolServer(home, lambda _: (LOCAL, runtime), budget)
        await tools.server.run(read, write, tools.server.create_initialization_options())
        await tools.drain(10)
