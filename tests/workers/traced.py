"""An app that sets up its own tracing, which writes each span in the current folder's world."""

import os

from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from tests.support.world import World
from tests.workers.app import AGENTS

SPANS = "spans"


class _Writing(SpanProcessor):
    def on_end(self, span):
        line = [span.name, span.context.span_id, span.parent and span.parent.span_id]
        World(os.getcwd()).write(line, SPANS)


def provider():
    made = TracerProvider(shutdown_on_exit=False)
    made.add_span_processor(_Writing())
    return made


async def app():
    trace.set_tracer_provider(provider())
    yield AGENTS
