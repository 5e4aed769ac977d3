"""What a run writes out item by item: its options, the sampled records, the sinks that take them, and the cap.

No option changes the result, its links or its counts.
"""

import logging
import shutil
import tempfile
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, Self

import polars as pl

from lab.errors import LabError, Refused
from lab.lineage.graph import Lineage

ITEMS_PER_PIECE = 500_000
REDACTED = "[redacted]"

log = logging.getLogger("lab.lineage")


class LineageSink:
    """Where a run's lineage is sent, even if the run fails. Subclass this and override either method."""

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


@dataclass(frozen=True, kw_only=True)
class Options:
    sample_every: int = 1
    sampling: Literal["deterministic", "random"] = "deterministic"
    seed: int | None = None
    intermediate: bool = True  # a record for each step passed, and not only for the ends
    snapshots: bool = False  # each row before and after its step: the only place where values enter the lineage
    redact: bool | Sequence[str] = False  # every column, or those named and all that are computed from them
    cap: int | None = None  # rows of links and records held in memory
    overflow: Literal["degrade", "warn", "strict"] = "degrade"
    spill_to: str | None = None  # default: the system's temporary folder
    sinks: Sequence[LineageSink] = ()

    def __post_init__(self) -> None:
        for broken, message in (
            (self.sample_every < 1, "sample_every must be at least 1"),
            (self.sampling not in ("deterministic", "random"), 'sampling must be "deterministic" or "random"'),
            (self.overflow not in ("degrade", "warn", "strict"), 'overflow must be "degrade", "warn" or "strict"'),
            (self.cap is not None and self.cap < 0, "cap must not be negative"),
            (isinstance(self.redact, str), "redact takes True or a list of columns"),
        ):
            if broken:
                raise LabError(message)

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)


FAST = Options(sample_every=100, intermediate=False)
COMPLETE = Options(snapshots=True)


class LineageTables:
    """Holds tables of lineage. Spilled ones are whole, and their folder is removed when the run is forgotten."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.held = 0

    def keep(self, rows: int, build: Callable[[], pl.LazyFrame]) -> Callable[[], pl.LazyFrame]:
        """A way to read the table that `build` makes. In memory it is made once, when first read."""
        cap, policy = self.options.cap, self.options.overflow
        if cap is not None and self.held + rows > cap:
            message = f"the lineage needs {self.held + rows} rows in memory, and the cap is {cap}"
            if policy == "strict":
                raise Refused(f'{message}; raise the cap, or spill with overflow="degrade"', cap=cap)
            if policy == "degrade":
                path = self._folder / f"{uuid.uuid4()}.parquet"
                build().sink_parquet(path)
                return lambda: pl.scan_parquet(path, glob=False)
            if self.held <= cap:
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        self.held += rows
        return cache(lambda: build().collect().lazy())

    @cached_property
    def _folder(self) -> Path:
        folder = tempfile.mkdtemp(prefix="lineage-", dir=self.options.spill_to)
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)


def sample(frame: pl.DataFrame, key: Sequence[str], options: Options) -> pl.Series:
    """The positions of the items that get records."""
    everyone = pl.int_range(frame.height, dtype=pl.UInt32, eager=True)
    if options.sample_every == 1:
        return everyone
    if options.sampling == "random":
        import numpy as np

        draws = np.random.default_rng(options.seed).integers(options.sample_every, size=frame.height)
        return everyone.filter(pl.Series(draws == 0))
    # polars' own hash changes between its versions, and the same items must be chosen next year.
    identity = pl.struct(key).struct.json_encode() if key else pl.lit(everyone).cast(pl.String)
    hashed = import_module("polars_hash").concat_str(identity).nchash.xxh3_64(seed=options.seed or 0)
    return everyone.filter(frame.select(hashed % options.sample_every == 0).to_series())


def pieces(
    lineage: Lineage,
    sampled: Mapping[str, pl.Series],
    frames: Mapping[str, pl.DataFrame],
    origins: Mapping[str, Mapping[str, set[tuple[str, str]]]],
    options: Options,
) -> Iterator[pl.DataFrame]:
    """`origins` has, for each column of each step, every (step, column) that went into it, and itself."""
    named = set() if isinstance(options.redact, bool) else set(options.redact)
    if options.snapshots and (unknown := named.difference(*origins.values())):
        raise LabError(f"redact names {', '.join(sorted(unknown))}, which no step has produced; no record was written")

    def snapshot(step: str, rows: pl.Series) -> pl.Series:
        shown = origins[step]
        hidden = [name for name in shown if options.redact is True or any(each in named for _, each in shown[name])]
        masked = frames[step][rows].with_columns(pl.lit(REDACTED).alias(name) for name in hidden)
        as_text = masked.with_columns(pl.col(pl.Binary).bin.encode("hex"))
        return as_text.select(pl.struct(list(shown)).struct.json_encode()).to_series()

    for source, items in sampled.items():
        for start in range(0, max(items.len(), 1), ITEMS_PER_PIECE):
            events = lineage.history(source, items.slice(start, ITEMS_PER_PIECE))
            if not options.intermediate:
                events = events.drop_nulls("outcome")
            if options.snapshots:
                before, after = (pl.repeat(None, events.height, dtype=pl.String, eager=True) for _ in range(2))
                for (step, side), at in events.with_row_index("event").group_by("step", "side"):
                    before.scatter(at["event"], snapshot(lineage.steps[step].inputs[side], at["parent"]))
                    if (made := at.drop_nulls("row")).height:
                        after.scatter(made["event"], snapshot(step, made["row"]))
                events = events.with_columns(before=before, after=after)
            yield events.select(pl.lit(source).alias("source"), pl.all())
