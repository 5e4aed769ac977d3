"""Named steps over polars frames that remember where every row came from and where every item ended."""

from lab.lineage.engine import Run, StepFailed
from lab.lineage.graph import Lineage
from lab.lineage.options import COMPLETE, FAST, Options
from lab.lineage.sinks import LineageSink, LogSink, ParquetSink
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
