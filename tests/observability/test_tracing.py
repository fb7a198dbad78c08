from hashlib import sha256
from pathlib import Path

import httpx
import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tenure.api.service import Caller
from tests.observability.support import APP, ask, host_of, web_service
from tests.protocol.hosts import sidecar
from tests.support.waiting import DEADLINE, eventually

TRACE_ID, SPAN_ID = "4b" * 16, "a7" * 8


@pytest.fixture
def spans(monkeypatch):
    """The global provider can be set only once in a process, so it is lent instead."""
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return lambda: {span.name: span for span in exporter.get_finished_spans()}


async def test_spans_run_from_the_callers_through_the_turn_to_its_calls(home, spans):
    async with host_of(home) as host:
        with trace.get_tracer("shop").start_as_current_span("checkout"):
            await ask(host.runtime(Caller("acme")), "say hi")
        events = [event async for event in host.runtime(Caller("acme")).session("s").events()]
    found = spans()
    names = {span.context.span_id: name for name, span in found.items()}
    parents = {name: span.parent and names[span.parent.span_id] for name, span in found.items()}
    assert parents.items() >= {
        ("tenure.admit", "checkout"),
        ("tenure.turn", "tenure.admit"),
        ("tenure.step", "tenure.turn"),
        ("tenure.effect", "tenure.turn"),
        ("tenure.start.recovery", "tenure.start"),
    }
    assert found["tenure.turn"].attributes["tenure.tenant"] == sha256(b"acme").hexdigest()[:16]
    assert events[1].trace_id == f"{found['checkout'].context.trace_id:032x}"


async def test_a_failure_is_marked_without_users_words(home, spans):
    async with host_of(home) as host:
        await ask(host.runtime(Caller("acmecorp")), "fail swordfish", "margaret")
    turn = spans()["tenure.turn"]
    assert not turn.status.is_ok and turn.attributes["error.type"] == "RuntimeError"
    text = "".join(span.to_json() for span in spans().values())
    assert not any(word in text for word in ("acmecorp", "swordfish", "margaret"))


async def test_a_turn_keeps_its_trace_across_a_kill_and_is_sent_to_a_collector(home, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
    with web_service() as collector:
        async with sidecar(APP, home) as host, httpx.AsyncClient(trust_env=False) as client:
            headers = {
                "Authorization": f"Bearer {host.token}",
                "traceparent": f"00-{TRACE_ID}-{SPAN_ID}-01",
            }

            async def send(session, content):
                url, body = f"{host.url}/api/v1/sessions/{session}/messages", {"content": content}
                (
                    await client.post(url, json=body, headers=headers, timeout=DEADLINE)
                ).raise_for_status()

            await send("s", "wait gate")
            host.settings = {"otlp_endpoint": collector.url}
            await host.crash_and_restart()
            headers["Authorization"] = f"Bearer {host.token}"
            await eventually(
                lambda: "system.ready" in host.log.read_text().rpartition("system.started")[2]
            )
            await send("t", "say hi")
            Path("gate").touch()
            await eventually(lambda: _turns(collector) == 2)
            assert await host.stop() == 0
    ours = [span for span in _received(collector) if span.trace_id.hex() == TRACE_ID]
    assert {"tenure.recover", "tenure.turn", "tenure.effect"} <= {span.name for span in ours}
    assert [span.parent_span_id.hex() for span in ours if span.name == "tenure.admit"] == [SPAN_ID]
    assert [span.name for span in ours].count("tenure.turn") == 2


def _turns(collector):
    return [span.name for span in _received(collector)].count("tenure.turn")


def _received(collector):
    return [
        span
        for path, body in collector.posted
        if path == "/v1/traces"
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]
