"""The SDK's own clients, on streams that go wrong."""

import json

import agents as sdk
import httpx2
import pytest
from openai import AsyncOpenAI

from tenure.integrations.openai_agents import durable
from tenure.testing import throwaway
from tests.support.sessions import outcome_of, output_of

TEXT = {"type": "output_text", "text": "Hi.", "annotations": []}
MESSAGE = {
    "id": "m",
    "type": "message",
    "role": "assistant",
    "status": "completed",
    "content": [TEXT],
}
USAGE = {
    "input_tokens": 7,
    "output_tokens": 3,
    "total_tokens": 10,
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 0},
}
HALF = {"type": "response.output_text.delta", "delta": "H", "item_id": "m", "output_index": 0}


def ending(status, **fields):
    return {
        "type": f"response.{status}",
        "response": {"id": "r", "status": status, "output": []} | fields,
    }


def failed(code):
    return ending("failed", error={"code": code, "message": "No."})


def chunk(text, reason=None):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": reason}
    return {"id": "c", "object": "chat.completion.chunk", "choices": [choice]}


WHOLE = [HALF, HALF | {"delta": "i."}, ending("completed", output=[MESSAGE], usage=USAGE)]


def agent_on(kind, streams, requests, **options):
    def answer(request):
        requests.append(json.loads(request.content))
        body = "".join(f"data: {json.dumps(event)}\n\n" for event in streams[len(requests) - 1])
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, text=body)

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(answer), trust_env=False)
    client = AsyncOpenAI(base_url="http://127.0.0.1/v1", api_key="none", http_client=http)
    return durable(sdk.Agent("a", model=kind("scripted", client)), **options)


@pytest.mark.parametrize(
    "end",
    [[], [failed("server_error")], [{"type": "error", "code": "server_error", "message": "No."}]],
    ids=["nothing", "failed", "error"],
)
async def test_a_broken_response_is_a_failed_try(end):
    requests = []
    async with throwaway(
        agent_on(sdk.OpenAIResponsesModel, [[HALF, *end], WHOLE], requests)
    ) as runtime:
        session = runtime.session(budget={"tokens": 100})
        assert await output_of(session) == "Hi."
        assert (await session.snapshot()).budget == {"tokens": 90}
    assert len(requests) == 2


@pytest.mark.parametrize(
    ("end", "why"),
    [
        (failed("invalid_prompt"), "invalid_prompt"),
        (
            ending("incomplete", incomplete_details={"reason": "max_output_tokens"}),
            "max_output_tokens",
        ),
    ],
)
async def test_a_response_that_the_model_gives_up_fails_the_turn(end, why):
    async with throwaway(agent_on(sdk.OpenAIResponsesModel, [[HALF, end]], [])) as runtime:
        assert why in (await outcome_of(runtime.session())).error


async def test_a_response_that_fails_for_length_is_asked_again_without_the_oldest_turn():
    requests, streams = [], [WHOLE, [failed("context_length_exceeded")], WHOLE]
    async with throwaway(agent_on(sdk.OpenAIResponsesModel, streams, requests)) as runtime:
        await output_of(session := runtime.session(), "one")
        assert await output_of(session, "two") == "Hi."
    assert [len(request["input"]) for request in requests] == [1, 3, 1]


class Wrapper(sdk.Model):
    def __init__(self, *given):
        self.inner = sdk.OpenAIChatCompletionsModel(*given)

    def get_response(self, *args, **request):
        return self.inner.get_response(*args, **request)

    async def stream_response(self, *args, **request):
        async for event in self.inner.stream_response(*args, **request):
            yield event


@pytest.mark.parametrize("kind", [sdk.OpenAIChatCompletionsModel, Wrapper])
@pytest.mark.parametrize("reason", [None, "error"])
async def test_a_chat_completion_with_no_finish_reason_is_a_failed_try(reason, kind):
    requests, streams = [], [[chunk("H", reason)], [chunk("Hi.", "stop")]]
    async with throwaway(agent_on(kind, streams, requests)) as runtime:
        assert await output_of(runtime.session()) == "Hi."
    assert requests[-1]["stream_options"] == {"include_usage": True}
