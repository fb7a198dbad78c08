"""The same agent in each framework, from plain functions and a model's URL."""

import httpx2
from openai import AsyncOpenAI


def _http():
    return httpx2.AsyncClient(trust_env=False, verify=False)


def _client(url):
    return AsyncOpenAI(base_url=url, api_key="none", max_retries=0, http_client=_http())


def pydantic_model(url):
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return OpenAIChatModel("scripted", provider=OpenAIProvider(openai_client=_client(url)))


def openai_model(url):
    from agents import OpenAIChatCompletionsModel

    return OpenAIChatCompletionsModel("scripted", _client(url))


def langchain_model(url):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(
        model="scripted", base_url=url, api_key="none", max_retries=0, http_async_client=_http()
    )


def pydantic_ai(url, tools=(), ask=(), one_at_a_time=False, **options):
    from pydantic_ai import Agent, Tool

    from tenure.integrations.pydantic_ai import durable

    tools = [
        Tool(fn, requires_approval=fn.__name__ in ask, sequential=one_at_a_time) for fn in tools
    ]
    return durable(Agent(pydantic_model(url), instructions="Be brief.", tools=tools), **options)


def openai_agents(url, tools=(), ask=(), one_at_a_time=False, **options):
    from agents import Agent, RunConfig, ToolExecutionConfig, function_tool

    from tenure.integrations.openai_agents import durable

    tools = [function_tool(fn, needs_approval=fn.__name__ in ask) for fn in tools]
    agent = Agent("support", instructions="Be brief.", model=openai_model(url), tools=tools)
    limit = ToolExecutionConfig(max_function_tool_concurrency=1 if one_at_a_time else None)
    return durable(agent, run_config=RunConfig(tool_execution=limit), **options)


def langgraph(url, tools=(), ask=(), one_at_a_time=False, **options):
    from langchain.agents import create_agent
    from langchain.agents.middleware import HumanInTheLoopMiddleware

    from tenure.integrations.langgraph import durable

    middleware = [HumanInTheLoopMiddleware(dict.fromkeys(ask, True))] if ask else []
    graph = create_agent(
        langchain_model(url), list(tools), system_prompt="Be brief.", middleware=middleware
    )
    return durable(graph, config={"max_concurrency": 1} if one_at_a_time else None, **options)


FRAMEWORKS = [pydantic_ai, openai_agents, langgraph]
