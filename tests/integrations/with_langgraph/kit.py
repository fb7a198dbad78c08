"""A scripted chat model, and a graph run by LangGraph alone as its docs say to."""

import asyncio
import json
import re
from collections.abc import Callable
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, convert_to_messages
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command

from tenure.integrations.conversation import refusal
from tenure.integrations.langgraph import durable
from tests.integrations.differential import Agents, Case

USAGE = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}


class Scripted(BaseChatModel):
    """`script(messages)` gives text, or a list of `(tool, arguments)`."""

    world: Any
    script: Callable

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **how):
        tools = [each if isinstance(each, dict) else convert_to_openai_tool(each) for each in tools]
        return self.bind(tools=tools)

    def _reply(self, messages, tools):
        heard = [[m.type, m.content, getattr(m, "tool_calls", None)] for m in messages]
        request = json.dumps({"messages": heard, "tools": tools})
        self.world.request(re.sub(r"lc_[0-9a-f-]{36}", "a random id", request))
        reply = self.script(messages)
        if isinstance(reply, str):
            return reply, []
        ids = (f"{name}-{len(messages)}-{at}" for at, (name, _) in enumerate(reply))
        return "", [{"name": name, "args": args, "id": next(ids)} for name, args in reply]

    def _generate(self, messages, stop=None, run_manager=None, tools=(), **how):
        text, calls = self._reply(messages, tools)
        message = AIMessage(text, tool_calls=calls, usage_metadata=USAGE)
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _stream(self, messages, stop=None, run_manager=None, tools=(), **how):
        text, calls = self._reply(messages, tools)
        pieces = [c | {"args": json.dumps(c["args"]), "index": at} for at, c in enumerate(calls)]
        message = AIMessageChunk(text, tool_call_chunks=pieces, usage_metadata=USAGE)
        yield ChatGenerationChunk(message=message)


def model(world, *rounds):
    """Gives each of `rounds` in turn after a user's message, and then the tools' results."""

    def script(messages):
        start = max(at for at, each in enumerate(messages) if isinstance(each, HumanMessage))
        done = sum(isinstance(each, AIMessage) for each in messages[start:])
        results = (each.text for each in messages[start:] if each.type == "tool")
        return rounds[done] if done < len(rounds) else " | ".join(results) or "Hello."

    return Scripted(world=world, script=script)


def tool_named(world, name):
    @tool(name, description=f"Does {name}.")
    def run(to: str = "") -> str:
        world.ran(name, to)
        return f"{name} {to}".strip()

    return run


def chain(state, *nodes, **how):
    builder = StateGraph(state, **{k: how.pop(k) for k in list(how) if k.endswith("_schema")})
    first = nodes[0][0] if isinstance(nodes[0], tuple) else nodes[0].__name__
    return builder.add_sequence(nodes).add_edge(START, first).compile(**how)


def tool_loop(chat, tools, state=MessagesState, **how):
    async def think(state):
        return {"messages": [await chat.ainvoke(state["messages"])]}

    node = ToolNode(tools) if isinstance(tools, list) else tools
    builder = StateGraph(state).add_node(think).add_node("tools", node, **how)
    builder.add_edge(START, "think").add_edge("tools", "think")
    return builder.add_conditional_edges("think", tools_condition).compile()


def both(world, graph, *, sync=False, say=HumanMessage, context=None, **options):
    """`context()` makes the run's context. With `sync`, the graph alone is run by `invoke`."""

    async def alone(content):
        given = {"messages": [say(content)]} if isinstance(content, str) else content
        config = {"configurable": {"thread_id": "s"}} | options.get("config", {})
        how = {"config": config, "context": context and context()}
        while True:
            run = asyncio.to_thread(saved.invoke, given, **how) if sync else None
            state = await (run or saved.ainvoke(given, **how))
            if not (isinstance(state, dict) and "__interrupt__" in state):
                return _output(state)
            answers = {each.id: await _answer(world, each) for each in state["__interrupt__"]}
            given = Command(resume=answers)

    saved = graph.copy({"checkpointer": InMemorySaver()})
    return Agents(
        alone, lambda: durable(graph, context=context and (lambda turn: context()), **options)
    )


def _output(state):
    if isinstance(state, dict) and state.get("structured_response") is not None:
        return state["structured_response"]
    if isinstance(state, dict) and "messages" in state:
        return str(convert_to_messages(state["messages"])[-1].text)
    return state


async def _answer(world, interrupt):
    match interrupt.value:
        case {"action_requests": actions}:
            return {"decisions": [await _decide(world, action) for action in actions]}
        case {"type": "tool_approval"}:
            return await _decide(world, interrupt.value)
    decision = await world.ask("interrupt", interrupt.value)
    return decision.approved if decision.arguments is None else decision.arguments


async def _decide(world, action):
    decision = await world.ask(action["name"], action["args"])
    if not decision:
        return {"type": "reject", "message": refusal(decision)}
    if decision.arguments is None:
        return {"type": "approve"}
    return {"type": "edit", "edited_action": {"name": action["name"], "args": decision.arguments}}


def registry():
    """A list of cases, and a decorator that adds a function to it."""
    cases = []

    def case(feature, *expect, **how):
        def add(build):
            cases.append(Case(feature, build, expect=list(expect) or None, **how))
            return build

        return add

    return cases, case
