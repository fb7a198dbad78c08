"""The ways in which an agent is put together, and what is added around it."""

import pydantic_ai as ai
from opentelemetry.sdk.trace import TracerProvider
from pydantic_ai import Agent, RunContext
from pydantic_ai import capabilities as c
from pydantic_ai.agent import WrapperAgent

from tenure.integrations.pydantic_ai import TenureDurability
from tests.integrations.with_pydantic_ai.kit import Cases, both, last_result, scripted, tool
from tests.integrations.with_pydantic_ai.run_cases import Refund

case = Cases()


def _paying(world, **options):
    model = scripted(world, ("pay", {}), last_result)
    return Agent(model, tools=[tool(world, "pay", requires_approval=True)], **options)


@case("`WrapperAgent` and agent specs", "ok")
def a_wrapper_agent(world):
    return both(world, WrapperAgent(_paying(world)), spec={"instructions": "Be brief."})


@case("Instrumentation", "ok")
def instrumented(world):
    settings = ai.InstrumentationSettings(tracer_provider=TracerProvider())
    return both(world, _paying(world, capabilities=[c.Instrumentation(settings)]))


@case("Tools that a capability adds", "ok")
def a_capability_made_for_each_run(world):
    def capability(ctx):
        return c.Toolset(ai.FunctionToolset([tool(world, "pay")]))

    return both(world, Agent(scripted(world, ("pay", {}), last_result), capabilities=[capability]))


@case("Sub-agents", "ok")
def agents_that_have_the_capability_already(world):
    own = {"name": "agent", "capabilities": [TenureDurability()]}
    clerk = Agent(scripted(world, ("mail", {}), last_result), tools=[tool(world, "mail")], **own)

    async def delegate() -> str:
        return (await clerk.run("go")).output

    return both(
        world, Agent(scripted(world, ("delegate", {}), last_result), tools=[delegate], **own)
    )


@case("Usage limits", "UsageLimitExceeded after 2")
def a_sub_agent_that_fails_still_counts(world):
    clerk = Agent(scripted(world, ("mail", {})), tools=[tool(world, "mail")])
    hooks = c.Hooks()

    @hooks.on.tool_execute_error
    async def report(ctx, *, call, tool_def, args, error):
        return f"{type(error).__name__} after {ctx.usage.requests}"

    async def delegate(ctx: RunContext) -> None:
        await clerk.run("go", usage=ctx.usage, usage_limits=ai.UsageLimits(request_limit=2))

    model = scripted(world, ("delegate", {}), last_result)
    return both(world, Agent(model, tools=[delegate], capabilities=[hooks]))


@case("`ToolReturn`, and files in a result", "Refund Refund")
def types_inside_a_tool_return(world):
    hooks = c.Hooks()

    @hooks.on.after_tool_execute
    async def describe(ctx, *, call, tool_def, args, result):
        return f"{type(result.return_value).__name__} {type(result.metadata).__name__}"

    tools = [tool(world, "pay", ai.ToolReturn(Refund(usd=1), metadata=Refund(usd=2)))]
    model = scripted(world, ("pay", {}), last_result)
    return both(world, Agent(model, tools=tools, capabilities=[hooks]))


@case("Hooks", "cached")
def hooks_that_answer_for_a_tool_and_reject_a_response(world):
    hooks = c.Hooks()

    @hooks.on.before_tool_execute
    async def skip(ctx, *, call, tool_def, args):
        raise ai.SkipToolExecution("cached")

    @hooks.on.after_model_request
    async def reject(ctx, *, request_context, response):
        if response.text == "rude":
            raise ai.ModelRetry("Be polite.")
        return response

    model = scripted(world, "rude", ("pay", {}), last_result)
    return both(world, Agent(model, tools=[tool(world, "pay")], capabilities=[hooks]))


@case("Output functions", 10)
def a_union_of_output_functions(world):
    def double(x: int) -> int:
        world.ran("double", x)
        return 2 * x

    model = scripted(world, '{"result": {"kind": "double", "data": {"x": 5}}}')
    return both(world, Agent(model, output_type=ai.PromptedOutput([double, Refund])))
