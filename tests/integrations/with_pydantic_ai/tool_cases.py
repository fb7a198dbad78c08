"""Tools, toolsets, approvals and MCP."""

import asyncio
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar, Generic, TypeVar

import pydantic_ai as ai
from pydantic import BaseModel, SecretStr
from pydantic_ai import Agent, FunctionToolset, RunContext
from pydantic_ai import capabilities as c

from tests.integrations.with_pydantic_ai.kit import (
    Cases,
    both,
    hears_of_edit,
    last_result,
    scripted,
    tool,
)

T = TypeVar("T")

case = Cases()


class Page(BaseModel, Generic[T]):
    items: list[T]


def paying(world, *calls):
    return scripted(world, *(calls or [("pay", {"x": 5})]), last_result)


@case("Function tools", "mailed", "mailed", inputs=["go", "again"])
def parallel_sync_and_sequential_tools(world):
    def note(text: str) -> str:
        world.ran("note", text)
        return "noted"

    calls = [("note", {"text": "a"}), ("pay", {"x": 1}), ("mail", {})]
    tools = [note, tool(world, "pay"), tool(world, "mail", "mailed", sequential=True)]
    return both(world, Agent(scripted(world, calls, last_result, "mailed"), tools=tools))


@case("Function tools", "Page[date] of date")
def a_result_keeps_its_type(world):
    hooks = c.Hooks()

    @hooks.on.after_tool_execute
    async def describe(ctx, *, call, tool_def, args, result):
        return f"{type(result).__name__} of {type(result.items[0]).__name__}"

    tools = [tool(world, "pay", Page[date](items=[date(2020, 1, 2)]))]
    return both(world, Agent(paying(world), tools=tools, capabilities=[hooks]))


@case("`ToolReturn`, and files in a result", "seen", "seen", inputs=["go", "again"])
def rich_results(world):
    image = ai.BinaryImage(b"\xff\xfe png", media_type="image/png")
    rich = ai.ToolReturn("shot", content=["Here:", image], metadata={"id": 7})
    tools = [tool(world, "shoot", rich), tool(world, "load", {"file": image})]
    return both(world, Agent(scripted(world, [("shoot", {}), ("load", {})], "seen"), tools=tools))


@case("`ModelRetry`, `ToolFailed` and retry limits", "Closed.")
def failures_that_the_model_hears(world):
    tools = [
        tool(world, "pay", ai.ModelRetry("Less.")),
        tool(world, "mail", ai.ToolFailed("Closed.")),
    ]
    calls = ("pay", {"x": "many"}), ("nope", {}), ("pay", {"x": 1}), ("mail", {})
    return both(world, Agent(paying(world, *calls), tools=tools, retries=3))


@case("`ModelRetry`, `ToolFailed` and retry limits", {"raised": "ToolRetriesExceeded"}, fails=True)
def too_many_retries(world):
    model = paying(world, ("pay", {"x": 1}), ("pay", {"x": 2}))
    return both(world, Agent(model, tools=[tool(world, "pay", ai.ModelRetry("Less."))]))


@case("Hooks", "KeyError")
def a_hook_recovers_from_a_tools_error(world):
    hooks = c.Hooks()

    @hooks.on.before_tool_execute
    async def double(ctx, *, call, tool_def, args):
        return {"x": args["x"] * 2}

    @hooks.on.tool_execute_error
    async def recover(ctx, *, call, tool_def, args, error):
        return type(error).__name__

    return both(
        world, Agent(paying(world), tools=[tool(world, "pay", KeyError("x"))]), capabilities=[hooks]
    )


@case("Tool timeouts", "gave up")
def a_read_only_tool_times_out(world):
    async def look() -> str:
        await asyncio.Event().wait()

    model = scripted(world, ("look", {}), "gave up")
    agent = Agent(model, tools=[ai.Tool(look, timeout=0.01)])
    return both(world, agent, tenure={"read_only": ["lo*"]})


@case(
    "Approvals",
    "This call was denied, and did not run. The reason given: Too much.",
    answers={"mail": "Too much."},
)
def one_approved_and_one_denied(world):
    tools = [tool(world, name, requires_approval=True) for name in ("pay", "mail")]
    return both(world, Agent(paying(world, [("pay", {"x": 5}), ("mail", {})]), tools=tools))


@case("Approvals", "Paid.", answers={"pay": {"x": 2}}, differs=hears_of_edit("pay", {"x": 2}))
def edited(world):
    model = scripted(world, ("pay", {"x": 5}), "Paid.")
    return both(world, Agent(model, tools=[tool(world, "pay", requires_approval=True)]))


