"""One recorded call of a graph's code: a node, an edge, a task or a tool."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal._config import recast_checkpoint_ns
from langgraph._internal._constants import CONFIG_KEY_CALL, CONFIG_KEY_SEND
from langgraph._internal._runnable import is_async_callable
from langgraph.config import get_config
from langgraph.errors import NodeCancelledError, NodeTimeoutError, ParentCommand
from langgraph.pregel._retry import _arun_with_timeout, _resolve_timeout
from langgraph.types import Command, TimeoutPolicy

from tenure.integrations import tokens
from tenure.integrations.changes.tracker import PREFIX
from tenure.integrations.context import setting
from tenure.integrations.conversation import current_conversation
from tenure.integrations.failures import Failed
from tenure.integrations.langgraph import threads, upgrade, values
from tenure.integrations.langgraph.edits import _Edits, fields_of, messages_in
from tenure.integrations.langgraph.interrupts import Write, _Questions
from tenure.integrations.langgraph.scope import OUTERMOST, _CallRun, _Scope, current, here
from tenure.integrations.models import Work
from tenure.kernel.errors import InvalidArgument, Uncertain
from tenure.kernel.events import Json, Payload
from tenure.values.data import copy_of

_THIS_TASK = "$this_task"


class _Call:
    """Runs some code in a recorded call, and again after each `interrupt()`, until it returns.

    A subclass says how it is recorded, and what it runs. What the code did besides returning a
    value travels in `turn.state`, which is recorded with a call whether it succeeds or fails:

        edits     what it changed in the graph's state in place
        writes    what it wrote to channels, as `push_message` does
        tokens    what its models cost, unless its result says
        finished  the calls of the graphs that it ran, if it has to run again
    """

    is_effect = is_tool = False
    counts_tokens = False
    """Its recorded result says what its models cost."""
    updates_state = False
    """What it returns is to count even if the turn is stopped before its superstep ends."""
    is_concurrent = False
    """Another call could change the same state while this one ran."""
    timeout: TimeoutPolicy | None = None
    untracked: Collection[str] = ()
    """The channels whose values are never stored."""

    def __init__(self, name: str, scope: _Scope, state: Any, config: RunnableConfig) -> None:
        self.name, self.scope, self.config = name, scope, config
        self.conversation, self._state = current_conversation(), state
        self.running = _CallRun(may_act=False)
        self._slot = f"{PREFIX}langgraph:{scope.path}"
        self._questions = _Questions(scope.finished.setdefault(f"{scope.path} answers", []))
        self._edits: _Edits | None = None
        """What the code has changed, if it ran in this process for the latest result."""
        self._known = messages_in(state)

    async def record(self, work: Work) -> Json:
        raise NotImplementedError

    async def run(self, state: Any, config: RunnableConfig) -> Any:
        raise NotImplementedError

    def begin(self) -> _CallRun:
        return _CallRun(may_act=self.is_effect)

    def given(self) -> Any:
        """The state that the code gets."""
        return self._state

    async def result(self) -> Any:
        """The code's result, after answers to all of its interrupts."""
        finished, path = self.scope.finished, self.scope.path
        while path not in finished:
            self._edits = None
            try:
                with self._editing():
                    outcome = values.output_of(await self.record(self._work))
            except Exception:
                await self._take_extras()
                raise
            extras = await self._take_extras()
            await self._note_edits(extras.get("edits", []))
            if values.is_interrupt(outcome):
                await upgrade.read_notes(self.conversation)
                await self._questions.ask(outcome)
                await upgrade.read_notes(self.conversation)
            else:
                finished[path] = {"outcome": outcome, "writes": extras.get("writes", [])}
        if writes := finished[path]["writes"]:
            self.config["configurable"][CONFIG_KEY_SEND](values.load(writes))
        match finished[path]["outcome"]:
            case {values.PARENT_COMMAND: data}:
                command = values.load(data, self._known)
                graph = self._namespace if command.graph == _THIS_TASK else command.graph
                raise ParentCommand(replace(command, graph=graph))
            case outcome:
                return values.load(outcome, self._known)

    @contextmanager
    def _editing(self) -> Iterator[None]:
        calls = [] if self._state is None else self.scope.editing
        calls.append(self)
        for call in calls:
            call.is_concurrent = len(calls) > 1
        try:
            yield
        finally:
            calls.remove(self)

    @property
    def _namespace(self) -> str:
        return str(self.config["configurable"]["checkpoint_ns"])

    async def _take_extras(self) -> Payload:
        """Takes a call's extras out of `turn.state`, and repeats them on a replay."""
        extras = self._pop_extras()
        if self._edits is None and "edits" in extras:
            with self.conversation.seals.exposed():
                _Edits.apply(self.given(), self.untracked, extras["edits"])
        await tokens.spend(self.conversation.turn, extras.get("tokens"))
        return extras

    def _pop_extras(self) -> Payload:
        """There are none while `turn.state` is unopened, which makes each call cheaper."""
        turn = self.conversation.turn
        extras: Payload = copy_of(turn.state.pop(self._slot, {})) if turn._attempt.state else {}
        if "finished" in extras:
            self.scope.finished[f"{self.scope.path} inside"] = extras["finished"]
        return extras

    async def _work(self) -> Json:
        """The recorded function: one run of the code, with its extras left in `turn.state`."""
        if self._edits:  # Its model was down, or the request was too long.
            self._edits.undo()
        state, writes = self.given(), list[Write]()
        self._pop_extras()
        self._edits = _Edits(state, self.untracked, self.conversation.seals)
        self.running = self.begin()
        carried = copy_of(self.scope.finished.get(f"{self.scope.path} inside", {}))
        inner = replace(self.scope.at("inside"), finished=carried, running=self.running, editing=[])
        config = self._questions.answering(self.config, writes.extend)
        config["configurable"][CONFIG_KEY_CALL] = _start_task
        extras: Payload = {"finished": carried}
        try:
            with (
                setting(current, inner),
                setting(var_child_runnable_config, config),
                self.conversation.nested(self.scope.path[:8]),
                self.conversation.seals.exposed(),
            ):
                outcome = await self._outcome(state, config)
            if values.is_interrupt(outcome):
                self.interrupted(self._edits)
            else:
                extras = {"writes": values.dump(writes)}
        except Exception as error:
            edits = self._leave_extras(self._edits, extras | {"tokens": self.running.tokens})
            if self.updates_state:
                await self._note_early(error.value if isinstance(error, Failed) else None, edits)
            raise
        tokens.trace(self.running.tokens)
        used = {} if self.counts_tokens else self.running.tokens
        edits = self._leave_extras(self._edits, extras | {"tokens": used})
        if values.is_interrupt(outcome):
            return outcome
        if self.updates_state and (edits or values.message_fields(outcome) is None):
            await self._note_early(outcome, edits)
        return self._for_a_stop(outcome, state, edits)

    @property
    def _is_outermost(self) -> bool:
        return [(graph.name, graph.keys) for graph in self.scope.persistent] == [(OUTERMOST, None)]

    async def _note_early(self, outcome: Json, edits: list[Payload]) -> None:
        if self.scope.early_notes and self._is_outermost:
            messages = self.scope.persistent[0].read().get("messages")
            output, has_edits = values.load(outcome, self._known), _has_message_edits(edits)
            await self.scope.early_notes.add(messages, output, not self.is_tool, has_edits)

    async def _note_edits(self, edits: list[Payload]) -> None:
        """For a call that has not noted its edits early, such as a step or an edge."""
        is_due = _has_message_edits(edits) and not (self.updates_state and self._is_outermost)
        if self.scope.early_notes and is_due:
            await self.scope.early_notes.write()

    def _for_a_stop(self, outcome: Json, state: Any, edits: list[Payload]) -> Json:
        """Adds to an outcome what `memory` needs of it if the turn is stopped."""
        graphs, own = self.scope.persistent, fields_of(state)
        if not graphs or not (edits or (self.updates_state and not self._is_outermost)):
            return outcome
        kept = {}
        for graph in graphs:
            # What a `Send` or a subgraph holds under a channel's name may be another value.
            shared = [key for key, value in graph.read().items() if own.get(key) is value]
            kept[graph.name] = {
                "keys": graph.keys if self.updates_state else [],
                "edits": [edit for edit in edits if _Edits.channel_of(edit) in shared],
                "ended": time.time_ns() // 1000,
            }
        return {values.KEPT: kept, "output": outcome}

    def _leave_extras(self, edits: _Edits, extras: Payload) -> list[Payload]:
        made = extras["edits"] = edits.made(self.name)
        if extras := {key: value for key, value in extras.items() if value}:
            self.conversation.turn.state[self._slot] = extras
        return made

    def interrupted(self, edits: _Edits) -> None:
        """Undoes in-place edits at an `interrupt()`, as LangGraph's own checkpoint would."""
        edits.undo()

    async def _outcome(self, state: Any, config: RunnableConfig) -> Json:
        """Runs the code. LangGraph's signals become results, so that a replay has them too."""
        # If it returns the messages that a cut has left it, they stand for all of the messages.
        known = self._known if state is self._state else messages_in(state)
        try:
            with cancelling():
                return values.dump(await self._in_time(state, config), known)
        except ParentCommand as signal:
            command: Command[Any] = signal.args[0]
            if is_for(command, config):  # A task's namespace is another on each replay.
                command = replace(command, graph=_THIS_TASK)
            return {values.PARENT_COMMAND: values.dump(command, known)}
        except Exception as error:
            if question := self._questions.raised_by(error):
                return question
            raise

    async def _in_time(self, state: Any, config: RunnableConfig) -> Any:
        """Runs the code under its timeout, which a wait for an answer does not count against."""
        if not self.timeout:
            return await self.run(state, config)
        runnable = SimpleNamespace(ainvoke=self.run)
        task: Any = SimpleNamespace(name=self.name, input=state, proc=runnable, writes=[])
        limits = _resolve_timeout(self.timeout)
        try:
            return await _arun_with_timeout(task, config, limits, None, stream=False)
        except NodeTimeoutError as error:
            if self.is_effect:
                raise Uncertain(str(error)) from error
            raise


