"""Where a run's lineage is sent. Sinks are also called when the run fails or is interrupted."""

import logging
from pathlib import Path

import polars as pl

log = logging.getLogger("lab.lineage")


class LineageSink:
    """Subclass this and override either method."""

    def items(self, run_id: str, records: pl.DataFrame) -> None:
        """Take a piece of the per-item records. All records of one item are in the same piece."""

    def report(self, run_id: str, health: pl.DataFrame) -> None:
        """Take the counts of every step, once, after the last piece."""


class LogSink(LineageSink):
    """Logs to `lab.lineage`: each step's counts at INFO, each record at DEBUG."""

    def items(self, run_id: str, records: pl.DataFrame) -> None:
        if log.isEnabledFor(logging.DEBUG):
            for record in records.iter_rows(named=True):
                log.debug("run %s: %r", run_id, record)

    def report(self, run_id: str, health: pl.DataFrame) -> None:
        for step in health.iter_rows(named=True):
            log.info("run %s: %r", run_id, {name: value for name, value in step.items() if value})


class ParquetSink(LineageSink):
    """Writes `<folder>/<run id>/records-*.parquet`, and last `health.parquet`."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)

    def items(self, run_id: str, records: pl.DataFrame) -> None:
        written = len(list((self.folder / run_id).glob("records-*.parquet")))
        records.write_parquet(self.folder / run_id / f"records-{written:05}.parquet", mkdir=True)

    def report(self, run_id: str, health: pl.DataFrame) -> None:
        health.write_parquet(self.folder / run_id / "health.parquet", mkdir=True)
