"""The built-in agent, whose turn runs one call from the shell or from an MCP client."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from tenure.extensions.callers import rendezvous
from tenure.extensions.calls import Plan, ToolCall
from tenure.extensions.dispatcher import Toolbox
from tenure.extensions.outcomes import report_of
from tenure.extensions.run.caller import ToolCaller, no_one_to_ask
from tenure.extensions.run.pipe import Pipe
from tenure.extensions.scope import ToolScope
from tenure.kernel.errors import InvalidArgument, TenureError
from tenure.kernel.events import ToolCallFailed
from tenure.kernel.identity import digest
from tenure.turn.turn import Turn

_PROGRESS_SECONDS = 0.05


async def take_call(toolbox: Toolbox, turn: Turn) -> Any:
    content = turn.inputs[0]
    if not isinstance(content, dict) or not {"tool", "arguments", "ticket"} <= content.keys():
        raise InvalidArgument("This agent takes no messages.", "Use `tenure x` or `tenure mcp`.")
    scope, arguments = ToolScope(turn), content["arguments"]
    async with _caller(toolbox.context.home, content, turn.session_id) as caller:
        try:
            if "reconcile" not in content:
                name, whole = content["tool"], bool(content.get("whole"))
                return await toolbox.call(turn, name, arguments, whole=whole, caller=caller)
            if caller.is_gone:
                raise InvalidArgument("The caller has gone.", "Run `tenure ext reconcile` again.")
            plan = TypeAdapter(Plan).validate_python(arguments)
            read = ToolCall(toolbox.context, scope, caller).reconcile
            return await turn.step("reconcile", read, plan, content["reconcile"])
        except TenureError as error:
            # The caller reads this, and raises the error again.
            await scope.record(ToolCallFailed.TYPE, report_of(error))
            raise


@asynccontextmanager
async def _caller(
    home: Path, content: dict[str, Any], session_id: str
) -> AsyncIterator[ToolCaller]:
    with ExitStack() as held:
        hello: dict[str, Any] = {}
        try:
            pipe, descriptors = await rendezvous.connect(home, content["ticket"])
        except (OSError, ValueError):
            pass
        else:
            held.enter_context(closing(pipe))
            for descriptor in descriptors:
                held.callback(os.close, descriptor)
            hello = await pipe.receive()
        if hello.get("order") == digest([session_id, content]):
            caller = _ConnectedCaller(pipe, descriptors, hello)
            held.callback(asyncio.create_task(caller.listen()).cancel)
            yield caller
        else:
            yield _GoneCaller()


class _GoneCaller(ToolCaller):
    """A caller that has disconnected. A replay may finish its call, but nothing new starts."""

    def __init__(self) -> None:
        super().__init__("nobody")
        self.is_gone, self.waits_in_doubt = True, False
        self.cancelled.set_result(None)


class _ConnectedCaller(ToolCaller):
    def __init__(self, pipe: Pipe, descriptors: list[int], hello: dict[str, Any]) -> None:
        super().__init__(hello["subject"])
        self._pipe, self.streams, self.has_slot = pipe, descriptors, True
        self.waits_in_doubt = False  # The call is over, and its session must be free for the next.
        self.cwd, self.timeout, self.binding = hello["cwd"], hello["timeout"], hello["binding"]
        self.session = hello.get("session_id")
        self.describes, self.may_build = hello["describes"], hello["may_build"]
        self.can_wait_for_consent = hello["can_wait_for_consent"]
        self._answers: asyncio.Queue[str | None] = asyncio.Queue()
        self._last_progress = 0.0
        if hello["cancelled"]:
            self.cancelled.set_result(None)

    async def listen(self) -> None:
        while "answer" in (message := await self._pipe.receive()):
            self._answers.put_nowait(message["answer"])
        if not self.cancelled.done():  # It said so, or it has gone.
            self.cancelled.set_result(None)

    async def ask(self, question: str) -> str:
        self._pipe.send(question=question)
        if (answer := await self._answers.get()) is None:
            raise no_one_to_ask(question)
        return answer

    def progress(self, message: str, fraction: float | None) -> None:
        now = time.monotonic()
        if now > self._last_progress + _PROGRESS_SECONDS and not self._pipe.is_backed_up:
            self._last_progress = now
            self._pipe.send(progress=message, fraction=fraction)