@case("Approvals", "ok")
def asked_by_a_tool_and_by_a_toolset(world):
    def mail(ctx: RunContext) -> str:
        if not ctx.tool_call_approved:
            raise ai.ApprovalRequired
        world.ran("mail")
        return "sent"

    guarded = FunctionToolset([tool(world, "pay")]).approval_required(lambda c, t, a: a["x"] > 1)
    model = paying(world, ("mail", {}), ("pay", {"x": 1}), ("pay", {"x": 5}))
    return both(world, Agent(model, tools=[mail], toolsets=[guarded]))


@case("`args_validator`", "ok")
def a_check_of_arguments_is_not_repeated(world):
    def check(ctx, x):
        world.ran("check", x)
        if x > 9:
            raise ai.ModelRetry("Less.")
        if not ctx.tool_call_approved:
            raise ai.ApprovalRequired

    model = paying(world, ("pay", {"x": 10}), ("pay", {"x": 5}))
    return both(world, Agent(model, tools=[tool(world, "pay", args_validator=check)]))


_RESULTS = {"result of build": {"result": "built"}, "result of locate": "No signal."}


@case("`CallDeferred` and external tools", "No signal.", answers=_RESULTS)
def results_from_elsewhere(world):
    build = tool(world, "build", ai.CallDeferred(metadata={"job": 1}))
    external = ai.ExternalToolset([ai.ToolDefinition(name="locate")])
    model = paying(world, ("build", {}), ("locate", {}))
    return both(world, Agent(model, tools=[build], toolsets=[external]))


@case("`HandleDeferredToolCalls`", "ok")
def the_agents_own_handler_goes_first(world):
    own = c.HandleDeferredToolCalls(lambda ctx, asked: asked.build_results(approve_all=True))
    tools = [tool(world, "pay", requires_approval=True)]
    return both(world, Agent(paying(world), tools=tools, capabilities=[own]))


@case("`HandleDeferredToolCalls` with a resume token", refused="HandleDeferredToolCalls")
def a_handler_with_a_token(world):
    own = c.HandleDeferredToolCalls(lambda ctx, requests, token: None)
    return both(world, Agent(paying(world), capabilities=[own]))


@dataclass
class Account:
    key: SecretStr
    refund: int = 0
    log: list = field(default_factory=list)


@case("Changes to `deps`", "500 ['a', 'b']")
def deps_change(world):
    agent = Agent(paying(world, [("add", {"to": "a"}), ("add", {"to": "b"})], ("refund", {})))

    @agent.tool
    async def add(ctx: RunContext[Account], to: str) -> None:
        ctx.deps.refund += 250
        ctx.deps.log.append(to)

    @agent.tool(requires_approval=True)
    def refund(ctx: RunContext[Account]) -> str:
        return f"{ctx.deps.refund} {sorted(ctx.deps.log)}"

    return both(world, agent, deps=lambda turn: Account(SecretStr("key")))


@case("Changes to `ctx.messages`", "ok")
def messages_change(world):
    agent = Agent(paying(world, ("forget", {}), ("pay", {})), tools=[tool(world, "pay")])

    @agent.tool
    def forget(ctx: RunContext) -> None:
        ctx.messages[0].parts[0].content += " [forgotten]"

    return both(world, agent)


@case("Toolsets: combined, prefixed, renamed, filtered, prepared", "ok")
def built_in_wrappers(world):
    bank = FunctionToolset([tool(world, "pay"), tool(world, "rob")], instructions="Be exact.")
    bank = bank.filtered(lambda ctx, tool: tool.name != "rob").prefixed("bank")
    post = FunctionToolset([tool(world, "mail")], id="post").renamed({"send": "mail"})
    post = ai.CombinedToolset([post.prepared(lambda ctx, tools: tools)])
    model = paying(world, ("bank_pay", {}), ("send", {}))
    return both(world, Agent(model, toolsets=[bank]), toolsets=[post])


@case("`ctx.cancel`", {"raised": "RunCancelled"}, fails=True)
def a_tool_cancels_the_run(world):
    async def pay(ctx: RunContext, x: int):
        world.ran("check")
        ctx.cancel()
        await asyncio.Event().wait()

    return both(world, Agent(paying(world), tools=[pay]))


