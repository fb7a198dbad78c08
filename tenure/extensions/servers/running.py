"""One running MCP server, or one session with a remote one, from its start to its end."""

from __future__ import annotations

import asyncio
import importlib
import math
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from contextvars import Context
from typing import TYPE_CHECKING, NamedTuple

from tenure import logs
from tenure.bridge import to_host_thread
from tenure.extensions.outcomes import ToolFailed
from tenure.extensions.run.capture import Capture, describe_exit
from tenure.extensions.run.job import Job
from tenure.extensions.run.lifecycle import CallState, wait_for_any
from tenure.extensions.run.pipe import Pipe
from tenure.extensions.run.process import Process, Spawner
from tenure.extensions.run.runner import GRACE_SECONDS
from tenure.extensions.sandbox.sandboxes import Sandbox
from tenure.extensions.supervised import in_tree
from tenure.extensions.urls import shown
from tenure.kernel.errors import TenureError
from tenure.supervision.tree import SupervisionTree

if TYPE_CHECKING:
    from tenure.extensions.run.mcp_client import McpConnection

CHECK_SECONDS = 0.5
"""How often a server asks whether it is still wanted."""
PING_SECONDS = 5.0
"""How long a server has to show, after a cancel, that the cancelled call is not blocking it."""


class Launch(NamedTuple):
    """All that a server is started with. When any of it changes, the server is replaced."""

    name: str
    binding: str
    sandbox: Sandbox | None
    url: str | None
    variables: dict[str, str]
    headers: dict[str, str]
    login: str | None
    """The id of the login that its tokens come from. They may be refreshed with no restart."""


