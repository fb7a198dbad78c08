"""Tenure's sessions for editors, over the Agent Client Protocol."""

from __future__ import annotations

import asyncio
from collections.abc import Container, Iterator
from contextlib import aclosing, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from textwrap import indent
from typing import Any
from uuid import uuid4

from pydantic_core import to_json

from tenure import logs
from tenure.actors.transcript import Delta
from tenure.api.end_users import open_questions
from tenure.api.runtime import Runtime
from tenure.api.session import Session
from tenure.integrations import needs_extra
from tenure.integrations.acp_servers import EditorServers
from tenure.integrations.chat import Chat, accepted, follow, is_for_next_message, worded
from tenure.integrations.content import content_of
from tenure.kernel.errors import Conflict, InvalidArgument, TenureError
from tenure.kernel.events import Json
from tenure.kernel.model import QUESTION
from tenure.kernel.results import Admission, Pending, Result, Snapshot, text_of
from tenure.kernel.states import PAUSED
from tenure.values import answers

with needs_extra("acp"):
    import acp
    from acp import schema

_PAGE = 100
_ERROR_CODES = {"INVALID_ARGUMENT": -32602, "NOT_FOUND": -32002}
_INTERNAL_ERROR = -32603

_APPROVAL = {"approve": ("Approve", "allow_once"), "deny": ("Deny", "reject_once")}
# None is of an "allow" kind, which an editor may be set to pick with no one looking.
_CONFIRMATION = {
    "fail": ("Count it as failed", "reject_once"),
    "done": ("It took place", "reject_once"),
    "retry": ("It did not take place: run it again", "reject_once"),
}
_PAUSE = {"stop": ("Cancel the turn", "reject_once"), "resume": ("Resume", "reject_once")}


