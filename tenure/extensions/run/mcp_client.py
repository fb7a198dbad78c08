"""An MCP server in the place of a managed command: the official client, over Tenure's process."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
import mcp_types as types
from mcp import Client, MCPError
from mcp.shared.message import SessionMessage

from tenure.extensions.outcomes import ToolFailed
from tenure.extensions.run.job import Job
from tenure.extensions.run.lifecycle import Ending
from tenure.extensions.run.pipe import Pipe
from tenure.kernel.errors import TenureError

MAX_TOOLS = 500


async def converse(job: Job, pipe: Pipe) -> None:
    """Makes the job's one request of the server, and reports how it ended."""
    hung_up = asyncio.Event()
    try:
        async with Client(_transport(job, pipe, hung_up), mode="legacy", cache=None) as client:
            if ending := await _call(job, client):
                job.report(ending)
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if not hung_up.is_set():  # Else it has died, and its exit status says more.
            job.state.stop_for_fault(f"it broke the MCP protocol ({str(error)[:200]})")
    finally:
        pipe.close()  # This tells a stdio server to exit.


async def _call(job: Job, client: Client) -> Ending | None:
    """Lists the tools or calls one. None if the server has hung up."""
    job.state.enter("Running")
    if job.name is None:
        return Ending("ended", {"tools": await _tools(client)})

    async def progress(progress: float, total: float | None, message: str | None) -> None:
        job.caller.progress(message or "", progress / total if total else None)

    try:
        # A server is slow to start, so ask again.
        await job.admit(with_credential=False, is_last=True)
        job.began = True
        result = await client.call_tool(job.name, job.arguments, progress_callback=progress)
    except TenureError as refusal:
        return Ending("not_done", error=refusal)
    except MCPError as error:
        if error.code == types.CONNECTION_CLOSED:
            return None
        return job.failure(ToolFailed(f"{job.state.command} failed: {error}"), reported=True)
    return _ending(job, result)


@asynccontextmanager
async def _transport(job: Job, pipe: Pipe, hung_up: asyncio.Event) -> AsyncIterator[Any]:
    received, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, to_send = anyio.create_memory_object_stream[SessionMessage]()

    async def read() -> None:
        with received, suppress(anyio.BrokenResourceError):
            while line := await pipe.receive_line():
                text = job.redacted(line.decode(errors="replace"))
                try:
                    message = types.jsonrpc_message_adapter.validate_json(text, by_name=False)
                except ValueError:
                    await asyncio.sleep(0)  # Stray printing is never taken for a result.
                else:
                    await received.send(SessionMessage(message))
            hung_up.set()

    async def write() -> None:
        with to_send:
            async for item in to_send:
                text = item.message.model_dump_json(by_alias=True, exclude_unset=True)
                pipe.send_line(text)

    with incoming, outgoing:
        async with anyio.create_task_group() as pumps:
            pumps.start_soon(read)
            pumps.start_soon(write)
            yield incoming, outgoing
            pumps.cancel_scope.cancel()


async def _tools(client: Client) -> list[dict[str, Any]]:
    tools: list[types.Tool] = []
    cursor = None
    while len(tools) <= MAX_TOOLS:
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return [_plain(tool) for tool in tools]
    raise ValueError(f"it lists more than {MAX_TOOLS} tools")


def _ending(job: Job, result: types.CallToolResult) -> Ending:
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    if result.is_error:
        problem = " ".join(texts)[:4000]
        return job.failure(ToolFailed(f"{job.state.command} failed: {problem}"), reported=True)
    if result.structured_content is not None:
        return Ending("ended", result.structured_content)
    if len(texts) == len(result.content):
        return Ending("ended", "\n".join(texts))
    return Ending("ended", [_plain(block) for block in result.content])


def _plain(model: Any) -> dict[str, Any]:
    return dict(json.loads(model.model_dump_json(by_alias=True, exclude_none=True)))
