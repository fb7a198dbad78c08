import pytest

import tenure
from tenure.integrations import langgraph as for_langgraph
from tests.extensions.support import hello, install
from tests.integrations import frameworks
from tests.support.sessions import output_of, payloads


def pydantic_ai(url):
    return frameworks.pydantic_ai(url, installed_tools=True)


def openai_agents(url):
    return frameworks.openai_agents(url, installed_tools=True)


def langgraph(url):
    from langchain.agents import create_agent

    return for_langgraph.durable(lambda tools: create_agent(frameworks.langchain_model(url), tools))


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
