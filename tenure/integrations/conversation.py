"""What the framework integrations share: a turn seen as model calls, tool calls and messages."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from pydantic_core import to_json

from tenure.integrations.transcript import NOTE, Dialect, Transcript, recall
from tenure.kernel.answers import Decision, text_of
from tenure.kernel.errors import Conflict, InvalidArgument, TenureError, Unavailable
from tenure.kernel.events import Json
from tenure.turn.identity import CallKey
from tenure.turn.turn import Turn
from tenure.values import checks, exceptions

Work = Callable[[], Awaitable[Json]]

_GAP = "\n\n"

_current: ContextVar[Conversation | None] = ContextVar("tenure_conversation", default=None)
_in_tool: ContextVar[bool] = ContextVar("tenure_in_tool", default=False)


@dataclass(frozen=True)
class Options:
    """The keywords that every framework's `durable` takes."""

    read_only: Collection[str]
    idempotent: Collection[str]
    retries: int
    last_turns: int | None

    def __post_init__(self) -> None:
        checks.amount(self.retries, "retries")
        checks.amount(self.last_turns, "last_turns")
        for names in (self.read_only, self.idempotent):
            if isinstance(names, str) or not all(isinstance(name, str) for name in names):
                raise InvalidArgument(
                    f"Tools are marked by a list of their names, not by {names!r}.",
                    'Write it as read_only=["find_order"].',
                )


def current_turn() -> Turn:
    """The turn that a framework's tool, hook or node is running in."""
    if conversation := _current.get():
        return conversation.turn
    raise Conflict("No turn is running here.", "Call this in an agent made with durable().")


def recording() -> Conversation | None:
    """The conversation to record in. What a tool does, models included, is part of its call."""
    return None if _in_tool.get() else _current.get()


class Conversation:
    def __init__(self, turn: Turn, options: Options, past: list[Json]) -> None:
        self.turn, self._options = turn, options
        self.past = past
        """The messages of earlier turns."""
        self._transcript = Transcript(past)
        self._heard = len(turn.inputs)
        self._spoke = self._needs_gap = False
        for content in turn.inputs:
            self._transcript.on_record(content)

    @classmethod
    async def open(cls, turn: Turn, options: Options, dialect: Dialect) -> Conversation:
        turn.keep_text()
        turns = await turn.history(options.last_turns, calls=True)
        return cls(turn, options, recall(turns, dialect))

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    async def note(self, messages: Callable[[], list[Json]]) -> None:
        """Saves the conversation as it now stands. Do so before and after each model call."""

        async def changes() -> Json:
            return self._transcript.note(messages(), self._heard)

        self._transcript.apply(await self.turn.step(NOTE, changes))

    async def steering(self) -> str:
        contents = await self.turn.steering()
        self._heard += len(contents)
        for content in contents:
            self._transcript.on_record(content)
        return text_of(contents)

    async def model(
        self,
        ask: Work,
        is_outage: Callable[[Exception], bool],
        measure: Callable[[Json], tuple[bool, int]],
        *,
        key: list[Json] | None = None,
        name: str = "model",
    ) -> Json:
        """A model call. An outage is retried, and then pauses the session.

        `measure` says whether the answer has text, and how many tokens it cost.
        """

        async def asking() -> Json:
            self._needs_gap = self._spoke
            try:
                return await ask()
            except Exception as error:
                if is_outage(error):
                    raise Unavailable(exceptions.describe(error)) from error
                raise

        retries = self._options.retries
        answer = await self.turn.step(name, asking, key=key, retries=retries, retry_on=Unavailable)
        self._transcript.on_record(answer)
        spoke, tokens = measure(answer)
        self._spoke |= spoke
        if tokens:
            await self.turn.spend(tokens=tokens)
        return answer

    def say(self, text: str) -> None:
        """Streams a model's text. Each answer is a paragraph of its own."""
        if text:
            self.turn.emit(_GAP * self._needs_gap + text)
            self._needs_gap = False

    def is_repeatable(self, tool: str) -> bool:
        return tool in self._options.read_only or tool in self._options.idempotent

    async def tool(
        self,
        name: str,
        id: str,
        arguments: Json,
        run: Work,
        *,
        read_only: bool = False,
        idempotent: bool = False,
        timeout: float | None = None,
    ) -> Json:
        """A tool call: an effect, unless the framework or the user has marked the tool."""

        async def running(arguments: Json) -> Json:
            token = _in_tool.set(True)
            try:
                return await run()
            finally:
                _in_tool.reset(token)

        self._end_paragraph()
        turn, idempotent = self.turn, idempotent or name in self._options.idempotent
        if read_only or name in self._options.read_only:
            result = await turn.step(name, running, arguments, key=id, timeout=timeout)
        else:
            result = await turn.effect(
                name, running, arguments, key=CallKey(id), idempotent=idempotent, timeout=timeout
            )
        self._transcript.on_record(result)
        return result

    async def installed_tools(self) -> list[Json]:
        """The extensions' commands. A replay offers the model the same ones."""

        async def listing() -> list[Json]:
            return [
                {"name": tool.model_name, "description": tool.description}
                | {"parameters": tool.parameters, "command": tool.name}
                for tool in self.turn.tools()
            ]

        return await self.turn.step("installed tools", listing)

    async def installed_tool(self, tool: Json, id: str, arguments: Json) -> str:
        """`Turn.tool` records the call itself, and its errors are fit for a model to read."""
        self._end_paragraph()
        try:
            result = await self.turn.tool(tool["command"], arguments, key=CallKey(id))
        except TenureError as error:
            return f"It failed: {error}"
        return result if isinstance(result, str) else to_json(result).decode()

    def _end_paragraph(self) -> None:
        """Outside any step, where each replay says it again."""
        if self._spoke:
            self._spoke = False
            self.turn.emit(_GAP)


def refusal(decision: Decision) -> str:
    """What the model is told of a denial."""
    return f"This call was denied, and did not run. {decision.reason or ''}".rstrip()


def is_outage_status(status: object) -> bool:
    return isinstance(status, int) and (status in (408, 429) or status >= 500)
