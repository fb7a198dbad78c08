"""A connection to an MCP server: the official client, over a process's pipe or over HTTP."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
import mcp_types as types
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import SessionNotFoundError
from mcp.shared.message import SessionMessage
from mcp_types.methods import validate_server_result
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from tenure.bridge import to_host_thread
from tenure.extensions.outcomes import ToolFailed
from tenure.extensions.run.job import Job
from tenure.extensions.run.lifecycle import Ending
from tenure.extensions.run.pipe import MESSAGE_MAX_BYTES, Pipe
from tenure.kernel.errors import DependencyUnavailable, RateLimited, TenureError, Unauthenticated

MAX_TOOLS = 500
ACTION_ID = "tenure/action_id"
"""The key in a request's `_meta` that holds its effect's action id."""
_REFUSALS = types.INVALID_PARAMS, types.METHOD_NOT_FOUND
_KEEP_ALIVE_SECONDS = 2
"""Less than servers allow, since a request that meets a closing connection ends in doubt."""


class McpConnection:
    """One MCP session with a server. Any number of calls may be under way on it."""

    _client: Client

    def __init__(self, name: str) -> None:
        self._name = name
        self._is_remote = False
        self._listed: list[Any] = []
        self.lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done once the server has hung up, or has forgotten the session."""

    @asynccontextmanager
    async def over_pipe(self, pipe: Pipe) -> AsyncIterator[None]:
        async with self._connected(self._pumping(pipe), "legacy"):
            yield

    @asynccontextmanager
    async def over_http(
        self, url: str, headers: Callable[[], Mapping[str, str]]
    ) -> AsyncIterator[None]:
        async def sign(request: httpx2.Request) -> None:
            request.headers.update(headers())

        self._is_remote = True
        async with httpx2.AsyncClient(
            verify=await to_host_thread(httpx2.create_ssl_context),
            timeout=httpx2.Timeout(None, connect=15),
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=_KEEP_ALIVE_SECONDS),
            event_hooks={"request": [sign], "response": [_raise_for_refusal]},
        ) as http:
            transport = streamable_http_client(
                url,
                http_client=http,
                max_sse_event_size=MESSAGE_MAX_BYTES,
                keep_open_on_network_error=True,
            )
            async with self._connected(transport, "auto"):
                if self._client.protocol_version in MODERN_PROTOCOL_VERSIONS:
                    await self.tools()  # The client learns from it which arguments are headers too.
                yield

    async def tools(self) -> list[Any]:
        """The server's tools just as it lists them, with any that are malformed."""
        self._listed, cursor = [], None
        for _ in range(MAX_TOOLS):
            cursor = (await self._client.list_tools(cursor=cursor)).next_cursor
            if len(self._listed) > MAX_TOOLS:
                break
            if not cursor:
                return self._listed
        raise ValueError(f"it lists more than {MAX_TOOLS} tools")

    async def ping(self) -> None:
        if not self._is_remote:
            with suppress(MCPError):  # An error is an answer too.
                await self._client.session.send_ping()

    async def call(self, job: Job) -> Ending | None:
        """Makes the job's one request, and never sends it twice. None if the server hung up."""

        async def progress(progress: float, total: float | None, message: str | None) -> None:
            job.progress(job.redacted(message or ""), progress / total if total else None)

        try:
            if job.name is None:
                return Ending("ended", {"tools": await self.tools()})
            meta: Any = {ACTION_ID: job.action_id} if job.action_id else None
            result = await self._client.session.call_tool(
                job.command.tool or job.name, job.arguments, progress_callback=progress, meta=meta
            )
        except MCPError as error:
            return self._failure(job, error)
        except (ValueError, RuntimeError) as error:
            problem = job.redacted(str(error))[:200]
            message = f"{job.state.command} broke the MCP protocol ({problem})."
            return job.failure(ToolFailed(message, "Tell its author.", "execution_failed"))
        return Ending("ended", result.model_dump(mode="json", by_alias=True, exclude_unset=True))

    def refusal(self, error: BaseException) -> TenureError | None:
        """What to raise if `error` proves that a remote server never took up the request."""
        cause = error.__cause__ or error
        if not isinstance(cause, httpx2.RequestError) or cause.request.method != "POST":
            return None  # A GET resumes the answer to a request that has been taken up.
        server = f"The server {self._name}"
        if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
            return DependencyUnavailable(
                f"{server} cannot be reached ({cause or 'it timed out'}).", "Nothing was sent."
            )
        if not isinstance(cause, _StatusError) or cause.status >= 500:
            return None
        if cause.status == 429:
            return RateLimited(f"{server} takes no more calls for now.", "Try again shortly.")
        return Unauthenticated(
            f"{server} refuses these credentials (HTTP {cause.status}).",
            f"Check its header's secret or, if it uses OAuth, run `tenure login {self._name}`.",
        )

    def _failure(self, job: Job, error: MCPError) -> Ending | None:
        if isinstance(error, SessionNotFoundError):
            self._lose()
            forgotten = f"The server {self._name} has ended its session."
            return Ending("not_done", error=DependencyUnavailable(forgotten, "Try again."))
        if refusal := self.refusal(error):
            return Ending("not_done", error=refusal)
        if error.code == types.CONNECTION_CLOSED and not self._is_remote:
            return None
        cause = error.__cause__
        problem = job.redacted(str(cause if isinstance(cause, _StatusError) else error))[:4000]
        message = f"{job.state.command} failed: {problem}"
        # Over HTTP, any other error may be that of a proxy which gave up waiting.
        if self._is_remote and error.code not in _REFUSALS:
            return job.failure(ToolFailed(message, outcome="execution_failed"))
        return job.failure(ToolFailed(message), reported=True)

    def _lose(self) -> None:
        if not self.lost.done():
            self.lost.set_result(None)

    @asynccontextmanager
    async def _connected(self, transport: Any, mode: str) -> AsyncIterator[None]:
        self._client = Client(
            transport, mode=mode, cache=None, validate_tool_results=False, middleware=[self._sift]
        )
        async with self._client:
            yield

    async def _sift(self, message: Any, call_next: Any) -> Any:
        """Keeps a listing's malformed tools from the client, which would refuse all the others."""
        result = await call_next(message)
        if message.method != "tools/list" or not isinstance(result.get("tools"), list):
            return result
        self._listed += result["tools"]
        version, sound = self._client.protocol_version, []
        for tool in result["tools"]:
            with suppress(ValueError):
                validate_server_result("tools/list", version, result | {"tools": [tool]})
                sound.append(tool)
        return result | {"tools": sound}

    @asynccontextmanager
    async def _pumping(self, pipe: Pipe) -> AsyncIterator[Any]:
        received, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
        outgoing, to_send = anyio.create_memory_object_stream[SessionMessage]()

        async def read() -> None:
            with received, suppress(anyio.BrokenResourceError):
                while line := await pipe.receive_line():
                    text = line.decode(errors="replace")
                    try:
                        message = types.jsonrpc_message_adapter.validate_json(text, by_name=False)
                    except ValueError:
                        await asyncio.sleep(0)  # Stray printing is never taken for a result.
                    else:
                        await received.send(SessionMessage(message))
                self._lose()

        async def write() -> None:
            with to_send:
                async for item in to_send:
                    pipe.send_line(item.message.model_dump_json(by_alias=True, exclude_unset=True))

        with incoming, outgoing:
            async with anyio.create_task_group() as pumps:
                pumps.start_soon(read)
                pumps.start_soon(write)
                yield incoming, outgoing
                pumps.cancel_scope.cancel()


class _StatusError(httpx2.RequestError):
    """An HTTP status that matters to the outcome. The client would turn it into a vague error."""

    def __init__(self, response: httpx2.Response) -> None:
        super().__init__(f"it answered HTTP {response.status_code}", request=response.request)
        self.status = response.status_code


async def _raise_for_refusal(response: httpx2.Response) -> None:
    is_probe = response.request.headers.get("mcp-method") == "server/discover"
    if response.status_code in (401, 403, 429) or (response.is_server_error and not is_probe):
        raise _StatusError(response)
