import json
import runpy
import subprocess
import sys

import pytest
from starlette.testclient import TestClient

import tenure
from tests.conftest import ROOT
from tests.support.sessions import output, question


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@pytest.mark.parametrize("framework", ["pydantic_ai", "openai_agents", "langgraph"])
async def test_a_frameworks_example_looks_up_asks_and_refunds(framework, model, home, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", model.url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    replies = [[("find_order", {"number": 7})], [("refund", {"number": 7})], "Done."]
    model.script = lambda messages: replies.pop(0)
    async with tenure.open(example(f"with_{framework}")["support"], home=home) as runtime:
        session = runtime.session()
        await session.send("Refund order 7.", input_id="m")
        await session.approve((await question(session)).id)
        assert await output(session, "m") == "Done."
    assert model.heard()[-1] == ("tool", "Order 7 is refunded.")


def test_the_web_chat_example_asks_and_answers():
    run = {
        "threadId": "t",
        "runId": "r",
        "messages": [{"id": "m", "role": "user", "content": "hi"}],
    }
    with TestClient(example("web_chat")["app"], base_url="http://localhost") as client:

        def last_event(**more):
            return json.loads(client.post("/chat", json=run | more).text.rpartition("data:")[2])

        [asked] = last_event()["outcome"]["interrupts"]
        answer = {"interruptId": asked["id"], "status": "resolved", "payload": {"approved": True}}
        assert last_event(resume=[answer])["result"] == "HI"


@pytest.mark.parametrize(
    ("extra", "library"),
    [
        ("pydantic-ai", "pydantic_ai"),
        ("openai-agents", "agents"),
        ("langgraph", "langchain_core"),
        ("ag-ui", "ag_ui"),
        ("acp", "acp"),
    ],
)
def test_a_missing_extra_gives_the_command_that_installs_it(extra, library):
    module = f"tenure.integrations.{extra.replace('-', '_')}"
    code = f"import sys; sys.modules[{library!r}] = None; import {module}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f'pip install ".[{extra}]"' in done.stderr.splitlines()[-1]
