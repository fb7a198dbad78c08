"""`Turn`: all that an agent function is given."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any, Generic, Protocol, TypeVarTuple, cast, overload
from uuid import UUID

from typing_extensions import TypeForm, TypeVar

from tenure.kernel import commands as c
from tenure.kernel.errors import InvalidArgument, UnsupportedCapability
from tenure.kernel.events import Json
from tenure.kernel.model import SPEND
from tenure.kernel.results import (
    STAFF,
    USER,
    Audience,
    Decision,
    PastCall,
    PastTurn,
    PolicyChoice,
    Receipt,
    text_of,
)
from tenure.turn.attempt import Attempt
from tenure.turn.calls import effects, steps, varying, waits
from tenure.turn.calls.cleanup import Cleanup
from tenure.turn.port import Agent
from tenure.turn.tools import Action, ToolInfo
from tenure.values import checks
from tenure.values.data import clean_text, copy_of, to_data
from tenure.values.returns import ANYTHING, Returns, returns_for, returns_of

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
Content = TypeVar("Content")
Input = TypeVar("Input", default=Any)


class ToolProvider(Protocol):
    """Runs a turn's tools, and its effects that need admission."""

    def offered_to(self, turn: Turn) -> Sequence[ToolInfo]: ...
    async def call(
        self,
        turn: Turn,
        name: str,
        arguments: Json,
        *,
        key: object,
        timeout: float | None,
        whole: bool,
    ) -> Any: ...
    async def guard(self, turn: Turn, effect: effects.Effect, action: Action) -> Any: ...


