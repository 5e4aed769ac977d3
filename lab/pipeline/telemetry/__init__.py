"""Optional reports to OpenTelemetry and OpenLineage. They are diagnostics: losing them loses nothing else.

Neither library is imported until it is switched on. Reports hold ids, names and counts; never a cell, a file's name,
a total or an exception's message.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from lab.pipeline.telemetry.sender import flush, harmless

if TYPE_CHECKING:
    from lab.pipeline.context import Context
    from lab.store.entries import Commit
    from lab.store.state import Attempt

__all__ = ["abandoned", "committed", "flush", "noted", "stage"]

_SPAN_SWITCHES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_TRACES_EXPORTER")
_RUN_SWITCHES = ("OPENLINEAGE_URL", "OPENLINEAGE_CONFIG", "OPENLINEAGE__TRANSPORT", "OPENLINEAGE__TRANSPORT__TYPE")


def _switched_on(switches: Iterable[str], veto: str) -> bool:
    return any(map(os.environ.get, switches)) and os.environ.get(veto, "").strip().lower() != "true"


@contextmanager
def stage(name: str, **ids: str) -> Iterator[None]:
    """A span around some work. Stages inside it carry its ids too."""
    span = None
    asked = _switched_on(_SPAN_SWITCHES, "OTEL_SDK_DISABLED")
    if asked or "opentelemetry.trace" in sys.modules:
        with harmless("OpenTelemetry"):
            from lab.pipeline.telemetry import spans

            span = spans.stage(name, ids, export=asked)
    with span or nullcontext():
        yield


def noted(commit: Commit) -> None:
    """Tell the open stages of a commit, which may yet be provisional."""
    if spans := sys.modules.get(f"{__name__}.spans"):
        with harmless("OpenTelemetry"):
            spans.note(commit)


def committed(context: Context, commit: Commit) -> None:
    """Report a commit that this process made. It is already durable."""
    noted(commit)
    if _switched_on(_RUN_SWITCHES, "OPENLINEAGE_DISABLED"):
        with harmless("OpenLineage"):
            from lab.pipeline.telemetry import runs

            runs.emit(runs.events(context, commit))


def abandoned(context: Context, attempts: Iterable[Attempt]) -> None:
    """Report attempts that recovery found overdue, and that no job will take over."""
    if _switched_on(_RUN_SWITCHES, "OPENLINEAGE_DISABLED"):
        with harmless("OpenLineage"):
            from lab.pipeline.telemetry import runs

            runs.emit(runs.aborted(context, attempts))
