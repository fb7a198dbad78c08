"""The SDK's features for agents, models and runs."""

import asyncio
from dataclasses import replace
from datetime import date

import agents as sdk
from agents import Agent, GuardrailFunctionOutput, RunConfig, Runner, function_tool, handoff
from agents.extensions import handoff_filters
from agents.realtime import RealtimeAgent
from agents.testing import ModelStep, assistant_message
from openai.types.responses import ResponseReasoningItem
from pydantic import BaseModel

import tenure
from tests.integrations.differential import Case
from tests.integrations.with_openai_agents.scripted import Scripted, both, call, echo, run_alone
from tests.integrations.with_openai_agents.tool_cases import Account, Receipt, paying


class Reason(BaseModel):
    why: str


def conversation(world):
    thought = ResponseReasoningItem(id="r", type="reasoning", summary=[], encrypted_content="x")
    agent = Agent(
        "a",
        instructions=lambda context, agent: f"You are {agent.name}.",
        prompt={"id": "stored"},
        model=Scripted(world, [thought, call("pay", usd=1)], "Paid.", "Yes."),
        model_settings=sdk.ModelSettings(temperature=0.5, tool_choice="required"),
        tools=[paying(world)],
    )
    return both(world, agent)


def files(world):
    def as_items(content):
        return (
            content
            if isinstance(content, str)
            else [
                {"type": "input_text", "text": "See"},
                {
                    "type": "input_image",
                    "image_url": "data:image/png;base64,YQ==",
                    "detail": "auto",
                },
                {"type": "input_audio", "input_audio": {"data": "Yg==", "format": "mp3"}},
                {
                    "type": "input_file",
                    "file_data": "data:application/pdf;base64,Yw==",
                    "filename": "c",
                },
                {"type": "input_file", "file_url": "https://files.invalid/d.pdf"},
            ]
        )

    return both(world, Agent("a", model=Scripted(world, "Seen.")), as_items=as_items)


FILES = [
    "See",
    tenure.File(b"a", "image/png"),
    tenure.File(b"b", "audio/mpeg"),
    tenure.File(b"c", "application/pdf", "c"),
    tenure.File("https://files.invalid/d.pdf", "application/pdf"),
]


def output_type(world):
    model = Scripted(world, '{"day": "2030-01-02", "amount": 5}')
    return both(world, Agent("a", model=model, output_type=Receipt))


def provider(world):
    class Provider(sdk.ModelProvider):
        def get_model(self, name):
            return models[name]

    models = {"small": Scripted(world, call("pay", usd=1), echo)}
    agent = Agent("a", model="small", tools=[paying(world)])
    return both(world, agent, run_config={"model_provider": Provider()})


def end_turn(world, stream=True):
    progress = ModelStep([assistant_message("Working.")], end_turn=False)
    agent = Agent("a", model=Scripted(world, progress, "Done."))
    return both(world, agent, tenure={"stream": stream})


def end_turn_unstreamed(world):
    return end_turn(world, stream=False)


def checkpoint(world):
    paused = ModelStep([assistant_message("Thinking.")], checkpoint_reason="paused")
    return both(world, Agent("a", model=Scripted(world, paused, "Done.")))


def retry_policy(world):
    retry = sdk.ModelRetrySettings(
        max_retries=1, backoff={"initial_delay": 0}, policy=lambda about: "odd" in str(about.error)
    )
    model = Scripted(world, ValueError("odd"), "Done.")
    return both(world, Agent("a", model=model, model_settings=sdk.ModelSettings(retry=retry)))


def input_filter(world):
    def only_the_last(data):
        return replace(data.model_data, input=data.model_data.input[-1:])

    config = RunConfig(call_model_input_filter=only_the_last)
    return both(world, Agent("a", model=Scripted(world, "Hi.")), run_config=config)


def max_turns(world, **options):
    model = Scripted(world, call("pay", "1", usd=1), call("pay", "2", usd=2))
    agent = Agent("a", model=model, tools=[paying(world, needs_approval=True)])
    return both(world, agent, max_turns=2, **options)


def error_handlers(world):
    return max_turns(world, error_handlers={"max_turns": lambda data: "Too long."})


def hooks(world):
    class Counting(sdk.RunHooks):
        async def on_tool_end(self, context, agent, tool, result):
            context.context.notes.append(f"{tool.name}: {result}")

    def notes(context, agent):
        return f"{context.context.notes} after {context.usage.total_tokens} tokens"

    model = Scripted(world, call("pay", usd=1), "Done.")
    agent = Agent("a", instructions=notes, model=model, tools=[paying(world)])
    return both(world, agent, context=Account, hooks=Counting())


