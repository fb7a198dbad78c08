"""The SDK's features for tools."""

import asyncio
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Generic, TypeVar

import agents as sdk
from agents import Agent, RunContextWrapper, function_tool
from agents import ToolGuardrailFunctionOutput as Verdict
from agents.testing import function_call
from openai.types import responses
from openai.types.responses.response_output_item import McpApprovalRequest, McpCall
from pydantic import BaseModel, SecretStr

from tests.integrations.differential import Case
from tests.integrations.with_openai_agents.scripted import Scripted, both, call, echo

T = TypeVar("T")
BANK = {"type": "mcp", "server_label": "bank", "server_url": "https://bank.invalid"}
ASKS_TO_PAY = McpApprovalRequest(
    id="ask", type="mcp_approval_request", name="pay", arguments="{}", server_label="bank"
)


class Page(BaseModel, Generic[T]):
    items: list[T]


class Receipt(BaseModel):
    day: date
    amount: int


@dataclass
class Account:
    refund: int = 0
    notes: list = field(default_factory=list)
    key: SecretStr = field(default_factory=lambda: SecretStr("hunter2"))


def paying(world, **how):
    def pay(usd: int = 5000) -> str:
        world.ran("pay", usd)
        return f"paid {usd}"

    return function_tool(pay, **how)


def with_tools(world, tools, *replies, **options):
    return both(world, Agent("a", model=Scripted(world, *replies, echo), tools=tools), **options)


def parallel_calls(world):
    return with_tools(world, [paying(world)], [call("pay", "1", usd=1), call("pay", "2", usd=2)])


def tool_made_by_hand(world):
    async def invoke(context: RunContextWrapper, arguments):
        world.ran(type(context).__name__, arguments)
        raise ValueError("It has no failure function.")

    return with_tools(world, [sdk.FunctionTool("raw", "", {}, invoke)], call("raw"))


def approval(world):
    calls = [call("pay", "1", usd=1), call("pay", "2", usd=2)]
    return with_tools(world, [paying(world, needs_approval=True)], calls)


def approval_policy(world):
    async def is_large(context, arguments, id):
        return arguments.get("usd", 0) > 100

    calls = [call("pay", "small", usd=1), call("pay", "default"), call("pay", "text", usd="9")]
    return with_tools(world, [paying(world, needs_approval=is_large, strict_mode=False)], calls)


def failures(world):
    def fail(why: str):
        world.ran("fail", why)
        raise KeyError(why)

    def explain(context, error):
        return f"{type(error).__name__}: {error}"

    own = function_tool(fail, name_override="own", failure_error_function=explain)
    wrong = [call("own", "bad", why=1), function_call("own", "{", call_id="worse")]
    calls = [call("fail", why="a"), call("own", why="b"), *wrong]
    return with_tools(world, [function_tool(fail), own], calls, call("own", "again", why=1))


def failure_that_ends_the_run(world):
    @function_tool(failure_error_function=None)
    def fail():
        raise KeyError("no")

    return with_tools(world, [fail], call("fail"))


def error_formatter(world):
    @function_tool
    def fail():
        raise KeyError("no")

    config = sdk.RunConfig(
        tool_error_formatter=lambda about: f"{about.kind} in {about.tool_name}",
        tool_not_found_behavior="return_error_to_model",
    )
    return with_tools(world, [fail], [call("fail"), call("missing")], run_config=config)


def timeouts(world):
    async def slow():
        await asyncio.Event().wait()

    late = {"name_override": "late", "timeout_error_function": lambda context, error: "Late."}
    tools = [function_tool(slow, timeout=0.01), function_tool(slow, timeout=0.01, **late)]
    marks = {"read_only": ["slow"], "idempotent": ["late"]}
    return with_tools(world, tools, call("late"), call("slow"), tenure=marks)


def context_changes(world):
    @function_tool
    def assess(context: RunContextWrapper[Account]):
        context.context.refund = 500
        context.context.notes.append(date(2030, 1, 2))

    def is_assessed(context, agent):
        return bool(context.context.refund)

    @function_tool(needs_approval=True, is_enabled=is_assessed)
    def refund(context: RunContextWrapper[Account]):
        return f"{context.context.refund} on {context.context.notes[0]:%d %B}"

    return with_tools(world, [assess, refund], call("assess"), call("refund"), context=Account)


def typed_results(world):
    receipt = Receipt(day=date(2030, 1, 2), amount=5)

    class Plain:
        def __str__(self):
            return "a plain object"

    results = {
        "page": Page[Receipt](items=[receipt]),
        "mixed": {1: (b"\xff", date(2030, 1, 2))},
        "none": None,
        "plain": Plain(),
        "client": asyncio.Lock,
        "parts": [sdk.ToolOutputText(text="a"), sdk.ToolOutputImage(image_url="data:image/png,")],
    }

    @function_tool
    def get(what: str):
        return results[what]

    @function_tool(output_type=Receipt)
    def bill():
        return receipt

    calls = [call("get", what, what=what) for what in results]
    return with_tools(world, [get, bill], [*calls, call("bill")])


