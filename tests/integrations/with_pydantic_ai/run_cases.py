"""Prompts, outputs, models, sub-agents and the options of a run."""

from dataclasses import dataclass, field
from datetime import date

import pydantic_ai as ai
from pydantic import BaseModel
from pydantic_ai import Agent, RunContext
from pydantic_ai import capabilities as c
from pydantic_ai import durable_exec as engine
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

import tenure
from tests.integrations.with_pydantic_ai.kit import Cases, asking, both, last_result, scripted, tool

case = Cases()

TWICE = ["go", "again"]
PNG = b"\x89PNG\xff\xfe" * 40


class Refund(BaseModel):
    usd: int
    on: date = date(2020, 1, 2)


REFUND = {"usd": 5, "on": "2020-01-02"}


@case("Instructions, system prompts and model settings", "a", "b", inputs=TWICE)
def prompts(world):
    agent = Agent(scripted(world, "a", "b"), instructions="Be brief.", system_prompt="Be kind.")
    agent.instructions(lambda ctx: f"Serve {ctx.deps}.")
    agent.system_prompt(dynamic=True)(lambda ctx: f"Asked: {ctx.prompt}")
    settings = {"temperature": 0.5}
    return both(world, agent, deps=lambda turn: "Ann", model_settings=settings, instructions="Go.")


@case("Thinking", "a", "b", inputs=TWICE)
def thinking(world):
    return both(world, Agent(scripted(world, [ai.ThinkingPart("Hm."), "a"], "b")))


_FILES = [
    "Look.",
    tenure.File(PNG, "image/png"),
    tenure.File(b"%PDF", "application/pdf", "bill.pdf"),
    tenure.File("https://example.com/a.mp3", "audio/mpeg"),
]


@case("Images, audio and files in an input", "a", "b", inputs=[_FILES, "again"])
def files(world):
    parts = [
        "Look.",
        ai.BinaryImage(PNG, media_type="image/png"),
        ai.BinaryContent(b"%PDF", media_type="application/pdf"),
        ai.AudioUrl("https://example.com/a.mp3"),
    ]
    agent = Agent(scripted(world, "a", "b"))
    return both(world, agent, prompt=lambda content: content if content == "again" else parts)


@case("Structured output", REFUND, REFUND, inputs=TWICE)
def tool_output(world):
    model = scripted(world, ("final_result", {"usd": "x"}), ("final_result", {"usd": 5}))
    return both(world, Agent(model, output_type=Refund))


@case("Structured output", REFUND)
def prompted_output(world):
    return both(world, Agent(scripted(world, '{"usd": 5}')), output_type=ai.PromptedOutput(Refund))


@case("Output validators", "long enough")
def output_validator(world):
    agent = Agent(scripted(world, "short", "long enough"))

    @agent.output_validator
    def is_long(output: str) -> str:
        if len(output) < 9:
            raise ai.ModelRetry("More.")
        return output

    return both(world, agent)


def _refunding(world):
    def refund(usd: int) -> Refund:
        world.ran("refund", usd)
        if usd > 5:
            raise ai.ModelRetry("Less.")
        return Refund(usd=usd)

    return refund


@case("Output functions", REFUND)
def output_function(world):
    model = scripted(world, ("final_result", {"usd": 9}), ("final_result", {"usd": 5}))
    return both(world, Agent(model, output_type=_refunding(world)))


@case("Output functions", REFUND)
def text_output_function(world):
    def parse(text: str) -> Refund:
        return _refunding(world)(int(text))

    return both(world, Agent(scripted(world, "9", "5"), output_type=ai.TextOutput(parse)))


@case("`end_strategy`", REFUND)
def tools_beside_the_output(world):
    model = scripted(world, [("final_result", {"usd": 5}), ("mail", {})])
    tools = [tool(world, "mail")]
    return both(world, Agent(model, tools=tools, output_type=Refund, end_strategy="exhaustive"))


@case("History processors", "a", "b", "b", inputs=[*TWICE, "more"])
def history_processor(world):
    trim = c.ProcessHistory(lambda messages: messages[-3:])
    return both(world, Agent(scripted(world, "a", "b"), capabilities=[trim]))


