"""Each turn runs a copy of the graph, whose nodes are steps and whose tool calls are effects.

LangGraph's checkpoints live in memory, for that one attempt. A replay makes them again.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Collection
from contextlib import aclosing
from contextvars import ContextVar
from copy import copy
from functools import partial
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, ToolMessage
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langchain_core.runnables.config import merge_configs
from langchain_core.tools import BaseTool
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import START
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt

from tenure.integrations.conversation import Conversation, Options, is_outage_status
from tenure.integrations.langgraph import interrupts, marks, values
from tenure.integrations.langgraph.watcher import Watcher, node_tally
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json
from tenure.turn.turn import Turn

Graph = CompiledStateGraph[Any, Any, Any, Any]

_STATE_KEY = "langgraph"

_place: ContextVar[tuple[Json, ...]] = ContextVar("tenure_place", default=())
"""The tasks of outer graphs that a subgraph is running in."""


def durable(
    graph: Graph | Callable[[list[BaseTool]], Graph],
    *,
    context: Callable[[Turn], object] | None = None,
    read_only: Collection[str] = (),
    idempotent: Collection[str] = (),
    step_nodes: Collection[str] = (),
    effect_nodes: Collection[str] = (),
    retries: int = 5,
    last_turns: int | None = None,
    stream: bool = True,
    config: RunnableConfig | None = None,
) -> Callable[[Turn], Awaitable[Any]]:
    """A Tenure agent that runs `graph`, or the graph that a function makes of the installed tools.

    Each node of your own is one of the `step_nodes`, which are safe to repeat, or of the
    `effect_nodes`, which change the world.
    """
    options = Options(read_only, idempotent, retries, last_turns)
    if not callable(graph):
        marks.check(graph, step_nodes, effect_nodes)

    async def run(turn: Turn) -> Any:
        conversation = await Conversation.open(turn, options, values.DIALECT)
        made = graph
        if callable(made):
            made = made([_offered(conversation, t) for t in await conversation.installed_tools()])
            marks.check(made, step_nodes, effect_nodes)
        own: RunnableConfig = {
            "configurable": {"thread_id": turn.session_id, "checkpoint_ns": ""},
            "callbacks": [Watcher(conversation)],
        }
        with conversation.entered():
            return await _Run(conversation, effect_nodes).to_the_end(
                made, merge_configs(config, own), context and context(turn), stream
            )

    return run


class _Run:
    def __init__(self, conversation: Conversation, effect_nodes: Collection[str]) -> None:
        self._conversation, self._effect_nodes = conversation, effect_nodes
        self._tool_calls: dict[tuple[str, str], asyncio.Task[Any]] = {}
        self._steering: list[BaseMessage] = []
        self._steers = 0

    async def to_the_end(
        self, graph: Graph, config: RunnableConfig, context: object, stream: bool
    ) -> Any:
        turn, is_chat = self._conversation.turn, "messages" in graph.channels
        state = values.load(turn.state.get(_STATE_KEY, {}))
        given: Any = turn.inputs[-1]
        if is_chat:
            state["messages"] = values.load(self._conversation.past)
            given = {"messages": [HumanMessage(turn.text, id=f"turn-{turn.number}")]}
        graph = self._recorded(graph).copy({"checkpointer": _holding(state, config)})
        # Models stream only when someone asks for messages. `Watcher` is the one who listens.
        modes: Any = ["values", "messages"] if stream else ["values"]
        while given is not None:
            running: Any = graph.astream(given, config, context=context, stream_mode=modes)
            async with aclosing(running):
                async for mode, chunk in running:
                    if mode == "values" and "messages" in chunk:
                        await self._conversation.note(partial(values.dump, chunk["messages"]))
            reached = await graph.aget_state(config)
            asking = (interrupts.answer(turn, each) for each in reached.interrupts)
            if reached.interrupts:
                given = Command(resume=dict(await asyncio.gather(*asking)))
            else:
                given = None
        state = dict(reached.values)
        messages, structured = state.pop("messages", None), state.pop("structured_response", None)
        turn.state[_STATE_KEY] = values.dump(state)
        if structured is not None:
            return structured
        return str(messages[-1].text) if messages else state

    def _recorded(self, graph: Graph) -> Graph:
        if graph.interrupt_before_nodes or graph.interrupt_after_nodes:
            raise InvalidArgument(
                "The graph has breakpoints (interrupt_before or interrupt_after).",
                "Call interrupt() in a node, which becomes an approval.",
            )
        nodes = {
            name: node if name == START else node.copy({"bound": self._bound(name, node.bound)})
            for name, node in graph.nodes.items()
        }
        return graph.copy({"nodes": nodes})

    def _bound(self, name: str, bound: Runnable[Any, Any]) -> Runnable[Any, Any]:
        if isinstance(bound, ToolNode):
            twin = copy(bound)
            twin.func, twin.afunc = twin._func, twin._afunc
            twin._tools_by_name = {k: self._tool(v) for k, v in bound.tools_by_name.items()}
            return twin
        if isinstance(bound, CompiledStateGraph):
            return RunnableLambda(partial(_subgraph, self._recorded(bound)), name=name)
        return RunnableLambda(partial(self._node, name, bound), name=name)

    async def _node(
        self, name: str, node: Runnable[Any, Any], state: Any, config: RunnableConfig
    ) -> Any:
        conversation, key = self._conversation, [*_place.get(), _task(config)]
        state, steering = await self._steered(state)
        known = state.get("messages") if isinstance(state, dict) else None

        async def run() -> Json:
            return await _outcome(node.ainvoke(state, config), known)

        async def tallied() -> Json:
            node_tally.set(tally := {"spoke": False, "tokens": 0})
            output = await run()
            return tally | {"output": output}

        if name in self._effect_nodes:
            outcome = await conversation.turn.effect(name, run, key=key)
        else:
            asking = conversation.model(tallied, _is_outage, _measure, key=key, name=name)
            outcome = (await asking)["output"]
        output = _delivered(outcome, partial(values.load, known=known))
        if not steering:
            return output
        self._steering.clear()
        outputs = output if isinstance(output, list) else [output]
        return [Command(update={"messages": steering}), *outputs]

    async def _steered(self, state: Any) -> tuple[Any, list[BaseMessage]]:
        """Steering joins the messages once tools have answered, which is between model calls."""
        match state:
            case {"messages": [*_, ToolMessage()] as messages} if not _place.get():
                if text := await self._conversation.steering():
                    self._steers += 1
                    id = f"turn-{self._conversation.turn.number}-{self._steers}"
                    self._steering.append(HumanMessage(text, id=id))
                return state | {"messages": [*messages, *self._steering]}, self._steering[:]
        return state, []

    def _tool(self, tool: BaseTool) -> BaseTool:
        if isinstance(tool, _InstalledTool):
            return tool
        twin = copy(tool)
        vars(twin)["ainvoke"] = partial(self._call_once, tool)
        return twin

    async def _call_once(self, tool: BaseTool, call: Json, config: RunnableConfig) -> Any:
        """An interrupt makes LangGraph run a whole `ToolNode` again, finished calls included."""
        key = config["metadata"]["langgraph_checkpoint_ns"], call["id"]
        task = self._tool_calls.get(key)
        if task is None or (task.done() and (task.cancelled() or _is_unfinished(task))):
            task = self._tool_calls[key] = asyncio.create_task(self._call(tool, call, config))
        return _delivered(await task, partial(values.tool_output, call["id"], tool.name))

    async def _call(self, tool: BaseTool, call: Json, config: RunnableConfig) -> Json:
        hints, shown = tool.metadata or {}, tool.args

        async def run() -> Json:
            return await _outcome(tool.ainvoke(call, config))

        return await self._conversation.tool(
            tool.name,
            call["id"],
            {name: value for name, value in call["args"].items() if name in shown},
            run,
            read_only=bool(hints.get("readOnlyHint")),
            idempotent=bool(hints.get("idempotentHint")),
        )


class _InstalledTool(BaseTool):
    call: Callable[[str, Json], Awaitable[str]]

    async def ainvoke(self, input: Any, config: Any = None, **kwargs: Any) -> ToolMessage:
        content = await self.call(input["id"], input["args"])
        return ToolMessage(content, tool_call_id=input["id"], name=self.name)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        raise InvalidArgument(f"{self.name!r} is for a ToolNode to call.", "Use turn.tool here.")


def _offered(conversation: Conversation, tool: Json) -> BaseTool:
    return _InstalledTool(
        name=tool["name"],
        description=tool["description"],
        args_schema=tool["parameters"],
        call=partial(conversation.installed_tool, tool),
    )


async def _subgraph(graph: Graph, state: Any, config: RunnableConfig) -> Any:
    _place.set((*_place.get(), _task(config)))
    return await graph.ainvoke(state, config)


def _task(config: RunnableConfig) -> Json:
    """Names a node's run in a way that replays share. LangGraph's own task ids are random."""
    return [config["metadata"]["langgraph_step"], config["metadata"]["langgraph_path"]]


async def _outcome(running: Awaitable[Any], known: list[Any] | None = None) -> Json:
    """LangGraph's signals are results too, so that a replay need not run the code to get them."""
    try:
        return values.dump(await running, known)
    except GraphInterrupt as signal:
        return {values.INTERRUPT: values.dump(signal.args[0][0].value)}
    except ParentCommand as signal:
        return {values.PARENT_COMMAND: values.dump(signal.args[0])}


def _delivered(outcome: Json, load: Callable[[Json], Any]) -> Any:
    match outcome:
        case {values.INTERRUPT: question}:
            while True:  # It returns the answers to the node's earlier questions, and then raises.
                interrupt(values.load(question))
        case {values.PARENT_COMMAND: command}:
            raise ParentCommand(values.load(command))
    return load(outcome)


def _is_unfinished(call: asyncio.Task[Json]) -> bool:
    return bool(call.exception()) or values.is_interrupt(call.result())


def _holding(state: dict[str, Any], config: RunnableConfig) -> InMemorySaver:
    """A checkpointer whose thread stands where the last turn left it."""
    saver, checkpoint = InMemorySaver(), empty_checkpoint()
    versions: Any = dict.fromkeys(state, saver.get_next_version(None, None))
    checkpoint["channel_values"], checkpoint["channel_versions"] = state, versions
    saver.put(config, checkpoint, {"source": "update", "step": -1, "parents": {}}, versions)
    return saver


def _measure(done: Json) -> tuple[bool, int]:
    return done["spoke"], done["tokens"]


def _is_outage(error: Exception) -> bool:
    status = getattr(error, "status_code", None)
    return bool(getattr(error, "is_retryable", False)) or is_outage_status(status)