class _Task(_Call):
    """A `@task` that a node calls. It is an effect, unless `step_nodes` names it."""

    def __init__(self, name: str, work: Callable[[], Any], config: RunnableConfig) -> None:
        scope = here()
        self._number = scope.next_number()
        super().__init__(name, scope.at(["task", self._number]), None, config)
        self._function, self.is_effect = work, name not in scope.step_nodes

    def record(self, work: Work) -> Any:
        key: list[Json] = ["task", self._number]
        return self.conversation.call(self.name, work, key=key, effect=self.is_effect)

    async def run(self, state: Any, config: RunnableConfig) -> Any:
        work: Callable[[], Awaitable[Any]] = self._function
        return await (work() if is_async_callable(work) else threads.in_thread(work))


def _has_message_edits(edits: list[Payload]) -> bool:
    return any(_Edits.channel_of(edit) == "messages" for edit in edits)


def _start_task(fn: Callable[..., Any], given: Any, *, callbacks: object, **policies: Any) -> Any:
    """Stands in for LangGraph's scheduler, and gives a future of the kind that the caller needs."""
    check_task(fn.__name__, policies)
    task = _Task(fn.__name__, partial(fn, *given[0], **given[1]), get_config())
    if asyncio._get_running_loop():
        return asyncio.create_task(task.result())
    future: Future[Any] = Future()
    try:
        future.set_result(threads.on_loop(task.result, "A task"))
    except Exception as error:
        future.set_exception(error)
    return future


@contextmanager
def cancelling() -> Iterator[None]:
    """Raises a node's cancellation as one. LangGraph turns it into an error."""
    try:
        yield
    except NodeCancelledError as error:
        raise asyncio.CancelledError from error


def check_task(name: str, policies: Mapping[str, object]) -> None:
    for policy in ("retry_policy", "cache_policy", "timeout"):
        if policies.get(policy):
            raise InvalidArgument(
                f"Task {name!r} has a {policy}, which is not supported for a @task.",
                "Make it a node, and give that to add_node().",
            )


def is_for(command: Command[Any], config: RunnableConfig) -> bool:
    """Whether a subgraph's command is addressed to the node that this config is for."""
    namespace = config["configurable"]["checkpoint_ns"]
    return command.graph in (namespace, recast_checkpoint_ns(namespace))