def run_in_a_hook(world):
    """Its answer is cached, so a replay does not ask for it again."""
    writer, cache = Agent("writer", model=Scripted(world, "Be brief.")), []

    async def instructions(context, agent):
        cache[:] = cache or [(await Runner.run(writer, "Write them.")).final_output]
        return cache[0]

    return both(world, Agent("a", instructions=instructions, model=Scripted(world, "Hi.")))


def changed_by_a_hook(world):
    cars = Agent("cars", model=Scripted(world, call("pay", usd=1), echo), tools=[paying(world)])
    model = Scripted(world, call("pay", "own", usd=2), call("transfer_to_cars"))

    class Changing(sdk.AgentHooks):
        async def on_start(self, context, agent):
            agent.model, agent.handoffs, agent.tools = model, [cars], [paying(world)]

    return both(world, Agent("a", model=Scripted(world, "Unchanged."), hooks=Changing()))


def desk(world, way=lambda agent: agent, **options):
    model = Scripted(world, call("pay", usd=1), "cars")
    cars = Agent("cars", model=model, tools=[paying(world, needs_approval=True)])
    model = Scripted(world, call("transfer_to_cars", why="wheels"), "desk")
    return both(world, Agent("desk", model=model, handoffs=[way(cars)]), Account, **options)


def start_from_top(world):
    return desk(world, tenure={"start_from_top": True})


def handoff_callback(world):
    def escalate(context, reason):
        world.ran("escalate", reason.why)
        context.context.notes.append(reason)

    def way(agent):
        agent.instructions = lambda context, agent: str(context.context.notes)
        return handoff(agent, on_handoff=escalate, input_type=Reason)

    return desk(world, way)


def handoff_filter(world):
    return desk(world, lambda agent: handoff(agent, input_filter=handoff_filters.remove_all_tools))


def nested_history(world):
    return desk(world, run_config=RunConfig(nest_handoff_history=True))


def handoff_by_hand(world, **options):
    def way(agent):
        async def pick(context, arguments):
            return agent

        return sdk.Handoff("transfer_to_cars", "", {}, pick, "cars")

    return desk(world, way, **options)


def marked_handoff_by_hand(world):
    return handoff_by_hand(world, tenure={"read_only": ["transfer_*"]})


def guardrails(world):
    judge = Agent("judge", model=Scripted(world, lambda items: items[-1]["content"]))

    @sdk.input_guardrail(run_in_parallel=False)
    async def on_topic(context, agent, input):
        verdict = (await Runner.run(judge, input)).final_output
        return GuardrailFunctionOutput(judge, verdict == "bad")

    @sdk.output_guardrail
    def is_small(context, agent, output):
        world.ran("is_small", f"{output.day:%B}")
        return GuardrailFunctionOutput(date.min, output.amount > 5)

    model = Scripted(world, *(f'{{"day": "2030-01-02", "amount": {n}}}' for n in (5, 6, 4)))
    checks = {"input_guardrails": [on_topic], "output_guardrails": [is_small]}
    return both(world, Agent("a", model=model, output_type=Receipt, **checks))


def parallel_guardrail(world):
    @sdk.input_guardrail
    def passes(context, agent, input):
        world.ran("passes")
        return GuardrailFunctionOutput(None, False)

    agent = Agent("a", model=Scripted(world, call("pay", usd=1), echo), tools=[paying(world)])
    return both(world, agent, run_config=RunConfig(input_guardrails=[passes]))


def clerk(world):
    @function_tool
    def mail(context: sdk.RunContextWrapper[Account]):
        world.ran("mail")
        context.context.refund += 1

    model = Scripted(world, call("mail"), call("pay", usd=1), echo)
    return Agent("clerk", model=model, tools=[mail, paying(world, needs_approval=True)])


def boss(world, tool):
    def totals(context, agent):
        return f"{context.context.refund} mails, {context.usage.total_tokens} tokens"

    model = Scripted(world, call("clerk", input="order 7"), echo)
    return both(world, Agent("boss", instructions=totals, model=model, tools=[tool]), Account)


def as_tool(world):
    return boss(world, clerk(world).as_tool("clerk", ""))


