"""What a framework's model calls used, in results and on spans."""

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tenure.testing import throwaway
from tests.integrations.frameworks import FRAMEWORKS
from tests.integrations.model_server import text_of
from tests.support.sessions import outcome_of
from tests.support.waiting import eventually


def find() -> str:
    """Finds it."""
    return "found"


@pytest.mark.parametrize("build", FRAMEWORKS)
async def test_tokens_are_given_by_kind_and_model_and_are_on_spans(build, model, monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    model.script = lambda messages: [("find", {})] if text_of(messages[-1]) == "go" else "Done."
    async with throwaway(build(model.url, [find])) as runtime:
        result = await outcome_of(runtime.session())
    by_kind = {"input_tokens": 14, "output_tokens": 6}
    by_model = {f"{kind}/scripted": count for kind, count in by_kind.items()}
    assert result.spent == {"tokens": 20} | by_kind | by_model
    spans = [
        {
            key.removeprefix("gen_ai."): value
            for key, value in span.attributes.items()
            if "gen_ai" in key
        }
        for span in exporter.get_finished_spans()
        if span.name.startswith("tenure.")
    ]
    chat = {"operation.name": "chat", "usage.input_tokens": 7, "usage.output_tokens": 3}
    chat |= {"request.model": "scripted", "response.model": "scripted"}
    assert list(filter(None, spans)) == [
        chat,
        {"operation.name": "execute_tool", "tool.name": "find"},
        chat,
        {"operation.name": "invoke_agent", "agent.name": "default"},
    ]


@pytest.mark.parametrize("build", FRAMEWORKS)
async def test_a_sub_agent_s_tokens_count_once_through_a_crash(build, model):
    async def boss(turn):
        return await turn.child("clerk", "go")

    model.script = lambda messages: [("find", {})] if text_of(messages[-1]) == "go" else "Done."
    async with throwaway({"boss": boss, "clerk": build(model.url, [find], ["find"])}) as runtime:
        session = runtime.session(agent="boss")
        await session.send("go", input_id="m")
        (asked,) = await eventually(runtime.pending)
        await runtime.crash()
        await runtime.session(asked.session_id).approve(asked.id)
        spent = (await session.result("m")).spent
        assert spent == (await session.snapshot()).spent
    assert (spent["tokens"], spent["output_tokens/scripted"], len(model.requests)) == (20, 6, 2)