def tool_guardrails(world):
    @sdk.tool_input_guardrail
    def not_bob(data):
        world.ran("check", data.context.tool_arguments)
        return (
            Verdict.reject_content("No.")
            if "bob" in data.context.tool_arguments
            else Verdict.allow()
        )

    @sdk.tool_output_guardrail
    def no_ssn(data):
        is_secret = isinstance(data.output, dict) and isinstance(data.output["ssn"], bytes)
        return Verdict.reject_content("Withheld.") if is_secret else Verdict.allow()

    @function_tool(tool_input_guardrails=[not_bob], tool_output_guardrails=[no_ssn])
    def find(name: str):
        world.ran("find", name)
        return {"ssn": b"123"}

    return with_tools(world, [find], [call("find", "1", name="bob"), call("find", name="ann")])


def result_as_output(world):
    @function_tool
    def bill():
        return Receipt(day=date(2030, 1, 2), amount=5)

    def decide(context, results):
        return sdk.ToolsToFinalOutputResult(True, f"{results[0].output.day:%d %B}")

    model = Scripted(world, call("bill"))
    return both(world, Agent("a", model=model, tools=[bill], tool_use_behavior=decide))


def namespaces(world):
    pay = replace(paying(world), defer_loading=True)
    tools = [
        *sdk.tool_namespace(name="bank", description="Pays.", tools=[pay]),
        sdk.ToolSearchTool(),
    ]
    return with_tools(world, tools, function_call("pay", {"usd": 1}, call_id="1", namespace="bank"))


def programmatic_calls(world):
    program = responses.Response.construct(
        output=[
            {"type": "program", "id": "p", "call_id": "p", "code": "pay()", "fingerprint": "f"},
            call("pay", usd=1).to_dict() | {"caller": {"type": "program", "caller_id": "p"}},
        ]
    ).output
    tools = [paying(world, allowed_callers=["programmatic"]), sdk.ProgrammaticToolCallingTool()]
    return with_tools(world, tools, program)


def custom_tool(world):
    def run(context, text):
        world.ran("sql", text)
        return 3

    def decide(context, item):
        world.ran("decide")
        return {"approve": True}

    tool = sdk.CustomTool("sql", "Runs SQL.", run, needs_approval=True, on_approval=decide)
    asks = responses.ResponseCustomToolCall(
        type="custom_tool_call", call_id="1", name="sql", input="x"
    )
    return with_tools(world, [tool], asks)


def hosted_tools(world):
    searched = responses.ResponseFunctionWebSearch(
        id="w", type="web_search_call", status="completed", action={"type": "search", "query": "q"}
    )
    tools = [
        sdk.WebSearchTool(),
        sdk.FileSearchTool(["store"]),
        sdk.CodeInterpreterTool({"type": "code_interpreter", "container": {"type": "auto"}}),
        sdk.ImageGenerationTool({"type": "image_generation"}),
        sdk.ShellTool(environment={"type": "container_auto"}),
    ]
    return both(world, Agent("a", model=Scripted(world, [searched, "Found."]), tools=tools))


def hosted_mcp(world, decide=None):
    done = McpCall(id="c", type="mcp_call", name="pay", arguments="{}", server_label="bank")
    model = Scripted(world, ASKS_TO_PAY, [done, "Paid."], "Yes.")
    return both(world, Agent("a", model=model, tools=[sdk.HostedMCPTool(BANK, decide)]))


def hosted_mcp_callback(world):
    return hosted_mcp(world, lambda request: world.ran("decide") or {"approve": True})


def refused(tool):
    def build(world):
        inner = Agent("inner", tools=[tool])
        return both(world, Agent("a", handoffs=[Agent("b", tools=[inner.as_tool("inner", "")])]))

    build.__name__ = type(tool).__name__
    return Case(
        f"`{build.__name__}`{ON_THIS_HOST.get(type(tool), '')}", build, refused=build.__name__
    )


ON_THIS_HOST = {sdk.ShellTool: " with an executor"}

CASES = [
    Case("Function tools", parallel_calls, expect=["paid 2"]),
    Case("Function tools", tool_made_by_hand, fails=True),
    Case("`needs_approval`", approval, answers=lambda name, asked: asked["usd"] == 2 or "No."),
    Case("`needs_approval`", approval_policy, answers={"pay": False}),
    Case("Tool failures", failures),
    Case("Tool failures", failure_that_ends_the_run, fails=True),
    Case("Tool failures", error_formatter),
    Case("Tool timeouts", timeouts, expect=["Tool 'slow' timed out after 0.01 seconds."]),
    Case("Run context", context_changes, expect=["500 on 02 January"]),
    Case("Typed and rich tool results", typed_results, expect=['{"day":"2030-01-02","amount":5}']),
    Case("Tool guardrails", tool_guardrails, expect=["Withheld."]),
    Case("`tool_use_behavior`", result_as_output, expect=["02 January"]),
    Case("Tool search and programmatic calls", namespaces, expect=["paid 1"]),
    Case("Tool search and programmatic calls", programmatic_calls, expect=["paid 1"]),
    Case("`CustomTool`", custom_tool, expect=["3"]),
    Case("Hosted tools", hosted_tools, ["go", "more"], expect=["Found."] * 2),
    Case("`HostedMCPTool`", hosted_mcp, ["go", "sure?"], expect=["Paid.", "Yes."]),
    Case("`HostedMCPTool`", hosted_mcp_callback, expect=["Paid."]),
    refused(sdk.ComputerTool(lambda run_context: None)),
    refused(sdk.ApplyPatchTool(editor=None)),
    refused(sdk.LocalShellTool(print)),
    refused(sdk.ShellTool(print)),
]