def as_streaming_tool(world):
    async def extract(result):
        return result.final_output.upper()

    return boss(world, clerk(world).as_tool("clerk", "", extract, on_stream=lambda event: None))


def as_tool_with_bad_arguments(world):
    model = Scripted(world, call("clerk", "1", wrong=1), call("clerk", "2", wrong=1), "No.")
    return both(world, Agent("boss", model=model, tools=[clerk(world).as_tool("clerk", "")]))


def run_in_a_tool(world):
    agent = clerk(world)

    @function_tool(name_override="clerk")
    async def ask(input: str):
        result = await run_alone(world, agent, input, context=(own := Account()))
        return f"{result.final_output}, {own.refund} mail"

    return boss(world, ask)


def run_in_a_sync_tool(world):
    agent = Agent("clerk", model=Scripted(world, call("pay", usd=1), echo), tools=[paying(world)])

    @function_tool(name_override="clerk")
    def ask(input: str):
        return asyncio.run(Runner.run(agent, input)).final_output

    return boss(world, ask)


def refusing(**options):
    def build(world):
        return both(world, Agent("a"), **options)

    build.__name__ = next(iter(options))
    return build


def sub_agent_session(world):
    return boss(world, Agent("clerk").as_tool("clerk", "", session=object()))


def realtime(world):
    return both(world, RealtimeAgent("a"))


TWO = ["go", "more"]
MEMORY = "`session` and conversations that the provider keeps"

CASES = [
    Case("Instructions, prompts and model settings", conversation, TWO, expect=["Paid.", "Yes."]),
    Case("Images, audio and files", files, [FILES, "and?"]),
    Case("`output_type`", output_type, expect=[{"day": "2030-01-02", "amount": 5}]),
    Case("Model providers", provider, expect=["paid 1"]),
    Case("`end_turn` and model checkpoints", end_turn, expect=["Done."]),
    Case("`end_turn` and model checkpoints", end_turn_unstreamed, expect=["Done."]),
    Case("`end_turn` and model checkpoints", checkpoint, expect=["Done."]),
    Case("Model retry policies", retry_policy, expect=["Done."]),
    Case("`call_model_input_filter`", input_filter, TWO),
    Case("`max_turns` and `error_handlers`", max_turns, fails=True),
    Case("`max_turns` and `error_handlers`", error_handlers, expect=["Too long."]),
    Case("Hooks", hooks),
    Case("Hooks", run_in_a_hook, expect=["Hi."]),
    Case("Hooks", changed_by_a_hook, expect=["paid 1"]),
    Case("Handoffs", desk, [*TWO, "again"], expect=["cars"] * 3),
    Case("Handoffs", start_from_top, TWO, expect=["cars", "desk"]),
    Case("Handoffs", handoff_filter, TWO, expect=["cars"] * 2),
    Case("Handoffs", nested_history, TWO, expect=["cars"] * 2),
    Case("Handoffs", marked_handoff_by_hand, expect=["cars"]),
    Case("`on_handoff`", handoff_callback, expect=["cars"]),
    Case("Input and output guardrails", guardrails, ["go", "bad", "more", "last"], fails=True),
    Case("Input and output guardrails", parallel_guardrail, expect=["paid 1"]),
    Case("`as_tool`", as_tool_with_bad_arguments, expect=["No."]),
    Case("`as_tool`", as_tool, expect=["paid 1"]),
    Case("`as_tool`", as_streaming_tool, expect=["PAID 1"]),
    Case("`Runner` inside a tool", run_in_a_tool, expect=["paid 1, 1 mail"]),
    Case("`Runner` inside a tool", run_in_a_sync_tool, expect=["paid 1"]),
    Case(
        "An unmarked `Handoff` with its own `on_invoke_handoff`", handoff_by_hand, refused="Handoff"
    ),
    Case(MEMORY, refusing(session=object()), refused="'session'"),
    Case(MEMORY, refusing(conversation_id="c"), refused="conversation_id"),
    Case(MEMORY, refusing(previous_response_id="r"), refused="previous_response_id"),
    Case(MEMORY, refusing(auto_previous_response_id=True), refused="auto_previous_response_id"),
    Case("Realtime agents", realtime, refused="RealtimeAgent"),
    Case(MEMORY, sub_agent_session, refused="'session'"),
    Case(
        "`input_queue`",
        refusing(run_config={"input_queue": sdk.RunInputQueue()}),
        refused="input_queue",
    ),
]