async def serve(
    runtime: Runtime, home: Path, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """Serves one editor until it closes its end."""
    agent: Any = _Agent(runtime, home)
    try:
        await acp.run_agent(agent, writer, reader)
    finally:
        for task in agent.followers.values():
            task.cancel()


class _Agent:
    """The protocol's agent end, for one editor's connection."""

    _client: acp.Client

    def __init__(self, runtime: Runtime, home: Path) -> None:
        self._runtime, self._servers = runtime, EditorServers(runtime, home)
        self._server_problems: dict[str, list[str]] = {}
        """For each session, what its next answer has to say first about its MCP servers."""
        self.followers: dict[str, asyncio.Task[None]] = {}
        """For each loaded session, what shows the turns that it had left unfinished."""
        self._sending = asyncio.Lock()
        self._unfinished: dict[str, _Reply] = {}
        """For each session, the latest reply if it has yet to show the end of its turn."""

    def on_connect(self, client: acp.Client) -> None:
        self._client = client

    async def initialize(self, **_: Any) -> schema.InitializeResponse:
        return schema.InitializeResponse(
            protocol_version=acp.PROTOCOL_VERSION,
            agent_info=schema.Implementation(name="tenure", version=version("tenure")),
            agent_capabilities=schema.AgentCapabilities(
                load_session=True,
                mcp_capabilities=schema.McpCapabilities(http=True),
                prompt_capabilities=schema.PromptCapabilities(
                    image=True, audio=True, embedded_context=True
                ),
                session_capabilities=schema.SessionCapabilities(
                    list=schema.SessionListCapabilities()
                ),
            ),
        )

    async def new_session(
        self, cwd: str, mcp_servers: list[Any] | None = None, **_: Any
    ) -> schema.NewSessionResponse:
        with _as_request_errors():
            session = self._runtime.session(metadata={"cwd": cwd})
            await session.create()
            await self._give_servers(session.id, cwd, mcp_servers)
        return schema.NewSessionResponse(session_id=session.id)

    async def list_sessions(
        self, cwd: str | None = None, cursor: str | None = None, **_: Any
    ) -> schema.ListSessionsResponse:
        with _as_request_errors():
            page = await self._runtime.sessions(after=cursor or "", limit=_PAGE)
        sessions = [
            schema.SessionInfo(
                session_id=each.id,
                cwd=each.metadata["cwd"],
                updated_at=datetime.fromtimestamp(each.updated_at, UTC).isoformat(),
            )
            for each in page
            if isinstance(each.metadata, dict) and "cwd" in each.metadata
            if cwd in (None, each.metadata["cwd"]) and "/" not in each.id  # No sub-agents.
        ]
        more = page[-1].id if len(page) == _PAGE else None
        return schema.ListSessionsResponse(sessions=sessions, next_cursor=more)

    async def load_session(
        self, session_id: str, cwd: str, mcp_servers: list[Any] | None = None, **_: Any
    ) -> schema.LoadSessionResponse:
        with _as_request_errors():
            session = self._runtime.session(session_id)
            await session.snapshot()
            await self._give_servers(session_id, cwd, mcp_servers)
            chat = await Chat.of(session)
        show = partial(self._client.session_update, session_id)
        for exchange in chat.exchanges.values():
            if exchange.said:
                await show(schema.UserMessageChunk(content=_block(exchange.said)))
            if exchange.reply:
                await show(schema.AgentMessageChunk(content=_block(exchange.reply)))
        if earlier := self.followers.pop(session_id, None):
            earlier.cancel()
        self._unfinished.pop(session_id, None)
        if chat.unfinished:
            self.followers[session_id] = asyncio.create_task(self._go_on(session, chat))
        return schema.LoadSessionResponse()

    async def prompt(self, session_id: str, prompt: list[Any], **_: Any) -> schema.PromptResponse:
        with _as_request_errors():
            session = self._runtime.session(session_id)
            async with self._sending:
                try:
                    input_id, since, is_answer = await self._submit(session, _content(prompt))
                except _Misfit as misfit:
                    await _Reply(self._client, self._runtime, session).say(str(misfit))
                    return schema.PromptResponse(stop_reason="end_turn")
            if follower := self.followers.get(session_id):
                if is_answer:  # This prompt takes over the turn that it shows.
                    follower.cancel()
                await asyncio.wait([follower])
            for problem in self._server_problems.pop(session_id, ()):
                warning = f"{indent(problem, '    ')}\n\n"
                await _Reply(self._client, self._runtime, session).say(warning)
            result = await self._show(session, input_id, since, goes_on=is_answer)
        if result is None:
            return schema.PromptResponse(stop_reason="end_turn")
        if result.outcome == "failed":
            raise acp.RequestError(_INTERNAL_ERROR, f"The turn failed: {result.error}")
        finished = result.outcome == "succeeded"
        return schema.PromptResponse(stop_reason="end_turn" if finished else "cancelled")

    async def cancel(self, session_id: str, **_: Any) -> None:
        session = self._runtime.session(session_id)
        # The lock keeps a cancel behind the prompt that it follows.
        async with self._sending:
            for input_id in (await session.snapshot()).queue:
                with suppress(Conflict):
                    await session.withdraw(input_id)
            await session.interrupt()

    async def _submit(self, session: Session, content: Json) -> tuple[str, int, bool]:
        """Answers an open question with a prompt, or sends it as an input.

        Returns the input to follow, the seq to follow it from, and whether it was an answer.
        """
        before = await session.snapshot()
        asked = _next_question(before, await open_questions(self._runtime.service, before))
        if asked and not is_for_next_message(asked):
            value = answers.from_text(text_of([content]), asked.schema)
            try:
                await self._runtime.session(asked.session_id).answer(asked.id, value)
            except InvalidArgument as error:
                raise _Misfit(str(error)) from None
            input_id = before.running[0]
        else:
            receipt = await session.send(content, as_answer=True)
            input_id = accepted(receipt)
            if not (before.running and receipt.status is Admission.ADMITTED):
                return input_id, before.last_seq, False
        return input_id, (await Chat.of(session)).turn_seq, True

    async def _give_servers(self, session_id: str, cwd: str, servers: list[Any] | None) -> None:
        problems = await self._servers.give(session_id, cwd, servers or ())
        self._server_problems[session_id] = problems

    async def _go_on(self, session: Session, chat: Chat) -> None:
        """Shows a loaded session's unfinished turns, and asks their open questions again."""
        for input_id in chat.unfinished:
            try:
                result = await self._show(session, input_id, chat.turn_seq, said=chat.exchanges)
            except TenureError as error:
                return logs.info("acp.follow.ended", session=session.id, reason=str(error))
            if result is None:
                break
            if result.outcome == "failed":
                reply = _Reply(self._client, self._runtime, session)
                await reply.say(f"\n\nThe turn failed: {result.error}")
        return None

    async def _show(
        self,
        session: Session,
        input_id: str,
        since: int,
        *,
        goes_on: bool = False,
        said: Container[str] = (),
    ) -> Result | None:
        """Shows an input's turn, to its end or a question. One that `goes_on` repeats no text."""
        earlier = self._unfinished.get(session.id) if goes_on else None
        reply = _Reply(self._client, self._runtime, session, earlier.shown if earlier else "")
        self._unfinished[session.id] = reply
        if result := await reply.show(input_id, since, said):
            self._unfinished.pop(session.id, None)
        return result


class _Misfit(Exception):
    """A prompt does not fit the question that it was to answer."""


class _Reply:
    """Shows one input's turn in the editor, and puts its questions to the user."""

    def __init__(
        self, client: acp.Client, runtime: Runtime, session: Session, shown: str = ""
    ) -> None:
        self._client, self._runtime, self._session = client, runtime, session
        self.shown = shown
        """What the editor has of the turn's text."""
        self._message_id = str(uuid4())
        self._asking: dict[str, asyncio.Task[None]] = {}

    async def show(self, input_id: str, since: int, said: Container[str]) -> Result | None:
        """None if it ends with a question, which is shown unless its id is among those `said`."""
        updates = follow(self._runtime, self._session, input_id, since, shown=self.shown)
        try:
            async with aclosing(updates):
                async for update in updates:
                    if isinstance(update, Delta):
                        await self._show_text(update)
                    elif isinstance(update, Snapshot):
                        self._ask_about(update)
                        if asked := await self._question_to_show():
                            self._message_id = str(uuid4())
                            if asked.id not in said:
                                await self.say(worded(asked.preview, asked.reason, asked.schema))
                            return None
        finally:
            for task in self._asking.values():
                task.cancel()
        assert isinstance(update, Result)
        return update

    async def say(self, text: str) -> None:
        chunk = schema.AgentMessageChunk(content=_block(text), message_id=self._message_id)
        await self._client.session_update(self._session.id, chunk)

    async def _show_text(self, update: Delta) -> None:
        if update.discard:
            # The protocol has no way to take text back.
            await self.say("\n\n(That answer was cut off. It starts again.)\n\n")
            self._message_id = str(uuid4())
        self.shown = update.apply(self.shown)
        await self.say(update.text)

    async def _question_to_show(self) -> Pending | None:
        """A question ends the reply, so it waits while the editor shows a choice."""
        snapshot = await self._session.snapshot()
        pending = await open_questions(self._runtime.service, snapshot)
        if any(each.kind != QUESTION and each.id in self._asking for each in pending):
            return None
        return _next_question(snapshot, pending)

    def _ask_about(self, snapshot: Snapshot) -> None:
        session = self._runtime.session(snapshot.session_id)
        for pending in snapshot.pending:
            if pending.kind != QUESTION and pending.id not in self._asking:
                self._asking[pending.id] = asyncio.create_task(self._decide(session, pending))
        pause = self._asking.get(session.id)
        if snapshot.state == PAUSED and (pause is None or pause.done()):
            self._asking[session.id] = asyncio.create_task(self._unpause(session, snapshot))

    async def _decide(self, session: Session, pending: Pending) -> None:
        is_approval = pending.kind == "approval"
        title = f"{'Approve' if is_approval else 'What became of'} {pending.name}?"
        choices = _APPROVAL if is_approval else _CONFIRMATION
        while choice := await self._ask(pending.id, title, pending.preview, choices):
            try:
                if choice == "approve":
                    await session.approve(pending.id)
                elif choice == "deny":
                    await session.deny(pending.id)
                else:
                    await session.resolve(pending.id, choice)
                return
            except TenureError as error:
                await self.say(f"\n\n{error}\n\n")
                if isinstance(error, Conflict):
                    break

    async def _unpause(self, session: Session, snapshot: Snapshot) -> None:
        choice = await self._ask(str(uuid4()), "Paused", snapshot.waiting_for, _PAUSE)
        del self._asking[session.id]
        with suppress(Conflict):
            if choice == "stop":
                await session.interrupt()
            if choice:
                await session.resume()

    async def _ask(self, id: str, title: str, preview: object, choices: dict[str, Any]) -> Any:
        """The id of the user's choice, or None if they made none."""
        shown = preview if isinstance(preview, str) else to_json(preview, indent=2).decode()
        # Indented, it is a code block to the editor's Markdown, whatever it holds.
        content = schema.ContentToolCallContent(content=_block(indent(shown, "    ")))
        call = schema.ToolCallUpdate(
            tool_call_id=id, title=title, status="pending", raw_input=preview, content=[content]
        )
        options = [
            schema.PermissionOption(option_id=option, name=name, kind=kind)
            for option, (name, kind) in choices.items()
        ]
        answer = await self._client.request_permission(
            session_id=self._session.id, tool_call=call, options=options
        )
        await self._client.session_update(
            self._session.id, schema.ToolCallProgress(tool_call_id=id, status="completed")
        )
        choice = getattr(answer.outcome, "option_id", None)
        return choice if choice in choices else None


def _next_question(snapshot: Snapshot, pending: list[Pending]) -> Pending | None:
    """The question that the next prompt answers."""
    ready = (q for q in pending if q.id == snapshot.text_question or not is_for_next_message(q))
    return next((each for each in ready if each.kind == QUESTION), None)


def _block(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(text=text)


def _content(prompt: list[Any]) -> Json:
    content = content_of([_part(block) for block in prompt])
    if isinstance(content, str):
        return content
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]


def _part(block: Any) -> Json:
    match block:
        case schema.TextContentBlock(text=text):
            return text
        case schema.ResourceContentBlock(uri=uri):
            return uri
        case schema.EmbeddedResourceContentBlock(resource=schema.TextResourceContents() as file):
            return f"{file.uri}:\n{file.text}"
        case schema.EmbeddedResourceContentBlock(resource=file):
            name = file.uri.rpartition("/")[2]
            return {"type": "file", "data": file.blob, "media_type": file.mime_type, "name": name}
    return {"type": "file", "data": block.data, "media_type": block.mime_type}


@contextmanager
def _as_request_errors() -> Iterator[None]:
    try:
        yield
    except TenureError as error:
        code = _ERROR_CODES.get(error.code, _INTERNAL_ERROR)
        raise acp.RequestError(code, str(error), {"code": error.code}) from None