@case("Sub-agents", "a", "a", inputs=TWICE)
def a_summariser_in_a_history_processor(world):
    summariser = Agent(scripted(world, "In short: go.", name="small"))

    async def summarise(messages):
        if len(messages) == 1:
            return messages
        summary = (await summariser.run("Sum up.")).output
        return [ai.ModelRequest.user_text_prompt(summary), messages[-1]]

    return both(world, Agent(scripted(world, "a"), capabilities=[c.ProcessHistory(summarise)]))


@case("Compaction", "a", "a", inputs=TWICE)
def a_tool_asks_for_compaction(world):
    class Compacts(c.AbstractCapability):
        async def compact_history(self, ctx, request):
            asked = request.conversation_request
            prompt = [ai.ModelRequest.user_text_prompt(f"Sum up: {request.focus}.")]
            summary = await asked.model.request(prompt, asked.settings, asked.parameters)
            part = ai.CompactionPart(content=summary.text)
            messages = [ai.ModelResponse([part]), ai.ModelRequest.user_text_prompt("Go on.")]
            return c.CompactionResult(messages=messages, part=part, handler="compacts")

    def tidy(ctx: RunContext) -> None:
        ctx.request_compaction(focus="orders")

    model = scripted(world, lambda sent: ("tidy", {}) if last_result(sent) == "go" else "a")
    return both(world, Agent(model, tools=[tidy], capabilities=[Compacts()]))


@dataclass
class Notes:
    sent: list = field(default_factory=list)


def _delegating(world, *calls):
    replies = ("mail", {}), ("pay", {}), ("final_result", {"usd": 5})
    tools = [tool(world, "pay", requires_approval=True)]
    model = scripted(world, *replies, name="clerk")
    clerk = Agent(model, tools=tools, output_type=_refunding(world), capabilities=[asking(world)])

    @clerk.tool
    def mail(ctx: RunContext[Notes]) -> None:
        world.ran("mail")
        ctx.deps.sent.append("mail")

    async def delegate(ctx: RunContext, task: str) -> str:
        done = await clerk.run(task, deps=(notes := Notes()), usage=ctx.usage)
        return f"{done.output.on.year} {notes.sent}"

    return Agent(scripted(world, *calls, last_result), tools=[delegate, tool(world, "log")])


@case("Sub-agents", "2020 ['mail']")
def a_sub_agent_asks_and_resumes(world):
    return both(world, _delegating(world, ("delegate", {"task": "a"})))


@case("Sub-agents", "2020 ['mail']", ordered=False)
def two_sub_agents_at_once(world):
    calls = [("delegate", {"task": "a"}), ("delegate", {"task": "b"})]
    return both(world, _delegating(world, calls))


@case("Usage limits", {"raised": "UsageLimitExceeded"}, fails=True)
def a_sub_agents_requests_count(world):
    agent = _delegating(world, ("delegate", {"task": "a"}), ("log", {}))
    return both(world, agent, usage_limits=ai.UsageLimits(request_limit=5))


@case("Usage limits", "3 requests, 30 tokens, 2 calls")
def usage_after_a_hand_off(world):
    clerk = Agent(scripted(world, "done", name="clerk"))

    async def hand_off(ctx: RunContext, task: str) -> str:
        return (await clerk.run(task, usage=ctx.usage)).output

    class Reports(c.AbstractCapability):
        async def after_run(self, ctx, *, result):
            used = ctx.usage
            result.output = f"{used.requests} requests, {used.total_tokens} tokens"
            result.output += f", {used.tool_calls} calls"
            return result

    model = scripted(world, [("pay", {}), ("mail", {})], ("final_result", {"task": "a"}))
    tools = [tool(world, "pay"), tool(world, "mail")]
    agent = Agent(model, tools=tools, output_type=hand_off, capabilities=[Reports()])
    return both(world, agent, tenure={"stream": False})


def _down(world):
    return scripted(world, ai.ModelHTTPError(503, "down"), name="down")


@case("Fallback models", "spare")
def fallback_model(world):
    return both(world, Agent(FallbackModel(_down(world), scripted(world, "spare"))))


@case("Fallback models", "spare")
def model_fallback(world):
    fallback = c.ModelFallback(scripted(world, "spare"))
    return both(world, Agent(_down(world), capabilities=[fallback]))


