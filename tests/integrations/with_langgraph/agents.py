"""The features of `ToolNode` and of `create_agent`."""

import asyncio
import operator
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from itertools import count
from typing import Annotated

from fastmcp import Client, FastMCP
from langchain.agents import AgentState, create_agent
from langchain.agents import middleware as m
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain.mcp.tools import as_langchain_tool
from langchain.tools import ToolRuntime
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_core.tools import ToolException, tool
from langgraph.prebuilt import InjectedState, ToolNode, create_react_agent
from langgraph.types import Command, interrupt
from pydantic import BaseModel

import tenure
from tests.integrations.with_langgraph.graphs import AT_ONCE
from tests.integrations.with_langgraph.kit import (
    Scripted,
    both,
    model,
    registry,
    tool_loop,
    tool_named,
)
from tests.integrations.with_langgraph.subgraphs import mails_only_once

CASES, case = registry()

MAIL, PAY = ("mail", {"to": "ann"}), ("pay", {"to": "ann"})
BANK = {"type": "mcp", "server_label": "bank"}


class Receipt(BaseModel):
    day: date


def mailer(world, *middleware, rounds=([MAIL],), **how):
    tools = [tool_named(world, "mail"), tool_named(world, "pay")]
    return create_agent(model(world, *rounds), tools, middleware=middleware, **how)


def failing(world, name="mail", times=99, error=ToolException):
    tries = count()

    @tool(name, description="May fail.")
    def run(to: str) -> str:
        world.ran(name, to)
        if next(tries) < times:
            raise error("It is down.")
        return "sent"

    return run


# ---- Tools ----


@case("`create_agent` and `ToolNode`", "mail ann | pay ann", "mail ann | pay ann", inputs=[*"ab"])
def parallel_calls_in_two_turns(world):
    return both(world, mailer(world, rounds=[[MAIL, PAY]], system_prompt="Be brief."))


@case("`create_agent` and `ToolNode`", "mail ann")
def a_tool_that_returns_directly(world):
    mail = tool_named(world, "mail")
    mail.return_direct = True
    return both(world, create_agent(model(world, [MAIL], "Never said."), [mail]))


@case("`create_agent` and `ToolNode`", "mail ann | sent", differs=mails_only_once)
def a_tool_node_that_is_tried_again(world):
    tools = [tool_named(world, "mail"), failing(world, "pay", 1, ConnectionError)]
    graph = tool_loop(model(world, [MAIL, PAY]), tools, retry_policy=AT_ONCE)
    return both(world, graph, step_nodes=["think"], read_only=["pay"])


@case("`create_react_agent`", "mail ann")
def the_older_agent(world):
    with warnings.catch_warnings(action="ignore"):
        graph = create_react_agent(model(world, [MAIL]), [tool_named(world, "mail")])
    return both(world, graph)


@case("Structured output", {"day": "2030-01-02"})
def a_response_format(world):
    rounds = [[("Receipt", {"day": "never"})], [("Receipt", {"day": "2030-01-02"})]]
    return both(world, mailer(world, rounds=rounds, response_format=ToolStrategy(Receipt)))


@case("Structured output", {"day": "2030-01-02"})
def a_providers_own_response_format(world):
    rounds = ['{"day": "2030-01-02"}']
    return both(world, mailer(world, rounds=rounds, response_format=ProviderStrategy(Receipt)))


@case(
    "Tools that read or update state",
    "paid | already paid",
    "already paid | already paid",
    inputs=[*"ab"],
)
def a_command_that_guards_a_refund(world):
    class State(AgentState):
        paid: Annotated[list, operator.add]

    @tool
    def pay(to: str, runtime: ToolRuntime):
        """Pays once."""
        if to in runtime.state["paid"]:
            return "already paid"
        world.ran("pay", to)
        answer = ToolMessage("paid", tool_call_id=runtime.tool_call_id)
        return Command(update={"paid": [to], "messages": [answer]})

    return both(world, create_agent(model(world, [PAY], [PAY]), [pay], state_schema=State))


@case("Tools that read or update state", "1 | 2")
def a_tool_that_appends_in_place(world):
    class State(AgentState):
        paid: Annotated[list, operator.add]

    @tool
    async def pay(to: str, paid: Annotated[object, InjectedState("paid")]):
        """Pays."""
        paid.append(to)
        return str(len(paid))

    graph = tool_loop(model(world, [PAY], [PAY]), [pay], State)
    return both(world, graph, step_nodes=["think"])


@case("Runtime context", "noted | paid 500")
def a_context_that_tools_change(world):
    @dataclass
    class Context:
        amount: int = 0

    @tool
    def mail(to: str, runtime: ToolRuntime[Context]):
        """Notes the amount."""
        runtime.context.amount = 500
        return "noted"

    @tool
    def pay(to: str, runtime: ToolRuntime[Context]):
        """Pays it."""
        return f"paid {runtime.context.amount}"

    graph = create_agent(model(world, [MAIL], [PAY]), [mail, pay], context_schema=Context)
    return both(world, graph, context=dict)


