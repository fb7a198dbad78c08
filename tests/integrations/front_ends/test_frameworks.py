"""What each framework's model and tools do, as a front end gets it."""

import asyncio
import json
from contextlib import aclosing, asynccontextmanager
from typing import TypedDict

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.routing import Route

import tenure
from tenure.integrations import ag_ui, current_turn
from tests.integrations import frameworks
from tests.integrations.model_server import Thought

TOOL = {"name": "locate", "description": "", "parameters": {"type": "object"}}


def find_order(number: int) -> str:
    """Finds an order."""
    return f"Order {number} is late."


def refund(number: int) -> str:
    """Refunds an order."""
    current_turn().state["refunds"] = 1
    return "Refunded."


def langgraph(url, tools, **options):
    """Its model reads reasoning as DeepSeek's does, and its graph is made of the offered tools."""
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    from tenure.integrations.langgraph import durable

    class Reasoner(ChatOpenAI):
        def _convert_chunk_to_generation_chunk(self, chunk, *rest):
            made = super()._convert_chunk_to_generation_chunk(chunk, *rest)
            for choice in chunk["choices"]:
                if text := choice["delta"].get("reasoning_content"):
                    made.message.additional_kwargs["reasoning_content"] = text
                    made.message.response_metadata["model_provider"] = "deepseek"
            return made

    http = frameworks._http()
    model = Reasoner(model="scripted", base_url=url, api_key="none", http_async_client=http)
    return durable(lambda offered: create_agent(model, [*tools, *offered]), **options)


@asynccontextmanager
async def serving(agent, home, **options):
    """Gives a function that posts a run, and gives its events."""

    async def chat(request):
        return await ag_ui.respond(request, runtime, user="ann", **options)

    async def post(messages, **more):
        run = {"threadId": "t", "runId": "r", "messages": messages, **more}
        lines = (await http.post("/", json=run)).text.splitlines()
        return [json.loads(line[5:]) for line in lines if line.startswith("data:")]

    transport = httpx2.ASGITransport(Starlette(routes=[Route("/", chat, methods=["POST"])]))
    async with (
        tenure.open(agent, home=home, max_waiting=0) as runtime,
        httpx2.AsyncClient(transport=transport, base_url="http://app") as http,
    ):
        post.session = runtime.session("ann:t")
        yield post


def user(content, id="m"):
    return {"id": id, "role": "user", "content": content}


def snapshot(events):
    return [each for each in events if "messages" in each][-1]["messages"]


def brief(message):
    if calls := message.get("toolCalls"):
        return calls[0]["function"]["name"], calls[0]["function"]["arguments"]
    return message["role"], message["content"]


@pytest.mark.parametrize("make", [frameworks.pydantic_ai, frameworks.openai_agents, langgraph])
async def test_reasoning_tools_and_a_clients_tools_come_through(make, model, home):
    replies = [
        [Thought("Which order?"), "Let me look.", ("find_order", {"number": 7})],
        [("refund", {"number": 7})],
        [("locate", {"exact": True})],
        [Thought("That is all."), "Done."],
    ]
    model.script = lambda messages: replies.pop(0)
    agent = make(model.url, [find_order, refund], read_only=["find_order"])
    tools = [{"name": name, "description": "The client's."} for name in ("locate", "refund")]
    options = {"show_tools": ["find_*"], "show_reasoning": True, "show_state": ["refunds"]}
    async with serving(agent, home, **options) as post:
        live = await post([user("Refund 7.")], tools=tools)
        assert sorted(model.offered) == ["find_order", "locate", "refund"]
        said = "".join(each.get("delta", "") for each in live)
        assert said == 'Which order?Let me look.{"number":7}{}{"exact":true}'

        (id,) = live[-1]["outcome"]["pendingToolCallIds"]
        result = {"id": "r", "role": "tool", "toolCallId": id, "content": "Oslo"}
        rest = await post([*snapshot(await post([])), result])
        assert "".join(each.get("delta", "") for each in rest) == "That is all.Done."
        assert (model.heard()[-1], rest[-2]["snapshot"]) == (("tool", "Oslo"), {"refunds": 1})
        assert list(map(brief, snapshot(await post([])))) == [
            ("user", "Refund 7."),
            ("reasoning", "Which order?"),
            ("assistant", "Let me look."),
            ("find_order", '{"number":7}'),
            ("tool", "Order 7 is late."),
            ("refund", "{}"),
            ("tool", ""),
            ("locate", '{"exact":true}'),
            ("tool", "Oslo"),
            ("reasoning", "That is all."),
            ("assistant", "Done."),
        ]


