"""`make test-model`: the examples with a real model. This tests the wiring, not its judgement."""

import os
from contextlib import aclosing

import pytest

import tenure
from tests.conftest import ROOT
from tests.integrations import local_model
from tests.protocol.hosts import sidecar
from tests.support.sessions import output, output_of, payloads

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def url():
    with local_model.served() as url:
        yield url


@pytest.mark.parametrize("app", ["chat.py:chat", "with_pydantic_ai.py:support"])
async def test_an_answer_that_is_killed_in_the_middle_is_resumed(app, url, home, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    async with sidecar(os.fspath(ROOT / "examples" / app), home) as host:
        async with tenure.connect(home=home) as runtime:
            session = runtime.session("s")
            greeting = await output_of(session, "Hello! My name is Ada.")
            await session.send("Tell me a long story about a lighthouse.", input_id="story")
            async with aclosing(session.stream("story")) as deltas:
                before = "".join([await anext(deltas) for _ in range(3)])
                host.kill()

        await host.start()
        async with tenure.connect(home=home) as runtime:
            session = runtime.session("s")
            text, pieces = "", 0
            async for delta in session.stream("story"):
                text, pieces = delta.apply(text), pieces + 1
            story = await output(session, "story")
            resumed = await payloads(session, "turn.resumed")
            done = [each["name"] for each in await payloads(session, "item.completed")]
            answer = await output_of(session, "What is my name?")

    print(f"\n{greeting=}\n{before=}\n{story=}\n{pieces=}\n{answer=}")
    assert [each["turn"] for each in resumed] == [2]
    assert text == story and pieces > 1 and len(story) > len(before)
    assert sum(name in ("reply", "model") for name in done) == 2
    assert "Ada" in answer
