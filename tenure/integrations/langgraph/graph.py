"""Each turn runs a copy of the graph, whose nodes are steps and whose tool calls are effects."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import aclosing, nullcontext
from dataclasses import replace
from functools import partial
from itertools import count, takewhile
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import merge_configs
from langchain_core.tools import BaseTool
from langgraph._internal._constants import ROOT
from langgraph.channels import LastValue
from langgraph.graph.message import add_messages
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel.main import _coerce_context
from langgraph.types import Command
from typing_extensions import is_typeddict

from tenure.integrations.context import setting
from tenure.integrations.conversation import Conversation
from tenure.integrations.installed import patterns_of
from tenure.integrations.langgraph import analysis, hooks, memory, threads, upgrade, values
from tenure.integrations.langgraph.analysis import Graph
from tenure.integrations.langgraph.callbacks import _StreamRequest, _Watcher, watching
from tenure.integrations.langgraph.early_notes import EarlyNotes
from tenure.integrations.langgraph.edits import messages_in, with_messages
from tenure.integrations.langgraph.messages import _Messages, as_message
from tenure.integrations.langgraph.recorder import Run, _Recorder
from tenure.integrations.langgraph.scope import OUTERMOST, _Scope, current, here
from tenure.integrations.langgraph.tools import _InstalledTool
from tenure.integrations.options import Options, check_factory, check_keywords, made_by
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json
from tenure.turn.turn import Turn

_STRUCTURED = "structured_response"


def durable(
    graph: Graph | Callable[[list[BaseTool]], Graph],
    *,
    context: Callable[[Turn], object] | None = None,
    step_nodes: Collection[str] = (),
    effect_nodes: Collection[str] = (),
    uses: Collection[Graph | BaseTool] = (),
    stream: bool = True,
    installed_tools: Collection[str] = ("*",),
    config: RunnableConfig | None = None,
    **keywords: Any,
) -> Callable[[Turn], Awaitable[Any]]:
    """A Tenure agent that runs `graph`, or the graph that a function makes of the installed tools.

    Each node of your own is one of the `step_nodes`, which are safe to repeat, or of the
    `effect_nodes`, which change the world. `uses` lists graphs and tools that your code calls
    where Tenure cannot find them, so that they can be marked. The other keywords are those that
    every framework's `durable` takes.
    """
    check_keywords(keywords, durable)
    check_factory("context", context)
    patterns = patterns_of(installed_tools)
    if patterns not in ([], ["*"]) and not callable(graph):
        raise InvalidArgument(
            "installed_tools chooses the tools for a function that makes the graph.",
            "Write durable(lambda tools: create_agent(model, tools), installed_tools=[...]).",
        )
    _check_arguments(config, step_nodes=step_nodes, effect_nodes=effect_nodes)
    if isinstance(keywords.get("summarize"), Runnable):
        keywords["summarize"] = partial(_summarize, keywords["summarize"])
    options = Options.take(keywords)
    check = partial(
        analysis.check, steps=step_nodes, effects=effect_nodes, options=options, uses=uses
    )
    if not callable(graph):
        check(graph)
    hooks.install()

    async def run(turn: Turn) -> Any:
        dialect, watcher = _Messages(), _Watcher()
        if not callable(graph):
            dialect.follow(graph)
        with (
            setting(current, _Scope(step_nodes, effect_nodes)),
            setting(threads.turn_loop, asyncio.get_running_loop()),
            setting(watching, watcher),
        ):
            conversation = await Conversation.open(turn, options, dialect)
            if callable(graph):
                tools = list(map(_InstalledTool.of, await conversation.installed_tools(patterns)))
                check(made := graph(list(tools)), uses=[*uses, *tools])
                if turn.client_tools:
                    taken = analysis.tool_names(made, *uses, *tools)
                    offered = (each for each in turn.client_tools if each["name"] not in taken)
                    made = graph([*tools, *map(_InstalledTool.of, offered)])
                dialect.follow(made)
            else:
                made = graph
            watcher.streams = stream and not analysis.hides_output(made)
            with conversation.entered():
                given = _coerce_context(made.context_schema, await made_by(context, turn))
                await conversation.track_given("context", given)
                with conversation.seals.guarded() if _edits_in_nodes_only(made) else nullcontext():
                    return await _Run(made, conversation, dialect).to_the_end(config, given, stream)

    return run


def _check_arguments(config: object, **marks: object) -> None:
    if not isinstance(config, Mapping | None):
        raise InvalidArgument(
            f"config must be a dict, not a {type(config).__name__}.",
            "For what differs from turn to turn, pass context=lambda turn: Context(...).",
        )
    for keyword, names in marks.items():
        if isinstance(names, str) or not isinstance(names, Collection):
            raise InvalidArgument(
                f"Nodes are marked by a list of their names, not by {names!r:.80}.",
                f'Write it as {keyword}=["think"].',
            )


def _edits_in_nodes_only(graph: Graph) -> bool:
    """Whether no reducer or state class of the user's is given the messages between the nodes."""
    has_stock_reducer = getattr(graph.channels.get("messages"), "operator", None) is add_messages
    return has_stock_reducer and all(map(is_typeddict, graph.builder.schemas))


