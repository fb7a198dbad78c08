import json

import pytest

import tenure
from tenure.extensions.install import mcp_servers
from tenure.integrations import langgraph as for_langgraph
from tests.extensions.servers.support import PNG, add_notes
from tests.extensions.support import hello, install
from tests.integrations import frameworks
from tests.support.sessions import output_of, payloads

pytestmark = pytest.mark.usefixtures("bubblewrap")


def pydantic_ai(url, tools=True):
    return frameworks.pydantic_ai(url, installed_tools=tools)


def openai_agents(url, tools=True):
    return frameworks.openai_agents(url, installed_tools=tools)


def langgraph(url, tools=True):
    from langchain.agents import create_agent

    model = frameworks.langchain_model(url)
    return for_langgraph.durable(lambda given: create_agent(model, given), installed_tools=tools)


@pytest.mark.parametrize("build", [pydantic_ai, openai_agents, langgraph])
async def test_the_model_can_call_an_installed_tool_and_hears_of_its_mistakes(
    build, model, home, tmp_path
):
    install(home, hello(tmp_path / "hello"))
    calls = [("hello_greet", {"name": "Ann"}), ("hello_greet", {"name": ["no", "text"]})]
    model.script = lambda messages: calls if messages[-1]["role"] == "user" else "Greeted."
    async with tenure.open(build(model.url), home=home) as runtime:
        session = runtime.session()
        assert await output_of(session) == "Greeted."
        names = [done["name"] for done in await payloads(session, "item.completed")]
    greeting, mistake = (text for role, text in model.heard() if role == "tool")
    assert "Hello, Ann" in greeting and mistake.startswith("It failed")
    assert names.count("hello.greet") == 1 and "hello_greet" not in names


@pytest.mark.parametrize("build", [pydantic_ai, openai_agents, langgraph])
async def test_patterns_choose_the_tools_and_an_image_reaches_the_model_as_one(
    build, model, home, tmp_path
):
    install(home, hello(tmp_path / "hello"))
    add_notes(home)
    image = {"type": "image", "data": PNG, "mimeType": "image/png"}
    result = {"content": [{"type": "text", "text": "A dot."}, image], "structuredContent": {"w": 1}}
    model.script = lambda messages: "Seen." if model.requests[1:] else [("notes_answer", result)]
    async with tenure.open(build(model.url, ["hello", "notes.a*"]), home=home) as runtime:
        session = runtime.session()
        assert await output_of(session) == "Seen."
        recorded = str([event.payload async for event in session.events()])

    assert model.offered == ["hello_greet", "notes_answer"]
    parts = [
        part
        for message in model.requests[-1]
        if message["role"] != "assistant"
        for part in (message["content"] if isinstance(message["content"], list) else [message])
    ]
    images = [part["image_url"]["url"] for part in parts if "image_url" in part]
    texts = " ".join(part.get("text") or part.get("content") or "" for part in parts)
    if build is openai_agents:  # It sends a tool's images only through the Responses API.
        assert "'input_image'" in recorded and f"data:image/png;base64,{PNG}" in recorded
    else:
        assert images == [f"data:image/png;base64,{PNG}"]
    assert "A dot." in texts and '{"w":1}' in texts.replace("\\", "") and PNG not in texts


async def test_the_openai_sdk_shows_the_model_an_output_schema(model, home):
    add_notes(home)
    schema = {"type": "object", "properties": {"width": {"type": "integer"}}}
    listed = [{"name": "answer", "inputSchema": {}, "outputSchema": schema}]
    mcp_servers.refresh(home, "notes", lambda name: listed, pytest.fail)
    model.script = lambda messages: "Seen."
    async with tenure.open(openai_agents(model.url), home=home) as runtime:
        await output_of(runtime.session())
    (tool,) = model.tools
    assert json.loads(tool["function"]["description"].rpartition("result: ")[2]) == schema


@pytest.mark.parametrize("build", [pydantic_ai, openai_agents, langgraph])
def test_one_pattern_must_be_in_a_list(build):
    with pytest.raises(tenure.InvalidArgument, match="list of patterns"):
        build("http://127.0.0.1", "hello.*")
