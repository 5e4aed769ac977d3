"""Stages as OpenTelemetry spans, through the program's own provider or else one made from the environment."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache

from msgspec.structs import asdict
from opentelemetry import trace

from lab.pipeline.telemetry.sender import BackgroundSender
from lab.store import entries as e
from lab.wording import notices

# The open stages of this thread, outermost first, and the ids that they hand down.
_open: ContextVar[tuple[tuple[trace.Span, ...], Mapping[str, str]] | None] = ContextVar("lab_stages", default=None)


@cache
def own_provider(pid: int) -> trace.TracerProvider:
    """One for each process, as a fork has none of its parent's threads. The global provider is left to the user."""
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

    resource = Resource.create({"service.name": "lab"}).merge(OTELResourceDetector().detect())
    # The SDK's own exit handler would wait half a minute for a collector that hangs.
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    exporters = (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower().replace(" ", "").split(",")
    for unknown in sorted(set(exporters) - {"otlp", "console", "none", ""}):
        notices.warning(f"OTEL_TRACES_EXPORTER names {unknown!r}, which gets no spans: use otlp, console or none.")
    if "otlp" in exporters:
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    if "console" in exporters:
        provider.add_span_processor(BatchSpanProcessor(ConsoleSpanExporter(out=sys.stderr)))
    BackgroundSender("OpenTelemetry", provider.force_flush)
    return provider


def stage(name: str, ids: Mapping[str, str], *, export: bool) -> AbstractContextManager[None]:
    provider = trace.get_tracer_provider()
    if export and isinstance(provider, trace.ProxyTracerProvider):
        provider = own_provider(os.getpid())
    outer, inherited = _open.get() or ((), {})
    ids = {**inherited, **{f"lab.{key}": value for key, value in ids.items()}}
    return _within(provider.get_tracer("lab").start_span(f"lab.{name}", attributes=ids), outer, ids)


@contextmanager
def _within(span: trace.Span, outer: tuple[trace.Span, ...], ids: Mapping[str, str]) -> Iterator[None]:
    token = _open.set(((*outer, span), ids))
    # Left to itself, the SDK records an exception's message, which may quote a record.
    with trace.use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False):
        try:
            yield
        except BaseException as error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(trace.StatusCode.ERROR)
            raise
        finally:
            _open.reset(token)


def note(commit: e.Commit) -> None:
    """Tell the open stages what a commit settled: the ids that a delivery got, or its outcome and counts."""
    facts: dict[str, str | int] = {"commit": commit.number}
    for entry in commit.entries:
        match entry:
            case e.Started():
                facts |= {"batch": entry.batch, "attempt": entry.attempt, "output_version": entry.version}
            case e.Queued():
                facts |= {"batch": entry.batch, "output_version": entry.version}
            case e.Decided():
                facts |= {"outcome": entry.status, "records": entry.counts.records, **asdict(entry.counts)}
            case e.Ended():
                facts["outcome"] = entry.outcome
            case e.Derived():
                facts["result"] = entry.id
    for span in (_open.get() or ((), {}))[0]:
        span.set_attributes({f"lab.{key}": value for key, value in facts.items()})