@case("`ctx.cancel`", {"raised": "RunCancelled"}, fails=True)
def a_sync_tool_cancels_the_run(world):
    def pay(ctx: RunContext, x: int):
        world.ran("check")
        ctx.cancel()

    return both(world, Agent(paying(world), tools=[pay]))


@case("Dynamic toolsets", "ok")
def dynamic_toolsets(world):
    agent = Agent(paying(world, ("pay", {}), ("mail", {})))
    agent.toolset(lambda ctx: FunctionToolset([tool(world, "pay")]))
    agent.toolset(id="post", per_run_step=False)(lambda ctx: FunctionToolset([tool(world, "mail")]))
    return both(world, agent)


@case("Your own toolsets and wrappers", "ok!")
def a_wrapper_that_acts(world):
    class Audited(ai.WrapperToolset):
        async def call_tool(self, name, tool_args, ctx, tool):
            world.ran("audit", name)
            return await super().call_tool(name, tool_args, ctx, tool) + "!"

    toolset = Audited(FunctionToolset([tool(world, "pay")]))
    return both(world, Agent(paying(world), toolsets=[toolset]))


@case("Tools that a capability adds", "ok")
def tools_of_capabilities(world):
    class Adds(c.AbstractCapability):
        def get_wrapper_toolset(self, toolset):
            return ai.CombinedToolset([toolset, FunctionToolset([tool(world, "pay")])])

    capabilities = [Adds(), c.Toolset(FunctionToolset([tool(world, "mail")]))]
    model = paying(world, ("mail", {}), ("pay", {}))
    return both(world, Agent(model, capabilities=capabilities))


@case("Tool search and capabilities loaded on demand", "ok")
def loaded_on_demand(world):
    post = c.Capability(
        id="post", description="Mail.", tools=[tool(world, "mail")], defer_loading=True
    )
    calls = ("search_tools", {"queries": ["pay"]}), ("load_capability", {"id": "post"})
    model = paying(world, *calls, ("pay", {}), ("mail", {}))
    tools = [tool(world, "pay", defer_loading=True)]
    return both(world, Agent(model, tools=tools, capabilities=[post]))


@case("`ctx.enqueue`", "Hurry.")
def a_tool_enqueues(world):
    def pay(ctx: RunContext, x: int) -> str:
        ctx.enqueue("Hurry.")
        return "paid"

    return both(world, Agent(paying(world), toolsets=[FunctionToolset([pay])]))


def shop(world, **options):
    from fastmcp import FastMCP
    from fastmcp.exceptions import ToolError
    from pydantic_ai.mcp import MCPToolset

    server = FastMCP("shop")

    @server.tool(annotations={"readOnlyHint": True})
    async def read(path: str) -> dict:
        world.ran("read", path)
        if path == "missing":
            raise ToolError("No such file.")
        return {"text": path}

    return MCPToolset(server, **options)


@case("MCP servers", '{"text": "a"}')
def an_mcp_server(world):
    model = paying(world, ("read", {"path": "missing"}), ("read", {"path": "a"}))
    return both(world, Agent(model, toolsets=[shop(world)]))


@dataclass
class Count:
    n: int = 0


@case("Capability state", "2")
def a_tool_writes_to_its_capabilitys_state(world):
    class Counts(c.AbstractCapability):
        id = "counts"
        count: ClassVar[c.CapabilityState[Count]] = c.CapabilityState(Count, tool_access="copy")

        def get_toolset(self):
            async def add(ctx: RunContext) -> str:
                self.count(ctx).n += 1
                return str(self.count(ctx).n)

            return FunctionToolset([add])

    return both(world, Agent(paying(world, ("add", {}), ("add", {})), capabilities=[Counts()]))


@case("Workspaces", "ab")
def a_workspace(world):
    folder = TemporaryDirectory()
    Path(folder.name, "log").touch()

    async def log(ctx: RunContext, text: str) -> str:
        await ctx.workspace.write_text("log", await ctx.workspace.read_text("log") + text)
        return Path(folder.name, "log").read_text()

    model = paying(world, ("log", {"text": "a"}), ("log", {"text": "b"}))
    return both(world, Agent(model, tools=[log], capabilities=[c.LocalWorkspace(folder.name)]))


@case("Tools with `durable=False`", 7)
def an_unrecorded_tool_submits_the_output(world):
    async def finish(ctx: RunContext) -> None:
        await ctx.submit_output("final_result", {"response": 7})

    tools = [ai.Tool(finish, durable=False)]
    return both(world, Agent(scripted(world, ("finish", {})), tools=tools, output_type=int))
