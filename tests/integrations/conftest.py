import os

import pytest

# Before any framework is imported: none of them may call home.
os.environ.update(
    PYDANTIC_AI_NO_VERSION_CHECK="1",
    PYDANTIC_AI_NO_BANNER="1",
    PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS="1",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
)


pytest.register_assert_rewrite("tests.integrations.differential")


@pytest.fixture
def model():
    from tests.integrations.model_server import ModelServer

    with ModelServer() as server:
        yield server