@case("A model chosen for a run or a step", "large")
def a_model_for_each_step(world):
    small, large = scripted(world, ("pay", {})), scripted(world, "large")
    select = c.SelectModel(lambda ctx: large if ctx.run_step > 1 else small)
    return both(world, Agent(tools=[tool(world, "pay")], capabilities=[select]))


@case("A model chosen for a run or a step", "given")
def a_model_only_for_the_run(world):
    return both(world, Agent(), model=scripted(world, "given"))


@case("A model chosen for a run or a step", "LOUD")
def a_wrapper_around_the_agents_model(world):
    class Loud(WrapperModel):
        async def request(self, *args):
            response = await super().request(*args)
            response.parts[0].content = response.parts[0].content.upper()
            return response

    agent = Agent(scripted(world, "loud"))
    return both(world, agent, model=Loud(agent.model), tenure={"stream": False})


@case("Native tools", "a")
def native_tools(world):
    hosted = ai.MCPServerTool(id="bank", url="https://example.com/mcp")
    capabilities = [c.NativeTool(ai.WebSearchTool()), c.NativeTool(hosted)]
    return both(world, Agent(scripted(world, "a"), capabilities=capabilities))


@dataclass(kw_only=True)
class Paying(ai.CustomEvent):
    pass


@case("`event_stream_handler` and `ctx.emit`", ["FunctionToolCallEvent", "Paying"])
def events(world):
    async def pay(ctx: RunContext) -> str:
        await ctx.emit(Paying())
        return "paid"

    async def handler(ctx, stream):
        ctx.deps.sent += [
            type(event).__name__
            async for event in stream
            if isinstance(event, ai.FunctionToolCallEvent | Paying)
        ]

    agent = Agent(scripted(world, ("pay", {}), "a"), tools=[pay])

    @agent.output_validator
    def seen(ctx: RunContext[Notes], output):
        return ctx.deps.sent

    return both(world, agent, deps=lambda turn: Notes(), event_stream_handler=handler)


@case("`@durable_operation`", "7")
def a_durable_operation(world):
    class Looks(c.AbstractCapability):
        id = "looks"

        @c.durable_operation("look")
        async def look(self, ctx: RunContext) -> int:
            world.ran("look")
            return 7

        async def after_run(self, ctx, *, result):
            result.output = str(await self.look(ctx))
            return result

    return both(world, Agent(scripted(world, "a"), capabilities=[Looks()]))


@case("A run's `timeout`, `run_id` and `metadata`", "True 1")
def ids_are_the_same_on_a_replay(world):
    def remember(ctx: RunContext[Notes]) -> None:
        ctx.deps.sent += [ctx.run_id, ctx.conversation_id]

    def check(ctx: RunContext[Notes]) -> str:
        return f"{ctx.deps.sent == [ctx.run_id, ctx.conversation_id]} {ctx.metadata['a']}"

    model = scripted(world, ("remember", {}), ("check", {}), last_result)
    agent = Agent(model, tools=[remember, check])
    return both(world, agent, deps=lambda turn: Notes(), timeout=600, metadata={"a": 1})


def _refused(feature, keyword, value):
    def build(world):
        return both(world, Agent(scripted(world, "a")), **{keyword: value})

    build.__name__ = keyword
    case(feature, refused=keyword)(build)


_refused("`message_history`, `conversation`", "message_history", [])
_refused("`message_history`, `conversation`", "conversation", object())
_refused("`deferred_tool_results`", "deferred_tool_results", ai.DeferredToolResults())
_refused("`cancellation_token`", "cancellation_token", ai.CancellationToken())
_refused("`usage=`, `run_id=`", "usage", ai.RunUsage())
_refused("`usage=`, `run_id=`", "run_id", "a")


@case("Another durable-execution engine", refused="Other")
def another_engine(world):
    class Other(engine.BaseDurabilityCapability):
        engine_spec = engine.DurabilityEngineSpec(
            engine_name="Other", durable_unit_noun="step", durable_container_noun="flow"
        )
        in_durable_context = False

        def get_durable_operation_backend(self):
            raise NotImplementedError

    return both(world, Agent(scripted(world, "a")), capabilities=[Other()])
