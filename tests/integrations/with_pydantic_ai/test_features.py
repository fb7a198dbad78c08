import pytest

from tests.integrations.differential import check_table, compare
from tests.integrations.with_pydantic_ai import agent_cases, run_cases, tool_cases

CASES = [*agent_cases.case, *run_cases.case, *tool_cases.case]


@pytest.mark.parametrize("case", CASES, ids=str)
async def test_it_does_what_it_does_alone(case):
    await compare(case)


def test_the_table_of_features_is_true():
    check_table("use-pydantic-ai.md", CASES)