class Turn(Generic[Input]):
    """One run of the agent over one input, or several coalesced ones.

    After a crash the agent starts again from the top, and each recorded call returns what it
    returned before. So keep what can vary, and what touches the world, in steps and effects.

    An agent that is annotated with `Turn[Order]` gets each input as an `Order`, and content that
    does not fit is rejected when it is sent.
    """

    def __init__(self, attempt: Attempt, open_toolbox: Callable[[], ToolProvider] | None) -> None:
        self._attempt, self._spec, self._open_toolbox = attempt, attempt.spec, open_toolbox

    @property
    def session_id(self) -> str:
        return self._spec.key.id

    @property
    def tenant(self) -> str:
        return self._spec.key.tenant

    @property
    def number(self) -> int:
        """Counts the session's turns from 1, rewound ones too."""
        return self._spec.turn

    @cached_property
    def metadata(self) -> Json:
        """The session's metadata, as it was when the turn began."""
        return copy_of(self._spec.metadata)

    @property
    def kept_effects(self) -> list[PastCall]:
        """The effects of the turns that were rewound just before this, with `effects="keep"`."""
        return [PastCall(**copy_of(call)) for call in self._spec.kept_effects]

    @cached_property
    def inputs(self) -> list[Input]:
        """The contents of this turn's inputs, in order."""
        kind = self._attempt.env.input_types.get(self._spec.agent)
        if kind is None:
            return self._contents
        return [kind.read_given(content, "The input") for content in self._spec.contents]

    @cached_property
    def _contents(self) -> list[Json]:
        """The inputs as JSON, whatever their type, which is how a framework's agent takes them."""
        return [copy_of(content) for content in self._spec.contents]

    @property
    def input(self) -> Input:
        """The content of this turn's input. If several were coalesced, it is the latest."""
        return self.inputs[-1]

    @property
    def text(self) -> str:
        """The text of all the inputs, joined by newlines."""
        return text_of(self._spec.contents)

    @property
    def state(self) -> dict[str, Json]:
        """The session's own JSON mapping. Changes are saved only if the turn succeeds."""
        return self._attempt.open_state().mapping

    @state.setter
    def state(self, value: dict[str, Json]) -> None:
        self._attempt.open_state().replace(value)

    def now(self) -> datetime:
        """The time in UTC: when the turn began, or when it last got what it had waited for."""
        return datetime.fromtimestamp(varying.now(self._attempt), UTC)

    def random(self) -> float:
        """A number from 0 up to 1. A replay gets the same. It is not fit for secrets."""
        return (int.from_bytes(varying.draw(self._attempt)) >> 75) / 2**53

    def uuid(self) -> UUID:
        """A new UUID. A replay gets the same."""
        return UUID(bytes=varying.draw(self._attempt), version=4)

    def emit(self, delta: str, *, reasoning: bool = False) -> None:
        """Streams text to live listeners. Only `keep_text` stores it. Any thread may call this.

        A model's `reasoning` is kept apart from the text, and is stored with the running step.
        """
        if not isinstance(delta, str):
            raise InvalidArgument(f"A delta is text, not {type(delta).__name__}.", "Emit a str.")
        if delta and not self._attempt.stopping:
            emit = self._attempt.emitter.reason if reasoning else self._attempt.emitter.emit
            emit(self._attempt.frame(), clean_text(delta))

    def keep_text(self) -> None:
        """If this turn is cancelled, what it has emitted is stored, as `PastTurn.said`."""
        if not self._attempt.stopping:
            self._attempt.emitter.keep()

    def phase(self, name: str, progress: float | None = None) -> None:
        """Tells live listeners what the turn is doing. `progress` runs from 0 to 1."""
        name, progress = checks.name(name, "A phase's name"), checks.amount(progress, "progress")
        if not self._attempt.stopping:
            self._attempt.emitter.phase(name, progress)

    @overload
    async def step(
        self,
        name: str,
        fn: Callable[[*Ts], Awaitable[T]],
        *args: *Ts,
        key: object = None,
        retries: int = 0,
        retry_on: steps.Failures = Exception,
        timeout: float | None = None,
        limit: str | None = None,
    ) -> T: ...

    @overload
    async def step(
        self,
        name: str,
        fn: Callable[[*Ts], T],
        *args: *Ts,
        key: object = None,
        retries: int = 0,
        retry_on: steps.Failures = Exception,
        timeout: float | None = None,
        limit: str | None = None,
    ) -> T: ...

    async def step(
        self,
        name: str,
        fn: Callable[..., Any],
        *args: object,
        key: object = None,
        retries: int = 0,
        retry_on: steps.Failures = Exception,
        timeout: float | None = None,
        limit: str | None = None,
    ) -> Any:
        """Calls `fn(*args)`, which must be safe to repeat, and returns once its result is stored.

        A failure of the kind `retry_on` is tried `retries` more times, with backoff. `timeout`
        bounds each try. With a `limit`, each try first waits for a share of that shared limit.
        """
        if retries != 0 or timeout is not None or limit is not None or not callable(fn):
            checks.function(fn, "A step's fn")
            checks.count(retries, "retries")
            checks.optional_name(limit, "A limit's name")
            checks.amount(timeout, "timeout")
        wanted = steps.Step(name, fn, args, key, retries, retry_on, timeout, limit)
        return await steps.step(self._attempt, wanted)

    @overload
    async def effect(
        self,
        name: str,
        fn: Callable[[*Ts], Awaitable[T]],
        *args: *Ts,
        key: object = None,
        idempotent: bool = False,
        reconcile: Callable[[str], object] | None = None,
        timeout: float | None = None,
        cost: Mapping[str, float] | None = None,
        action: Action | None = None,
        limit: str | None = None,
    ) -> T: ...

    @overload
    async def effect(
        self,
        name: str,
        fn: Callable[[*Ts], T],
        *args: *Ts,
        key: object = None,
        idempotent: bool = False,
        reconcile: Callable[[str], object] | None = None,
        timeout: float | None = None,
        cost: Mapping[str, float] | None = None,
        action: Action | None = None,
        limit: str | None = None,
    ) -> T: ...

    async def effect(
        self,
        name: str,
        fn: Callable[..., Any],
        *args: object,
        key: object = None,
        idempotent: bool = False,
        reconcile: Callable[[str], object] | None = None,
        timeout: float | None = None,
        cost: Mapping[str, float] | None = None,
        action: Action | None = None,
        limit: str | None = None,
    ) -> Any:
        """Calls `fn(*args)`, which changes the world, and never repeats it on a guess.

        If it is cut off, it runs again when `idempotent`, or when `reconcile(action_id)` returns
        `NotDone`. Otherwise the turn waits for a person. `cost` is held from the budget in the
        commit that lets it run, and is given back if it raises `NotDone`. With an `action`, it
        runs only if the broker admits it. With a `limit`, it first waits for a share of that.
        """
        checks.function(fn, "An effect's fn")
        if reconcile is not None:
            checks.function(reconcile, "reconcile")
        checks.amount(timeout, "timeout")
        amounts, limit = checks.amounts(cost, "cost"), checks.optional_name(limit, "A limit's name")
        wanted = effects.Effect(
            name, fn, args, key, idempotent, reconcile, timeout, amounts, limit=limit
        )
        if action:
            return await self._toolbox().guard(self, wanted, action)
        return await effects.effect(self._attempt, wanted)

    async def approve(
        self,
        name: str,
        *,
        preview: object = None,
        timeout: float | None = None,
        editable: bool = False,
        to: Audience = STAFF,
    ) -> Decision:
        """Asks a person, and waits for as long as it takes, or until `timeout` denies it.

        An end user sees and answers it only if it is put `to="user"`.
        """
        _check_audience(to, "An approval")
        checks.amount(timeout, "timeout")
        terms = {"editable": bool(editable), "to": USER if to == USER else None}
        answered = await waits.approval(self._attempt, name, preview, timeout, **terms)
        return Decision(**copy_of(answered.outcome.value))

    @overload
    async def ask(
        self, question: str, *, timeout: float | None = None, to: Audience = USER
    ) -> str: ...

    @overload
    async def ask(
        self, question: str, *, type: TypeForm[T], timeout: float | None = None, to: Audience = USER
    ) -> T: ...

    async def ask(
        self, question: str, *, type: Any = str, timeout: float | None = None, to: Audience = USER
    ) -> Any:
        """Asks a person for an answer of that `type`, or raises `TimeoutError` after `timeout`.

        In a chat, the user's next message answers a question that takes text.
        """
        from tenure.turn.calls import questions  # An agent that asks none starts sooner.

        _check_audience(to, "A question")
        checks.amount(timeout, "timeout")
        question, returns = checks.text(question, "A question"), returns_for(type)
        read = partial(returns.read_given, what="The answer")
        return await questions.ask(self._attempt, question, returns.schema, read, timeout, to)

    @overload
    async def receive(
        self, name: str, *, type: None = None, timeout: float | None = None
    ) -> Json: ...

    @overload
    async def receive(self, name: str, *, type: TypeForm[T], timeout: float | None = None) -> T: ...

    async def receive(self, name: str, *, type: Any = None, timeout: float | None = None) -> Any:
        """The value of the oldest unread signal of this name, or `TimeoutError` after `timeout`.

        A value that does not fit `type` raises `InvalidArgument`, and that signal is spent too.
        """
        from tenure.turn.calls import signals

        name, timeout = checks.name(name, "A signal's name"), checks.amount(timeout, "timeout")
        returns = ANYTHING if type is None else returns_for(type)
        return await signals.receive(self._attempt, name, returns, timeout)

    async def send(
        self,
        session_id: str,
        content: object,
        *,
        input_id: str | None = None,
        policy: PolicyChoice | None = None,
        coalesce_key: str | None = None,
        delay: float | None = None,
        priority: int = 0,
        agent: str | None = None,
        metadata: object = None,
        budget: Mapping[str, float] | None = None,
        key: object = None,
    ) -> Receipt:
        """Sends an input to a session of this tenant, once, and returns when that has stored it.

        It waits up to an hour for room in the queue, and raises any other refusal. `agent`,
        `metadata` and `budget` are what a new session is made with.
        """
        from tenure.turn.calls import signals

        create = c.Create(agent, metadata, cast("c.Amounts | None", budget))
        command = c.Send(
            content, input_id, policy, coalesce_key, delay, None, priority, create=create
        )
        return await signals.send(self._attempt, session_id, command, key)

    async def signal(
        self,
        session_id: str,
        name: str,
        value: object = None,
        *,
        id: str | None = None,
        key: object = None,
    ) -> None:
        """Sends a signal to a session of this tenant, once, and returns when that has stored it."""
        from tenure.turn.calls import signals

        await signals.signal(self._attempt, session_id, c.Signal(name, value, id), key)

    async def steering(self) -> list[Json]:
        """What was sent with `steer` and has not been read yet. It shares this turn's result."""
        return await waits.steering(self._attempt)

    async def history(self, last: int | None = None, *, calls: bool = False) -> list[PastTurn]:
        """The session's finished turns, oldest first, or only the `last` so many.

        With `calls`, each comes with what it recorded, also if it failed or was cancelled.
        Each replay gets the same turns. If they cannot be read, the session pauses.
        """
        from tenure.turn.calls import history  # An agent that reads none starts sooner.

        checks.optional_count(last, "last")
        return await history.read(self._attempt, last, calls, self._spec.rewound)

    async def sleep(self, seconds: float) -> None:
        """Waits without holding a slot, and wakes once, also after downtime."""
        if checks.amount(seconds, "seconds") is None:
            raise InvalidArgument("seconds must be a number, not None.", "Say how long to sleep.")
        await waits.sleep(self._attempt, seconds, sys._getframe(1))

    async def spend(self, **amounts: float) -> None:
        """Charges the budgets. If one cannot pay, the session pauses until it is topped up."""
        charge = checks.amounts(amounts, "A spend")
        await waits.plain(self._attempt, SPEND, charge, amounts=charge or {})

    @overload
    async def child(
        self,
        agent: Callable[[Turn[Content]], Awaitable[T]],
        content: Content | Mapping[str, object],
        *,
        key: object = None,
    ) -> T: ...

    @overload
    async def child(
        self,
        agent: Callable[[Turn[Content]], T],
        content: Content | Mapping[str, object],
        *,
        key: object = None,
    ) -> T: ...

    @overload
    async def child(self, agent: str, content: object, *, key: object = None) -> Any: ...

    async def child(self, agent: str | Agent, content: object, *, key: object = None) -> Any:
        """Runs one of the host's agents in a session of its own, once, and returns its output."""
        name, returns = self._agent_named(agent)
        return await waits.child(self._attempt, name, content, key, returns)

    async def patched(self, name: str) -> bool:
        """Whether this turn is to take the new path of a change, which `name` stands for.

        It is false for a turn that has passed this point under the earlier code, as it still has
        calls on record to ask for. A turn gets one answer for each name, also on a replay.
        """
        from tenure.turn.calls import patches  # An agent that has none starts sooner.

        return await patches.patched(self._attempt, checks.name(name, "A patch's name"))

    def cleanup(self) -> AbstractAsyncContextManager[None]:
        """A block whose calls may still start after an interrupt or a close, for `cancel_timeout`.

        No cancel breaks into it, and it first waits for the effects that are running to end.
        """
        return Cleanup(self._attempt, partial(waits.running_effects, self._attempt))

    async def tool(
        self,
        name: str,
        arguments: Mapping[str, Json] | None = None,
        *,
        key: object = None,
        timeout: float | None = None,
        whole: bool = False,
    ) -> Any:
        """Runs a command such as `hello.greet`, as a step or an effect by its manifest.

        If `whole`, the result has MCP's form, with `content` and any `structuredContent`.
        """
        name, timeout = checks.name(name, "A tool's name"), checks.amount(timeout, "timeout")
        data = to_data({} if arguments is None else arguments, "A tool's arguments")
        return await self._toolbox().call(self, name, data, key=key, timeout=timeout, whole=whole)

    def tools(self) -> list[ToolInfo]:
        """The installed commands that this turn may call, as they are now. It is not recorded."""
        return list(self._toolbox().offered_to(self))

    @property
    def client_tools(self) -> list[Json]:
        """The `name`, `description` and `parameters` of each tool that the front end offers."""
        return list(copy_of((self._spec.client or {}).get("tools", [])))

    async def client_tool(
        self,
        name: str,
        arguments: Mapping[str, Json] | None = None,
        *,
        timeout: float | None = None,
    ) -> Json:
        """Has the user's front end run one of its tools, and gives what the front end answers.

        It raises `RuntimeError` if the tool fails, and `TimeoutError` after `timeout`.
        """
        from tenure.turn.calls import questions

        name, timeout = checks.name(name, "A tool's name"), checks.amount(timeout, "timeout")
        return await questions.call_client(self._attempt, name, arguments or {}, timeout)

    def _toolbox(self) -> ToolProvider:
        if self._open_toolbox is None:
            raise UnsupportedCapability("This runtime has no home for tools.", "Use tenure.open.")
        return self._open_toolbox()

    def _agent_named(self, agent: str | Agent) -> tuple[str, Returns]:
        agents = self._attempt.env.agents
        for name, fn in agents.items():
            if agent in (name, fn):
                return name, returns_of(fn) if agent == fn else ANYTHING
        raise InvalidArgument(
            f"This host has no agent {getattr(agent, '__name__', agent)!r}.",
            "Give tenure.open a mapping that names it, so that it can be found after a restart. "
            f"It now has: {', '.join(agents)}.",
        )


def _check_audience(to: object, what: str) -> None:
    if to not in (STAFF, USER):
        raise InvalidArgument(
            f"{what} cannot be put to {to!r:.80}.", 'Pass to="staff" or to="user".'
        )
