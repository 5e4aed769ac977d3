"""Skips: the valid records of a reading that get no receipt, each with its outcome; and the problems that say why."""

from collections.abc import Iterable

import polars as pl

from lab.feeds.reading import PROBLEMS
from lab.store import segments
from lab.store.files import Files

SKIPPED = pl.Schema({"_record": pl.Int64(), "outcome": pl.String()})
# duplicate, conflict and invalid are counted under those names. A pending record awaits the rest of a partial
# replay; an unused one belongs to an earlier publication, and was not carried into this one.
DUPLICATE, CONFLICT, INVALID, PENDING, UNUSED = "duplicate", "conflict", "invalid", "pending", "unused"
# In a feed of changes or windows, skips also have `by`: for a replaced record, the admission that replaced it.
REPLACED, DELETE = "replaced", "delete"
VOID = (DUPLICATE, CONFLICT, INVALID, UNUSED)  # such a record registers no event, and replaces none


def marked(records: pl.DataFrame, outcome: str) -> pl.DataFrame:
    return records.select("_record", outcome=pl.lit(outcome))


def merged(frames: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """One outcome for each record: that of the first frame to name it."""
    filled = [frame for frame in frames if frame.height]
    if not filled:
        return SKIPPED.to_frame()
    rows = pl.concat(filled, how="diagonal")
    in_order = (rows["_record"].diff() > 0).all()
    return rows if in_order else rows.unique("_record", keep="first").sort("_record")


def as_stored(skipped: pl.DataFrame, mode: str) -> pl.DataFrame:
    """All the lists of one version have the same columns, as SQL reads them together."""
    lacks_by = mode in ("changes", "window") and "by" not in skipped.columns
    return skipped.with_columns(by=pl.lit(None, pl.Int64)) if lacks_by else skipped


def load(files: Files, file: str | None) -> pl.DataFrame:
    return segments.read(files, file) if file else SKIPPED.to_frame()


def with_outcome(skipped: pl.DataFrame, *outcomes: str) -> pl.DataFrame:
    return skipped.filter(pl.col("outcome").is_in(outcomes)) if skipped.height else skipped


def of_problems(problems: pl.DataFrame, outcome: str) -> pl.DataFrame:
    return marked(problems.select(_record="record"), outcome)


def about(problems: pl.DataFrame, skipped: pl.DataFrame) -> pl.DataFrame:
    """The problems of these records."""
    return problems.filter(pl.col("record").is_in(skipped["_record"].implode()))


def scan_problems(files: Files, file: str | None) -> pl.LazyFrame:
    return segments.scan(files, file) if file else pl.LazyFrame(schema=PROBLEMS)


def write_problems(files: Files, found: Iterable[pl.DataFrame]) -> str | None:
    return segments.write_any(files, [rows.sort("record", "column") for rows in found if rows.height])


def without(records: pl.LazyFrame, skipped: pl.DataFrame) -> pl.LazyFrame:
    return records.filter(~pl.col("_record").is_in(skipped["_record"].implode())) if skipped.height else records


def shown(column: str) -> pl.Expr:
    return pl.col(column).cast(pl.String).fill_null("(missing)")


def named(columns: Iterable[str]) -> pl.Expr:
    return pl.concat_str([shown(column) for column in columns], separator=" / ")


def problems(records: pl.DataFrame, column: str, rule: str, message: pl.Expr) -> pl.DataFrame:
    rows = records.select(
        record="_record", line="_line", column=pl.lit(column), rule=pl.lit(rule), value=column, message=message
    )
    return rows.cast(pl.Schema(PROBLEMS))
