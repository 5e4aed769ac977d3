"""Named steps over polars frames that remember where every row came from and where every item ended."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lab.lineage.engine import Run, StepFailed
    from lab.lineage.graph import Lineage
    from lab.lineage.records import COMPLETE, FAST, LineageSink, LogSink, Options, ParquetSink
    from lab.lineage.stream import Stream, run, source

__all__ = [
    "COMPLETE",
    "FAST",
    "Lineage",
    "LineageSink",
    "LogSink",
    "Options",
    "ParquetSink",
    "Run",
    "StepFailed",
    "Stream",
    "run",
    "source",
]

# Imported on first use: every ingest needs the totals in this package, and few need the rest.
_HOMES = {
    "engine": ("Run", "StepFailed"),
    "graph": ("Lineage",),
    "records": ("COMPLETE", "FAST", "LineageSink", "LogSink", "Options", "ParquetSink"),
    "stream": ("Stream", "run", "source"),
}


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