class RunningServer:
    """A server and its connection. It is a node of the tree, and killing that node stops it."""

    ended: asyncio.Task[None]
    """Done once its processes are gone."""
    _pipe: Pipe

    def __init__(
        self, launch: Launch, session_id: str, is_wanted: Callable[[RunningServer], bool]
    ) -> None:
        loop = asyncio.get_running_loop()
        self.launch, self._session_id, self._is_wanted = launch, session_id, is_wanted
        self.state = Context().run(CallState, f"{launch.name}:server", math.inf)
        self.ready: asyncio.Future[McpConnection] = loop.create_future()
        self.token: str | None = None
        self.secrets: set[str] = set()
        self.calls, self.last_used = 0, time.monotonic()
        self._retired = self._is_suspect = False
        self._released: asyncio.Future[None] = loop.create_future()
        self._connection: McpConnection | None = None
        self._stderr: Capture | None = None
        self._refusal: TenureError | None = None
        self._fault: str | None = None

    def start(
        self, job: Job, spawner: Spawner, tree: SupervisionTree, after: list[RunningServer]
    ) -> None:
        """Starts it once those that it replaces have gone. It belongs to no one turn."""
        running = self._run(job, spawner, tree, [server.ended for server in after])
        self.ended = Context().run(asyncio.create_task, running)

    @property
    def takes_calls(self) -> bool:
        is_lost = self._connection is not None and self._connection.lost.done()
        return self.state.is_open() and not (self._retired or is_lost)

    def retire(self) -> None:
        """Stops it as soon as no call is using it."""
        self._retired = True
        if not self.calls:
            if not self.ready.done():
                self.state.cancel("no one waits for it")
            elif not self._released.done():
                self._released.set_result(None)

    def release(self, *, abandoned: bool) -> None:
        """Ends a call's use of it. One that was `abandoned` may still be at work in the server."""
        self.calls -= 1
        self.last_used, self._is_suspect = time.monotonic(), self._is_suspect or abandoned
        if self._retired or not (self.calls or self.ready.done()):
            self.retire()

    def error_for(self, job: Job) -> TenureError:
        """Why it has ended, as the error of a call that needed it."""
        if self._refusal:
            return self._refusal
        process = self.state.process
        if self.state.stopping.done():
            fate = "was stopped"
        elif process and process.breach:
            fate = f"was stopped by its sandbox: {process.breach}"
        elif process and process.start_error:
            fate = f"could not start: {process.start_error}"
        else:
            fate = self._fault or (describe_exit(process.status) if process else "hung up")
        printed = job.redacted(self._stderr.text).strip()[-1000:] if self._stderr else ""
        message = f"The server of {job.state.command} {job.redacted(fate)}."
        return ToolFailed(message + (printed and f" It printed: {printed}"), "", "execution_failed")

    async def _run(
        self, job: Job, spawner: Spawner, tree: SupervisionTree, after: list[asyncio.Task[None]]
    ) -> None:
        with in_tree(tree, self.state, self._session_id), ExitStack() as held:
            self.state.enter("Starting")
            try:
                await self.state.unless_stopped(self._serve(job, spawner, after, held))
            except Exception as error:
                self._note(error)
            finally:
                self.state.enter("Finishing")
                if self.state.process:
                    await _stop(self.state.process, self._pipe)
        if self._fault or (self._connection and self._connection.lost.done()):
            logs.warning("tool.server.lost", reason=self.error_for(job).message)

    async def _serve(
        self, job: Job, spawner: Spawner, after: list[asyncio.Task[None]], held: ExitStack
    ) -> None:
        # The SDK takes a second to import.
        client = await to_host_thread(importlib.import_module, "tenure.extensions.run.mcp_client")
        self._connection = connection = client.McpConnection(self.launch.name)
        for ended in after:
            await wait_for_any([ended])
        if self.launch.url:
            connecting = connection.over_http(self.launch.url, self._headers)
        else:
            await self._spawn(job, spawner, held)
            connecting = connection.over_pipe(self._pipe)
        async with connecting:
            self.state.enter("Running")
            self.ready.set_result(connection)
            await self._watch(connection)
            self.state.enter("Finishing")

    async def _spawn(self, job: Job, spawner: Spawner, held: ExitStack) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._pipe = await Pipe.over(ours)
            held.callback(self._pipe.abort)
            self._stderr = held.enter_context(closing(Capture()))
            self.state.process = await spawner.spawn(
                job.argv(),
                env=self.launch.variables,
                cwd=job.sandbox.cwd,
                streams=[theirs.fileno(), theirs.fileno(), self._stderr.descriptor],
                command=self.state.command,
                uses=[path.name for path in (job.release, job.environment) if path],
                sandbox=job.sandbox,
            )

    async def _watch(self, connection: McpConnection) -> None:
        """Returns when the server has gone, or is retired and has no call left."""
        over = [self._released, connection.lost]
        if self.launch.url:  # Its other calls may yet get their answers.
            connection.lost.add_done_callback(lambda _: self.retire())
            over.remove(connection.lost)
        while not any(each.done() for each in over):
            await wait_for_any(over, CHECK_SECONDS)
            if not self._is_wanted(self):
                self.retire()
            if self._is_suspect and not self._retired:
                self._is_suspect = False
                try:
                    await asyncio.wait_for(connection.ping(), PING_SECONDS)
                except TimeoutError:
                    self.retire()

    def _headers(self) -> dict[str, str]:
        bearer = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        return self.launch.headers | bearer

    def _note(self, error: Exception) -> None:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        connection = self._connection
        if self.state.stopping.done() or (connection and connection.lost.done()):
            return  # If it has died, its exit status says more.
        if isinstance(error, TenureError):
            self._refusal = error
        elif connection and (refusal := connection.refusal(error)):
            self._refusal = refusal
        else:
            verb = "could not start" if isinstance(error, OSError) else "broke the MCP protocol"
            self._fault = f"{verb} ({str(error.__cause__ or error)[:200]})"
            if self.launch.url and not self.ready.done():
                self._fault += f". Check that {shown(self.launch.url)} is its address"


async def _stop(process: Process, pipe: Pipe) -> None:
    """Ends a server as MCP asks: by closing its input, then with SIGTERM, and then with SIGKILL."""
    with suppress(asyncio.CancelledError):  # The host is stopping, and cannot wait.
        for ask in (pipe.close, process.terminate):
            if not process.ended.done():
                ask()
                await wait_for_any([process.ended], GRACE_SECONDS)
    process.kill()
    await wait_for_any([process.ended])
