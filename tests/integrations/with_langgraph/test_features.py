import pytest

from tests.integrations.differential import check_table, compare
from tests.integrations.with_langgraph import agents, graphs, middleware, subgraphs

CASES = [*graphs.CASES, *subgraphs.CASES, *agents.CASES, *middleware.CASES]


@pytest.mark.parametrize("case", CASES, ids=str)
async def test_a_graph_does_what_it_does_alone(case):
    await compare(case)


def test_the_docs_list_each_feature():
    check_table("use-langgraph.md", CASES)
