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
from tenure.kernel.errors import TenureError

MAX_TOOLS = 500


class McpConversation:
    def __init__(self, job: Job, reader: asyncio.StreamReader, writer: asyncio.StreamWriter):
        self.ending: asyncio.Future[Ending] = asyncio.get_running_loop().create_future()
        self._job, self._reader, self._writer = job, reader, writer
        self._has_hung_up = False

    async def hold(self) -> None:
        try:
            async with Client(self._transport(), mode="legacy", cache=None) as client:
                if ending := await self._use(client):
                    self._job.life.enter("Finishing")
                    self.ending.set_result(ending)
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if not self._has_hung_up:  # else it died, and its exit says more
                self._job.life.break_off(f"it broke the MCP protocol ({str(error)[:200]})")
        finally:
            self._writer.close()  # which tells a stdio server to exit

    async def _use(self, client: Client) -> Ending | None:
        job = self._job
        job.life.enter("Running")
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
            return job.failure(ToolFailed(f"{job.life.command} failed: {error}"), reported=True)
        return _ending(job, result)

    async def _next_line(self) -> bytes:
        line = b""
        with suppress(ConnectionError):
            line = await self._reader.readline()
        self._has_hung_up = not line
        return line

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        heard, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
        outgoing, said = anyio.create_memory_object_stream[SessionMessage]()

        async def read() -> None:
            with heard, suppress(anyio.BrokenResourceError):
                while line := await self._next_line():
                    text = self._job.redacted(line.decode(errors="replace"))
                    try:
                        message = types.jsonrpc_message_adapter.validate_json(text, by_name=False)
                    except ValueError:
                        await asyncio.sleep(0)  # Stray printing is never taken for a result.
                    else:
                        await heard.send(SessionMessage(message))

        async def write() -> None:
            with said:
                async for item in said:
                    text = item.message.model_dump_json(by_alias=True, exclude_unset=True)
                    self._writer.write(text.encode() + b"\n")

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
        return job.failure(ToolFailed(f"{job.life.command} failed: {problem}"), reported=True)
    if result.structured_content is not None:
        return Ending("ended", result.structured_content)
    if len(texts) == len(result.content):
        return Ending("ended", "\n".join(texts))
    return Ending("ended", [_plain(block) for block in result.content])


def _plain(model: Any) -> dict[str, Any]:
    return dict(json.loads(model.model_dump_json(by_alias=True, exclude_none=True)))
