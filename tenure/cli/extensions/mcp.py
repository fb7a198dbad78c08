"""`tenure mcp`: serve the allowed commands to MCP clients."""

from __future__ import annotations

import asyncio
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tenure.cli.extensions.options import budget_option, grants_at, with_home
from tenure.cli.output import echo
from tenure.cli.signals import first_signal
from tenure.extensions.run.lifecycle import wait_for_any
from tenure.host.settings import Settings, load_settings

if TYPE_CHECKING:
    from tenure.extensions.broker.grants import Grants
    from tenure.extensions.callers.mcp_server import ToolServer


@click.command()
@click.option("--listen", metavar="HOST:PORT", help="Serve streamable HTTP, and not stdio.")
@budget_option
@with_home
def mcp(home: Path, listen: str | None, budget: dict[str, float] | None) -> None:
    """Serve the allowed commands over MCP."""
    asyncio.run(_serve(home, grants_at(home), listen, budget))


async def _serve(
    home: Path, grants: Grants, listen: str | None, budget: dict[str, float] | None
) -> None:
    from tenure.extensions.callers.mcp_server import ToolServer
    from tenure.host.attach import attach_for_tool_call

    settings = load_settings({"home": home, "listen": listen})
    tools, stop = (
        ToolServer(home, grants, partial(attach_for_tool_call, home), budget),
        asyncio.Event(),
    )
    serving = asyncio.create_task(_on_http(tools, settings, stop) if listen else _on_stdio(tools))
    await wait_for_any([serving, first_signal()])
    await tools.close(settings.shutdown_timeout)
    stop.set()
    if not listen and not serving.done():
        os._exit(0)  # The SDK reads stdin in a thread that cannot be stopped.
    await serving


async def _on_stdio(tools: ToolServer) -> None:
    from mcp.server.stdio import stdio_server

    async with stdio_server() as (read, write):
        await tools.server.run(read, write, tools.server.create_initialization_options())


async def _on_http(tools: ToolServer, settings: Settings, stop: asyncio.Event) -> None:
    from tenure.host.server.mcp_http import ENDPOINT, serve_http

    def ready(url: str) -> None:
        where = f"{url}. The token is in {settings.home / ENDPOINT}"
        echo(f"Serving MCP at {where}.", err=True)

    await serve_http(tools.server, settings, stop, ready)