class _Run:
    """One turn's run of the graph."""

    def __init__(self, graph: Graph, conversation: Conversation, dialect: _Messages) -> None:
        self._graph, self._conversation, self._dialect = graph, conversation, dialect
        self._is_chat = "messages" in graph.builder.schemas[graph.builder.input_schema]
        self._steering: list[Any] = []
        self._steers, self._reads = 0, count(1)
        # A retry replays the calls of the turn that failed, and they may name its messages.
        retried = takewhile(lambda turn: turn.retried, reversed(conversation.unsaved))
        self._id = f"turn-{conversation.turn.number - len(list(retried))}"

    async def to_the_end(self, config: RunnableConfig | None, context: Any, stream: bool) -> Any:
        conversation, turn = self._conversation, self._conversation.turn
        apart = ["messages", _STRUCTURED] if self._is_chat else [_STRUCTURED]
        kept = memory._GraphState(self._graph, conversation, apart)
        state = kept.load() | kept.written_by_client()
        scope, early_notes = here(), EarlyNotes(conversation, self._dump)
        if self._is_chat and not conversation.is_format_1:
            scope = replace(scope, early_notes=early_notes)
        recorder = _Recorder(self._graph, scope, f"{turn.session_id}/{self._id}", OUTERMOST)
        twin, given = recorder.copy(self._steered), recorder.input(self._input(state))
        thread: RunnableConfig = {"configurable": {"thread_id": turn.session_id}}
        config = merge_configs(config, thread, {"callbacks": [_StreamRequest()] if stream else []})
        twin, config = memory.starting_from(twin, config, state)
        running: Any = twin.astream(given, config, context=context, stream_mode="values")
        noted = 0
        async with aclosing(running):
            with recorder.running():
                async for chunk in running:
                    state = {ROOT: chunk} if twin.stream_channels == ROOT else chunk
                    await kept.record(state)
                    if self._is_chat and "messages" in state:
                        noted = len(state["messages"])
                        early_notes.follow(state["messages"])
                        await upgrade.note(conversation, partial(self._dump, state["messages"]))
        if self._is_chat and (conversation.is_format_1 or len(state["messages"]) != noted):
            await self._note_afresh(state["messages"])
        kept.save(state)
        return self._output(state)

    def _input(self, state: dict[str, Any]) -> Any:
        """The graph's input. For a chat, this also puts the earlier messages in the state."""
        conversation = self._conversation
        if not self._is_chat:
            return conversation.turn._contents[-1]
        past = state["messages"] = conversation.seals.load(conversation.past, values.load)
        message = values.load(self._dialect.user(conversation.prompt, self._id))
        has_no_reducer = isinstance(self._graph.channels["messages"], LastValue)
        return {"messages": [*past, message] if has_no_reducer else [message]}

    def _output(self, state: dict[str, Any]) -> Any:
        if isinstance(keys := self._graph.output_channels, str):
            return state.get(keys)
        output = {key: state[key] for key in keys if key in state}
        if (structured := output.pop(_STRUCTURED, None)) is not None:
            return structured
        if self._is_chat and (messages := output.get("messages")):
            last = as_message(messages[-1])
            return str(last.text) if last else messages[-1]
        return output

    def _dump(self, messages: Any) -> Json:
        is_list = type(messages) is list
        return (
            self._conversation.seals.dump(messages, values.dump)
            if is_list
            else values.dump(messages)
        )

    async def _note_afresh(self, messages: list[Any]) -> None:
        """Makes a new note, after reading the extra ones that stored format 1 has."""
        made: list[Json] = []

        def dump() -> Json:
            made.append(self._dump(messages))
            return made[0]

        await self._conversation.note(dump)
        while self._conversation.is_format_1 and not made:
            await self._conversation.note(dump)

    def _steered(self, run: Run) -> Run:
        """Wraps a node, so that steering joins the messages after tools have answered."""

        async def steered(state: Any, config: RunnableConfig) -> Any:
            messages = messages_in(state)
            if not (messages and isinstance(as_message(messages[-1]), ToolMessage)):
                return await run(state, config)
            if content := await self._conversation.steering_content(next(self._reads)):
                self._steers += 1
                id = f"{self._id}-{self._steers}"
                self._steering.append(values.load(self._dialect.user(content, id)))
            if not (steering := self._steering[:]):
                return await run(state, config)
            output = await run(with_messages(state, [*messages, *steering]), config)
            self._steering.clear()
            outputs = output if isinstance(output, list) else [output]
            return [Command(update={"messages": steering}), *outputs]

        has_reducer = not isinstance(self._graph.channels.get("messages"), LastValue)
        return steered if self._is_chat and has_reducer else run


async def _summarize(summarizer: Runnable[Any, Any], text: str) -> str:
    """Asks a chat model, or an agent, for a summary."""
    messages = [
        ("user", f"Summarize this conversation. Keep every fact that may matter.\n\n{text}")
    ]
    if isinstance(summarizer, CompiledStateGraph):
        return str((await summarizer.ainvoke({"messages": messages}))["messages"][-1].text)
    answer = await summarizer.ainvoke(messages)
    return str(getattr(answer, "text", answer))
