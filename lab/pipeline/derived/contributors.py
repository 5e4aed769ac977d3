"""The input rows that a calculation's lineage names: as they are stored, and parsed again from their bytes."""

from collections.abc import Callable
from dataclasses import dataclass, field

import polars as pl

from lab.errors import Damaged
from lab.pipeline.display import as_json
from lab.pipeline.results import explain
from lab.pipeline.results.view import LINEAGE, ORIGIN, View

# A transformation may make several rows of one record; `_nth` tells them apart.
IDENTITY = ("_batch", "_record", "_nth")
NTH = pl.int_range(pl.len()).over("_batch", "_record").alias("_nth")
LISTED = pl.Schema(
    {"input": pl.String, "feed": pl.String, "output_version": pl.String, "publication": pl.Int64}
    | LINEAGE
    | {"values": pl.String}
)


@dataclass
class Contributors:
    """What went into some result rows. For each input, `origins` has its view and the IDENTITY of those rows."""

    origins: dict[str, tuple[View, pl.DataFrame]]
    proves: Callable[[], bool]
    notes: list[str] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)  # the inputs that chose rows, and so may be in no value


def float_note(column: str) -> str:
    return f"{column} went through a float, so it is approximate."


def listed(source: str, view: View, origin: pl.DataFrame, *, raw: bool) -> list[pl.DataFrame]:
    named = {
        "input": pl.lit(source),
        "feed": pl.lit(view.feed),
        "output_version": pl.lit(view.version.name),
        "publication": pl.lit(view.publication, pl.Int64),
    }
    values = as_json([name for name in view.shape().columns if name not in ORIGIN])
    frames = []
    for part, wanted in explain.by_part(view.parts, origin):
        rows = view.rows(part, {}, wanted["_record"]).with_columns(NTH)
        rows = rows.join(wanted, on=IDENTITY, how="semi", maintain_order="left")
        frame = rows.select(**named, **view.lineage([part]), values=values)
        frames.append(explain.with_raw(view.context, frame, part.reading) if raw else frame)
    if (found := sum(frame.height for frame in frames)) != origin.height:
        raise Damaged(f"the lineage names {origin.height:,} rows of {view.feed}, and only {found:,} are there")
    return frames


def from_bytes(view: View, origin: pl.DataFrame) -> pl.DataFrame:
    """The rows that `origin` names, with their IDENTITY and `_line`, parsed and transformed from the artifacts."""
    frames = [view.shape().with_columns(_batch=pl.lit("")).with_columns(NTH)]
    for part, rows in explain.from_bytes(view, origin):
        rows = rows.with_columns(_batch=pl.lit(part.batch)).with_columns(NTH)
        frames.append(rows.join(origin, on=IDENTITY, how="semi", maintain_order="left").select(frames[0].columns))
    return pl.concat(frames)
