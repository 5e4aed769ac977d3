"""Frames as stored Parquet files.

Positions are written as offsets (record less row number, line less record). In an ordinary file those are constant,
so a record's lineage costs next to nothing, and any Parquet reader can restore it.
"""

from collections.abc import Sequence
from io import BytesIO

import polars as pl

from lab import thresholds
from lab.store.files import Files

RECORD, LINE = pl.col("_record"), pl.col("_line")
SAMPLE_ROWS = 20_000  # enough to tell whether a column's values repeat


def with_offsets(frame: pl.DataFrame, first_row: int = 0) -> pl.DataFrame:
    offsets = {"_record": RECORD - pl.int_range(pl.len(), dtype=pl.Int64) - first_row, "_line": LINE - RECORD}
    offsets = {name: offset for name, offset in offsets.items() if name in frame.columns}
    return frame.with_columns(**offsets).rename({name: f"{name}_offset" for name in offsets}) if offsets else frame


def write(files: Files, frame: pl.DataFrame) -> str:
    return write_as_is(files, with_offsets(frame))


def write_as_is(files: Files, frame: pl.DataFrame) -> str:
    """For a query's result, in which `_record` and `_line` may hold anything."""
    buffer = BytesIO()
    frame.write_parquet(buffer, compression="zstd", compression_level=1, statistics=False)
    return files.put(buffer.getbuffer())


def write_records(files: Files, records: pl.DataFrame, key: Sequence[str]) -> str:
    """A contract's types only. On many rows, pyarrow encodes each column as suits it."""
    if records.height < thresholds.LARGE_BLOCK_ROWS:
        return write(files, records)
    import pyarrow as pa
    from pyarrow import parquet

    frame, buffer = with_offsets(records), pa.BufferOutputStream()
    table = frame.to_arrow(compat_level=pl.CompatLevel.newest())
    offsets = [name for name in frame.columns if name not in records.columns]
    whole = frame.drop(offsets).select(pl.col(pl.Int64, pl.Date, pl.Datetime)).columns
    # A key of one column never repeats, so a dictionary and compression would gain little for their time.
    others = [name for name in frame.columns if name not in offsets + whole and [name] != list(key)]
    sample = frame.head(SAMPLE_ROWS)
    repeating = [name for name in others if sample[name].n_unique() < 0.75 * sample.height]
    # A column with nothing missing is written without a flag for each value.
    fields = (field.with_nullable(frame[field.name].has_nulls()) for field in table.schema)
    parquet.write_table(
        pa.table(table.columns, pa.schema(fields)),
        buffer,
        column_encoding=dict.fromkeys(whole, "DELTA_BINARY_PACKED"),
        use_dictionary=repeating,
        compression=dict.fromkeys(offsets + others, "lz4") | dict.fromkeys(repeating, "zstd"),
        max_rows_per_page=records.height,
        write_statistics=False,
    )
    return files.put(memoryview(buffer.getvalue()))


def write_any(files: Files, frames: Sequence[pl.DataFrame]) -> str | None:
    """One file for all the frames' rows, or None if they have none."""
    filled = [frame for frame in frames if frame.height]
    return write(files, pl.concat(filled)) if filled else None


def with_positions(stored: pl.LazyFrame) -> pl.LazyFrame:
    """The reverse of `with_offsets`, for rows that have their number in their own file as `_row`."""
    names = stored.collect_schema().names()
    if "_record_offset" in names:
        stored = stored.with_columns(pl.col("_record_offset") + pl.col("_row")).rename({"_record_offset": "_record"})
    if "_line_offset" in names:
        stored = stored.with_columns(pl.col("_line_offset") + RECORD).rename({"_line_offset": "_line"})
    return stored.drop("_row")


def scan(files: Files, sha256: str) -> pl.LazyFrame:
    stored = pl.scan_parquet(BytesIO(files.read(sha256)))
    return with_positions(stored.with_row_index("_row")) if "_record_offset" in stored.collect_schema() else stored


def read(files: Files, sha256: str) -> pl.DataFrame:
    return scan(files, sha256).collect()
