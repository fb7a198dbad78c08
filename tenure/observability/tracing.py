"""OpenTelemetry spans. They hold no session id, content or exception text, and no tenant's name."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from hashlib import sha256
from time import time_ns

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, StatusCode, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tenure.kernel import commands as c
from tenure.kernel import events as e
from tenure.kernel.events import Event, Payload, SessionKey
from tenure.kernel.transaction import AttemptSpec
from tenure.observability.lifecycle import Lifecycle
from tenure.protocol.trace import traceparent
from tenure.turn.environment import annotate_span

ADMISSIONS_REMEMBERED = 20_000

_NO_PARENT = Context()


def make_tracer(otlp_endpoint: str | None, resources: ExitStack) -> Tracer | None:
    """A tracer that exports to the endpoint, or else uses the program's provider, if it has one."""
    if otlp_endpoint:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create({"service.name": "tenure"}).merge(
            OTELResourceDetector().detect()
        )
        own = TracerProvider(resource=resource, shutdown_on_exit=False)
        url = otlp_endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        own.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=2)))
        resources.callback(own.shutdown)
        return Tracer(own)
    provider = trace.get_tracer_provider()
    unset = isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
    return None if unset else Tracer(provider)


class Tracer:
    """Makes the spans of a host's start, commands, turns, calls and recoveries."""

    def __init__(self, provider: trace.TracerProvider) -> None:
        self._tracer = provider.get_tracer("tenure")
        self._admissions: OrderedDict[tuple[SessionKey, str, str | None], SpanContext]
        self._admissions, self._lock = OrderedDict(), threading.Lock()

    def started(self, lifecycle: Lifecycle) -> None:
        """Makes the spans of the start afterwards, since its first stages have no tracer."""
        start = self._tracer.start_span("tenure.start", start_time=_nanoseconds(lifecycle.began))
        parent = trace.set_span_in_context(start)
        for name, (began, seconds) in lifecycle.stages.items():
            span = self._tracer.start_span(
                f"tenure.start.{name}", parent, start_time=_nanoseconds(began)
            )
            span.end(_nanoseconds(began + seconds))
        start.set_attribute("tenure.state", lifecycle.state.value)
        start.end()

    def tap(self, key: SessionKey, events: Sequence[Event]) -> None:
        for event in events:
            if event.type == e.RecoveryScanned.TYPE:
                counts = {f"tenure.recovery.{kind}": n for kind, n in event.payload.items()}
                self._tracer.start_span(
                    "tenure.recover",
                    self._parent(key, event.trace_id, ()),
                    attributes=_tenant(key) | counts,
                    start_time=min(time_ns(), _nanoseconds(event.time)),
                ).end()

    @contextmanager
    def command(
        self, key: SessionKey, command: c.Command, verb: str, timer: AbstractContextManager[object]
    ) -> Iterator[str | None]:
        header = traceparent.get()
        parent = (
            TraceContextTextMapPropagator().extract({"traceparent": header}) if header else None
        )
        name = "tenure.admit" if isinstance(command, c.Send) else f"tenure.{verb}"
        with timer, self._span(name, parent, _tenant(key)) as span:
            context = span.get_span_context()
            trace_id = f"{context.trace_id:032x}" if context.is_valid else None
            if trace_id and isinstance(command, c.Send):
                self._remember(key, trace_id, command.input_id, context)
            yield trace_id

    def traceparent(self, spec: AttemptSpec) -> str | None:
        """The parent of a turn's span, for the tracer of the worker that is to `adopt` it."""
        headers: dict[str, str] = {}
        parent = self._parent(spec.key, spec.trace_id, spec.input_ids)
        TraceContextTextMapPropagator().inject(headers, parent)
        return headers.get("traceparent")

    def adopt(self, spec: AttemptSpec, header: str) -> None:
        parent = TraceContextTextMapPropagator().extract({"traceparent": header})
        context = trace.get_current_span(parent).get_span_context()
        self._remember(spec.key, str(spec.trace_id), spec.input_ids[0], context)

    def _remember(
        self, key: SessionKey, trace_id: str, input_id: str | None, context: SpanContext
    ) -> None:
        with self._lock:
            self._admissions[key, trace_id, input_id] = context
            self._admissions[key, trace_id, None] = context
            while len(self._admissions) > 2 * ADMISSIONS_REMEMBERED:
                self._admissions.popitem(last=False)

    def observe(self, kind: str, name: str, spec: AttemptSpec) -> AbstractContextManager[object]:
        """The span of a turn, step or effect. The last two find their parent in the turn's task."""
        if kind != "turn":
            return self._span(f"tenure.{kind}", None, {"tenure.name": name})
        attributes = _tenant(spec.key) | {"tenure.agent": name, "tenure.turn": spec.turn}
        attributes |= {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
        return self._span(
            "tenure.turn", self._parent(spec.key, spec.trace_id, spec.input_ids), attributes
        )

    def _parent(self, key: SessionKey, trace_id: str | None, inputs: Sequence[str]) -> Context:
        """The span that admitted the inputs, or after a restart a stand-in with its trace id."""
        if not trace_id:
            return _NO_PARENT
        admissions = (self._admissions.get((key, trace_id, id)) for id in (*inputs, None))
        context = next(filter(None, admissions), None) or SpanContext(
            int(trace_id, 16), int(trace_id[:16], 16) or 1, True, TraceFlags(TraceFlags.SAMPLED)
        )
        return trace.set_span_in_context(NonRecordingSpan(context), _NO_PARENT)

    @contextmanager
    def _span(self, name: str, parent: Context | None, attributes: Payload) -> Iterator[Span]:
        with self._tracer.start_as_current_span(
            name,
            parent,
            attributes=attributes,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            outer = annotate_span.get()
            annotate_span.set(span.set_attributes)
            try:
                yield span
            except Exception as error:
                span.set_attribute("error.type", type(error).__name__)
                span.set_status(StatusCode.ERROR)
                raise
            finally:
                annotate_span.set(outer)


def _tenant(key: SessionKey) -> Payload:
    return {"tenure.tenant": sha256(key.tenant.encode()).hexdigest()[:16]}


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