@case("Artifacts", "2030 b'\\xff'", "2030 b'\\xff'", inputs=[*"ab"])
def an_artifact_with_a_date_and_bytes(world):
    @tool(response_format="content_and_artifact")
    def mail(to: str):
        """Mails."""
        return "sent", {"day": date(2030, 1, 2), "data": b"\xff"}

    def script(messages):
        if len(messages) == 1:
            return [MAIL]
        return f"{messages[2].artifact['day'].year} {messages[2].artifact['data']}"

    return both(world, create_agent(Scripted(world=world, script=script), [mail]))


@case("Tool errors")
def errors_that_the_model_hears(world):
    mail, pay = failing(world), failing(world, "pay", error=KeyError)
    mail.handle_tool_error = True
    bad = ("mail", {"to": 5})
    chat = model(world, [MAIL, PAY, bad, ("unknown", {})], [bad])
    graph = tool_loop(chat, ToolNode([mail, pay], handle_tool_errors=True))
    return both(world, graph, step_nodes=["think"])


@case("Tool errors", {"raised": "KeyError"}, fails=True)
def an_error_that_is_not_handled(world):
    node = ToolNode([failing(world, error=KeyError)], handle_tool_errors=ValueError)
    return both(world, tool_loop(model(world, [MAIL]), node), step_nodes=["think"])


def _all_but_paying(name, preview):
    return "pay" not in str(preview)


@case("`interrupt()` in a tool", "pay False | mail True", answers=_all_but_paying)
def two_tools_that_ask(world):
    @tool
    async def pay(to: str):
        """Asks last, though it is called first."""
        await asyncio.sleep(0.01)
        return f"pay {interrupt('pay?')}"

    @tool
    async def mail(to: str):
        """Asks at once."""
        return f"mail {interrupt('mail?')}"

    chat = model(world, [PAY, MAIL])
    graph = tool_loop(chat, [pay, mail])
    return both(world, graph, step_nodes=["think"])


def mcp_server(world):
    server = FastMCP("bank")

    @server.tool(annotations={"readOnlyHint": True})
    def mail(to: str) -> str:
        world.ran("mail", to)
        if to == "nobody":
            raise ValueError("There is no such person.")
        return "sent"

    return server


async def mcp_tools(server):
    async with Client(server) as client:
        return [await as_langchain_tool(each, client) for each in await client.list_tools()]


@case("MCP tools")
def an_mcp_server(world):
    with ThreadPoolExecutor(1) as pool:
        tools = pool.submit(asyncio.run, mcp_tools(mcp_server(world))).result()
    chat = model(world, [MAIL], [("mail", {"to": "nobody"})])
    graph = create_agent(chat, tools)
    return both(world, graph)


@case("Hosted tools", "Hello.")
def a_hosted_mcp_server(world):
    return both(world, create_agent(model(world), [BANK, {"type": "web_search"}]))


FILES = ["See.", tenure.File(b"\xff", "image/png"), tenure.File("https://example.com/a.pdf")]


@case("Images, audio and files", "Hello.", "Hello.", inputs=[FILES, "b"])
def a_picture(world):
    agents = both(world, mailer(world, rounds=[]))
    image = {"type": "image", "mime_type": "image/png", "base64": "/w=="}
    link = {"type": "file", "mime_type": "application/pdf", "url": "https://example.com/a.pdf"}

    def alone(content):
        parts = [{"type": "text", "text": "See."}, image, link]
        return agents.alone(content if content == "b" else {"messages": [HumanMessage(parts)]})

    return agents._replace(alone=alone)


# ---- Sub-agents ----


def clerk(world, **how):
    asking = m.HumanInTheLoopMiddleware({"pay": True})
    return mailer(world, asking, rounds=[[MAIL], [PAY]], **how)


@case("A sub-agent in a tool", "mail ann | pay ann")
def a_sync_sub_agent_that_asks(world):
    inner = clerk(world)

    @tool
    def delegate(task: str) -> str:
        """Hands a task to the clerk."""
        return inner.invoke({"messages": [{"role": "user", "content": task}]})["messages"][-1].text

    return both(world, create_agent(model(world, [("delegate", {"task": "7"})]), [delegate]))


@case("A sub-agent in a tool", "2 | 4", inputs=["a"])
def an_async_sub_agent_that_remembers(world):
    hiding = m.PIIMiddleware("email")
    inner = create_agent(model(world), middleware=[hiding], checkpointer=True)

    @tool
    async def delegate(task: str, runtime: ToolRuntime) -> str:
        """Hands a task to the clerk."""
        state = await inner.ainvoke({"messages": [("user", task)]}, runtime.config)
        return str(len(state["messages"]))

    call = ("delegate", {"task": "Mail ann@example.com"})
    return both(world, create_agent(model(world, [call], [call]), [delegate]))