async def test_a_graphs_own_keys_are_shared(home):
    from langgraph.graph import StateGraph

    from tenure.integrations.langgraph import durable

    class State(TypedDict):
        messages: list
        draft: str
        notes: str

    builder = StateGraph(State).set_entry_point("write")
    builder.add_node("write", lambda state: {"draft": state["draft"] + "!", "notes": "private"})
    agent = durable(builder.compile(), step_nodes=["write"])
    async with serving(agent, home, client_state=["draft", "lang*"]) as post:
        events = await post([user("Go.")], state={"draft": "Hi", "langgraph": {"notes": "mine"}})
        assert events[-2]["snapshot"] == {"draft": "Hi!"}


async def test_uploads_hidden_tools_and_refusals(home):
    async def agent(turn):
        await turn.effect("audit", lambda: None)
        await turn.step("weigh", lambda: 3)
        return repr(tenure.File.from_json(turn.inputs[0][0]).data)

    async with serving(agent, home, hide_tools=["audit"], show_tools=["weigh"]) as post:
        upload = await post.session.upload(tenure.File(b"png", "image/png"))
        source = {"type": "file", "provider": "tenure", "value": upload["id"]}
        for _ in range(2):
            events = await post([user([{"type": "image", "source": source}])])
            assert [each["toolCallName"] for each in events if "toolCallName" in each] == ["weigh"]
            assert events[-1]["result"] == "b'png'"
        refused = await post([user("Edited.")], tools=[{"name": "a b", "description": ""}])
        assert refused[-1]["code"] == "INVALID_ARGUMENT"
        assert [past.number for past in await post.session.history()] == [1]


@pytest.mark.parametrize("option", [{"show_tools": "refund"}, {"show_reasoning": 1}, {"staff": ""}])
async def test_an_option_of_the_wrong_kind_is_refused(option):
    with pytest.raises(tenure.InvalidArgument, match=next(iter(option))):
        await ag_ui.respond(None, None, user="ann", **option)


async def test_reasoning_needs_a_step_to_be_stored_with(home):
    async def agent(turn):
        turn.emit("Hm.", reasoning=True)

    async with tenure.open(agent, home=home) as runtime:
        receipt = await runtime.session("s").send("hi")
        assert "no step is running" in (await runtime.session("s").result(receipt.input_id)).error


async def test_reasoning_and_a_clients_data_cross_a_connection(home):
    async def agent(turn):
        async def think():
            turn.emit("Hm.", reasoning=True)
            await is_heard.wait()

        await turn.step("think", think)
        return f"{turn.state['theme']} {turn.client_tools[0]['name']}"

    is_heard = asyncio.Event()
    client = {"state": {"theme": "dark"}, "tools": [TOOL]}
    async with (
        tenure.open(agent, home=home, listen="127.0.0.1:0"),
        tenure.connect(home=home) as runtime,
    ):
        session = runtime.session("s")
        await session.send("hi", input_id="m", client=client)
        async with aclosing(session.watch()) as notifications:
            phase = await anext(n async for n in notifications if isinstance(n, tenure.Phase))
        is_heard.set()
        assert (phase.reasoning, (await session.result("m")).output) == ("Hm.", "dark locate")
        for bad in ([], {"tool": []}, {"state": 1}, {"tools": [TOOL, TOOL]}):
            with pytest.raises(tenure.InvalidArgument, match="client"):
                await session.send("hi", client=bad)


async def test_an_end_users_own_connection_cannot_write_the_state(home):
    async def agent(turn):
        return dict(turn.state)

    async with tenure.open(agent, home=home) as runtime:
        app = tenure.routes(runtime, authorize=lambda request: tenure.Grant(name="ann"))
        body = {"content": "hi", "client": {"state": {"role": "admin"}}}
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as http:
            answer = await http.post("http://app/api/v1/sessions/s/messages", json=body)
        assert "cannot choose the client" in answer.text
