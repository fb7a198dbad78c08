"""Each feature of the SDK behaves as it does alone, or is refused."""

import pytest

from tests.integrations.differential import check_table, compare
from tests.integrations.with_openai_agents import agent_cases, server_cases, tool_cases

CASES = [*agent_cases.CASES, *tool_cases.CASES, *server_cases.CASES]


@pytest.mark.parametrize("case", CASES, ids=str)
async def test_as_alone(case):
    await compare(case)


def test_the_docs_list_these_features():
    check_table("use-openai-agents.md", CASES)
