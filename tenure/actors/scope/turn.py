"""`Turn`: all that an agent function is given."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar, overload

from tenure.actors.bridge import in_worker
from tenure.actors.scope import effects, steps
from tenure.actors.scope.attempt import Attempt
from tenure.actors.scope.calls import OpenCall
from tenure.actors.scope.record import read
from tenure.actors.wiring import Agent
from tenure.kernel.answers import Decision, PastTurn, text_of
from tenure.kernel.errors import DependencyUnavailable, InvalidArgument, UnsupportedCapability
from tenure.kernel.events import Json, Payload
from tenure.kernel.model import APPROVAL, CHILD, SLEEP, SPEND, STEERING, Call
from tenure.values import checks
from tenure.values.data import clean_text, copy_of, to_data
from tenure.values.returns import ANYTHING, Returns, returns_of
from tenure.values.state import edits_to, working_copy

if TYPE_CHECKING:
    from tenure.extensions.action import Action
    from tenure.extensions.dispatcher import Toolbox
    from tenure.extensions.tools import Tool

T = TypeVar("T")

PREVIEW_BYTES_MAX = 1024 * 1024
_TIME_FOR_SIBLINGS = 0.05


class Turn:
    """One run of the agent over one input, or several coalesced ones.

    After a crash the agent starts again from the top, and each recorded call returns what it
    returned before. So keep what can vary, and what touches the world, in steps and effects.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._plan = attempt, attempt.plan

    @property
    def session_id(self) -> str:
        return self._plan.key.id

    @property
    def tenant(self) -> str:
        return self._plan.key.tenant

    @property
    def number(self) -> int:
        """Counts the session's turns from 1."""
        return self._plan.turn

    @cached_property
    def metadata(self) -> Json:
        """What the session was made with."""
        return copy_of(self._plan.metadata)

    @cached_property
    def inputs(self) -> list[Json]:
        """The contents of this turn's inputs, in order."""
        return [copy_of(content) for content in self._plan.contents]

    @property
    def text(self) -> str:
        """The text of all the inputs, joined by newlines."""
        return text_of(self._plan.contents)

    @cached_property
    def state(self) -> dict[str, Json]:
        """The session's own JSON mapping. Changes are saved only if the turn succeeds."""
        state: dict[str, Json] = working_copy(self._plan.data)
        return state

    def emit(self, delta: str) -> None:
        """Streams text to live listeners. Only `keep_text` stores it. Any thread may call this."""
        if not isinstance(delta, str):
            raise InvalidArgument(f"A delta is text, not {type(delta).__name__}.", "Emit a str.")
        if delta and not self._attempt.stopping:
            self._attempt.voice.emit(self._attempt.parent_frame(), clean_text(delta))

    def keep_text(self) -> None:
        """If this turn is cancelled, what it has emitted is stored, as `PastTurn.said`."""
        if not self._attempt.stopping:
            self._attempt.voice.keep()

    def phase(self, name: str, progress: float | None = None) -> None:
        """Tells live listeners what the turn is doing. `progress` runs from 0 to 1."""
        name, progress = checks.name(name, "A phase's name"), checks.amount(progress, "progress")
        if not self._attempt.stopping:
            self._attempt.voice.phase(name, progress)

    @overload
    async def step(
        self,
        name: str,
        fn: Callable[..., Awaitable[T]],
        *args: object,
        key: object = None,
        retries: int = 0,
        retry_on: steps.Failures = Exception,
        timeout: float | None = None,
    ) -> T: ...

    @overload
    async def step(
        self,
        name: str,
        fn: Callable[..., T],
        *args: object,
        key: object = None,
        retries: int = 0,
        retry_on: steps.Failures = Exception,
        timeout: float | None = None,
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
    ) -> Any:
        """Calls `fn(*args)`, which must be safe to repeat, and returns once its result is stored.

        A failure of the kind `retry_on` is tried `retries` more times, with backoff. `timeout`
        bounds each try.
        """
        if retries != 0 or timeout is not None or not callable(fn):
            checks.function(fn, "A step's fn")
            checks.count(retries, "retries")
            checks.amount(timeout, "timeout")
        return await steps.step(self._attempt, name, fn, args, key, retries, retry_on, timeout)

    @overload
    async def effect(
        self,
        name: str,
        fn: Callable[..., Awaitable[T]],
        *args: object,
        key: object = None,
        idempotent: bool = False,
        reconcile: Callable[[str], object] | None = None,
        timeout: float | None = None,
        cost: Mapping[str, float] | None = None,
        action: Action | None = None,
    ) -> T: ...

    @overload
    async def effect(
        self,
        name: str,
        fn: Callable[..., T],
        *args: object,
        key: object = None,
        idempotent: bool = False,
        reconcile: Callable[[str], object] | None = None,
        timeout: float | None = None,
        cost: Mapping[str, float] | None = None,
        action: Action | None = None,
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
    ) -> Any:
        """Calls `fn(*args)`, which changes the world, and never repeats it on a guess.

        If it is cut off, it runs again when `idempotent`, or when `reconcile(action_id)` returns
        `NotDone`. Otherwise the turn waits for a person. `cost` is held from the budget in the
        commit that lets it run, and is given back if it raises `NotDone`. With an `action`, it
        runs only if the broker admits it.
        """
        checks.function(fn, "An effect's fn")
        if reconcile is not None:
            checks.function(reconcile, "reconcile")
        checks.amount(timeout, "timeout")
        amounts = checks.amounts(cost, "cost")
        wanted = effects.Effect(name, fn, args, key, idempotent, reconcile, timeout, amounts)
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
    ) -> Decision:
        """Asks a person, and waits for as long as it takes, or until `timeout` denies it."""
        shown = to_data(preview, "The preview", "rich", PREVIEW_BYTES_MAX)
        checks.amount(timeout, "timeout")
        with OpenCall(self._attempt, APPROVAL, name, shown) as call:
            unasked = self._attempt.record.unasked
            unasked.pop(call.frame.id, None)
            answered = await call.reuse()
            if answered is None:
                # One of this name that the replay does not ask for showed a preview now outdated.
                if call.recorded is None and any(each.name == name for each in unasked.values()):
                    await asyncio.sleep(_TIME_FOR_SIBLINGS)
                stale = [id for id, each in unasked.items() if each.name == name]
                call.about |= {"preview": shown, "editable": bool(editable), "timeout": timeout}
                answered = await call.settle(call.about | {"replaces": stale})
            return Decision(**copy_of(answered.outcome["value"]))

    async def steering(self) -> list[Json]:
        """What was sent with `steer` and has not been read yet. It shares this turn's result."""
        call = await self._session_call(STEERING, STEERING, None, {})
        self._attempt.voice.steered(call.outcome["input_ids"])
        return list(copy_of(call.outcome["value"]))

    async def history(self, last: int | None = None, *, calls: bool = False) -> list[PastTurn]:
        """The session's finished turns, oldest first, or only the `last` so many.

        With `calls`, each comes with what it recorded, also if it failed or was cancelled.
        """
        checks.optional_count(last, "last")
        system, plan = self._attempt.runner.system, self._plan
        scope = int(plan.root.rpartition(":")[2])
        reading = partial(system.reader.history, plan.key, plan.turn, last, scope, calls)
        while True:
            try:
                return await in_worker(system.ports.readers, reading)
            except DependencyUnavailable:
                await asyncio.sleep(0.5)

    async def sleep(self, seconds: float) -> None:
        """Waits without holding an actor, and wakes once, also after downtime."""
        if checks.amount(seconds, "seconds") is None:
            raise InvalidArgument("seconds must be a number, not None.", "Say how long to sleep.")
        # A sleep is known by its length. One that no recorded sleep has, such as a random one or
        # the time left until noon, stands for the first that the replay does not ask for.
        unslept = self._attempt.record.unslept.get(self._attempt.parent_frame().path, [])
        if unslept and seconds not in unslept:
            await asyncio.sleep(_TIME_FOR_SIBLINGS)
        if unslept:
            seconds = unslept.pop(unslept.index(seconds) if seconds in unslept else 0)
        await self._session_call(SLEEP, SLEEP, seconds, {"seconds": seconds})

    async def spend(self, **amounts: float) -> None:
        """Charges the budgets. If one cannot pay, the session pauses until it is topped up."""
        charge = checks.amounts(amounts, "A spend")
        await self._session_call(SPEND, SPEND, charge, {"amounts": charge or {}})

    async def child(self, agent: str | Agent, content: object, *, key: object = None) -> Any:
        """Runs one of the host's agents in a session of its own, once, and returns its output."""
        name, returns = self._agent_named(agent)
        data = to_data(content, "The content")
        identity = data if key is None else {"key": to_data(key, "The key", "rich")}
        with OpenCall(self._attempt, CHILD, name, identity) as call:
            call.about["content"] = data
            finished = await call.reuse()
            await call.keep_to_path()
            return read(finished or await call.settle(), returns)

    async def tool(
        self,
        name: str,
        arguments: Mapping[str, Json] | None = None,
        *,
        key: object = None,
        timeout: float | None = None,
    ) -> Any:
        """Runs a command such as `hello.greet`, as a step or an effect by its manifest."""
        name, timeout = checks.name(name, "A tool's name"), checks.amount(timeout, "timeout")
        data = to_data({} if arguments is None else arguments, "A tool's arguments")
        return await self._toolbox().call(self, name, data, key=key, timeout=timeout)

    def tools(self) -> list[Tool]:
        """The installed commands that this turn may call, as they are now. It is not recorded."""
        return self._toolbox().offered_to(self)

    def _toolbox(self) -> Toolbox:
        toolbox = self._attempt.runner.toolbox
        if toolbox is None:
            raise UnsupportedCapability("This runtime has no home for tools.", "Use tenure.open.")
        return toolbox()

    async def _session_call(self, kind: str, name: str, identity: Json, about: Payload) -> Call:
        with OpenCall(self._attempt, kind, name, identity) as call:
            return await call.reuse() or await call.settle(call.about | about)

    def _agent_named(self, agent: str | Agent) -> tuple[str, Returns]:
        agents = self._attempt.runner.agents
        for name, fn in agents.items():
            if agent in (name, fn):
                return name, returns_of(fn) if agent == fn else ANYTHING
        raise InvalidArgument(
            f"This host has no agent {getattr(agent, '__name__', agent)!r}.",
            "Give tenure.open a mapping that names it, so that it can be found after a restart. "
            f"It now has: {', '.join(agents)}.",
        )

    def _conclude(self, output: object) -> Payload:
        """The details of a successful end: the output, and what changed in the state."""
        details = {"output": to_data(output, "The agent's output", "rich")}
        if "state" in vars(self) and (edits := edits_to(self._plan.data, self.state, self.number)):
            details["state"] = edits
        return details
