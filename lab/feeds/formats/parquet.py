"""Parquet files. pyarrow reads them, since it checks each page's checksum and knows every type."""

from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from lab import thresholds
from lab.feeds.formats import blocks
from lab.feeds.formats.blocks import LOOKS_GROUPED, Block, Table, as_json, as_text, damage, numeric_positions
from lab.feeds.formats.layout import HeaderSearch, Layout, UnreadableFile
from lab.feeds.formats.streams import MAX_EXPANSION
from lab.feeds.terms import Terms

_PROBED_ROWS = 16
_BATCH_ROWS = 2048
_LONG_ROW_BYTES = 2048
_LONG_VALUE_BYTES = 64 << 10
MAX_REPEATED_BYTES = 1 << 30


@contextmanager
def _opened(path: Path, *, checked: bool = True) -> Iterator[Any]:
    with path.open("rb") as file:
        with damage("Parquet file"):
            parquet = pq.ParquetFile(
                file, page_checksum_verification=checked, coerce_int96_timestamp_unit="us", buffer_size=1 << 20
            )
        yield parquet


def header_of(path: Path) -> list[str]:
    with _opened(path) as parquet:
        return list(parquet.schema_arrow.names)


def _longest_shared(path: Path, parquet: Any) -> int:
    """The size of the longest text that rows may share. What a file says of its size tells nothing of its repeats."""
    groups = [parquet.metadata.row_group(group) for group in range(parquet.num_row_groups)]
    chunks = [(n, group.column(column)) for n, group in enumerate(groups) for column in range(group.num_columns)]
    texts = [(n, c) for n, c in chunks if c.physical_type == "BYTE_ARRAY" and c.has_dictionary_page and c.num_values]
    large = [(n, c.path_in_schema) for n, c in texts if c.total_uncompressed_size > _LONG_VALUE_BYTES]
    longest = repeated = 0
    with pq.ParquetFile(path, metadata=parquet.metadata, read_dictionary=[name for _, name in large]) as coded:
        for group, name in large:
            for batch in coded.iter_batches(_BATCH_ROWS, [group], [name], use_threads=False):
                values = batch[0]
                while values.type.num_fields:  # Of a list or struct, only this one part was read.
                    values = values.field(0) if pa.types.is_struct(values.type) else values.values
                if not pa.types.is_dictionary(values.type):
                    break
                sizes = pl.Series(values.dictionary).cast(pl.Binary).bin.size().cast(pl.Int64)
                if (most := sizes.top_k(1).sum()) <= _LONG_VALUE_BYTES:
                    break
                longest = max(longest, int(most))
                repeated += int(sizes.gather(pl.Series(values.indices)).sum())
    if repeated > MAX_REPEATED_BYTES + MAX_EXPANSION * path.stat().st_size:
        raise UnreadableFile("limit", f"its rows repeat long values to over {MAX_REPEATED_BYTES >> 30} GiB, the limit")
    return longest


def _batches(path: Path, parquet: Any) -> Iterator[Any]:
    """As many rows at a time as fit a block."""
    with damage("Parquet file"):
        longest = _longest_shared(path, parquet)
        for group in range(parquet.num_row_groups):
            if (probe := next(parquet.iter_batches(_PROBED_ROWS, [group]), None)) is not None:
                fitting = thresholds.BLOCK_BYTES // max(probe.nbytes // probe.num_rows, longest, 1)
                yield from parquet.iter_batches(min(fitting + 1, _BATCH_ROWS), [group], use_threads=False)


def _tables(path: Path, parquet: Any) -> Iterator[Any]:
    """The rows, about a block at a time. INT96, the timestamp of Spark and Hive, is in UTC and does not say so."""
    legacy = {column.path for column in parquet.schema if column.physical_type == "INT96"}
    fields = [f.with_type(pa.timestamp("us", "UTC")) if f.name in legacy else f for f in parquet.schema_arrow]
    most_rows, batches = min(thresholds.BLOCK_ROWS, thresholds.BLOCK_CELLS // len(fields)), _batches(path, parquet)
    while True:
        gathered, rows, size = [], 0, 0
        for batch in batches:
            gathered.append(batch)
            rows, size = rows + batch.num_rows, size + batch.nbytes
            if rows >= most_rows or size >= thresholds.BLOCK_BYTES:
                break
        if not gathered:
            return
        table = pa.Table.from_batches(gathered)
        yield table.cast(pa.schema(fields)) if legacy else table


def _is_bytes(kind: Any) -> bool:
    kinds = (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_binary_view, pa.types.is_fixed_size_binary)
    return any(is_kind(kind) for is_kind in kinds)


def _spelled(value: Any) -> str | None:
    """Bytes are text if they can be read as text, and hexadecimal otherwise. Each value decides for itself."""
    if not isinstance(value, bytes):
        return as_text(value)
    try:
        text = value.decode()
    except UnicodeDecodeError:
        return value.hex()
    return text if "".join(text.split()).isprintable() else value.hex()


def _series(values: Any) -> pl.Series:
    """An Arrow column in a type that polars has, or else as text."""
    kind = values.type
    if pa.types.is_dictionary(kind):  # Each distinct value is spelt once, and its rows share the text.
        return pl.concat(_series(chunk.dictionary).gather(pl.Series(chunk.indices)) for chunk in values.chunks)
    if isinstance(kind, pa.UuidType):
        return pl.Series([value and str(value) for value in values.to_pylist()], dtype=pl.String)
    if isinstance(kind, pa.BaseExtensionType):
        return _series(values.cast(kind.storage_type))
    if pa.types.is_timestamp(kind) and kind.tz:
        return pl.Series(values.cast(pa.timestamp(kind.unit, "UTC")))
    if _is_bytes(kind) or pa.types.is_nested(kind):
        return pl.Series([_spelled(value) for value in values.to_pylist()], dtype=pl.String)
    if pa.types.is_decimal(kind) and kind.bit_width != 128:
        if kind.precision <= 38:
            return pl.Series(values.cast(pa.decimal128(kind.precision, kind.scale)))
        return pl.Series([None if value is None else f"{value:f}" for value in values.to_pylist()], dtype=pl.String)
    return pl.Series(values)


def column_text(values: pl.Series, numeric: bool, mark: str | None) -> pl.Series:
    """`numeric` is for true numbers in a column that is declared as one, which are written under its decimal mark."""
    dtype = values.dtype
    if isinstance(dtype, pl.Datetime):
        moments = values.dt.convert_time_zone("UTC") if dtype.time_zone else values
        return moments.dt.to_string("%Y-%m-%dT%H:%M:%S%.f" + "Z" * bool(dtype.time_zone))
    texts = values.dt.to_string() if dtype.is_temporal() else values.cast(pl.String)
    if dtype.is_float():
        texts = texts.str.strip_suffix(".0")
        exponents = texts.str.contains("e", literal=True).arg_true()
        texts.scatter(exponents, pl.Series([as_text(Decimal(text)) for text in texts[exponents]], dtype=pl.String))
    if numeric:
        return texts.str.replace(".", mark, literal=True) if mark else texts.str.replace(LOOKS_GROUPED, "${0}0")
    return texts


def text_blocks(columns: list[pl.Series], first_line: int, width: int) -> Iterator[Block]:
    """Rows that share a long text cost little until they are worked on, so they are divided by their size here."""
    rows = pl.DataFrame({str(position): cells for position, cells in enumerate(columns)})
    sizes = rows.select(pl.sum_horizontal(pl.all().str.len_bytes().cast(pl.Int64))).to_series()
    rows = rows.with_columns(pl.lit(None, pl.String).alias(str(position)) for position in range(rows.width, width))
    rows = rows.with_columns(_line=pl.int_range(first_line, first_line + rows.height, dtype=pl.Int64))
    # Each thread keeps the large buffers that it has freed, so long rows go in smaller blocks.
    start, sizes = 0, sizes * (1 + 3 * (sizes > _LONG_ROW_BYTES).cast(pl.Int64))
    for length in (sizes.cum_sum() // (2 * thresholds.BLOCK_BYTES)).rle().struct.field("len"):
        yield blocks.finished(blocks.trimmed(rows.slice(start, length)), [])
        start += length


def _blocks(path: Path, parquet: Any, layout: Layout, contract: Terms) -> Iterator[Block]:
    numeric, line = numeric_positions(contract, layout), 1
    for table in _tables(path, parquet):
        columns = []
        for position, values in enumerate(table.columns):
            is_number = pa.types.is_floating(values.type) or pa.types.is_decimal(values.type)
            with damage("Parquet file"):
                columns.append(column_text(_series(values), is_number and position in numeric, contract.file.decimal))
        yield from text_blocks(columns, line, layout.width)
        line += table.num_rows


@contextmanager
def open_parquet(path: Path, contract: Terms) -> Iterator[Table]:
    with _opened(path) as parquet:
        layout = HeaderSearch(contract).require(parquet.schema_arrow.names)
        declared = {layout.header[position] for position in layout.positions.values()}
        untyped = [c for c in parquet.schema if c.physical_type in ("INT96", "BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY")]
        respelled = any(c.path in declared and c.logical_type.type in ("NONE", "UUID") for c in untyped)
        yield Table(layout, _blocks(path, parquet, layout, contract), respelled=respelled)


def raw_rows(path: Path, wanted: list[int]) -> Iterator[tuple[int, str]]:
    first = 1
    with _opened(path, checked=False) as parquet:  # Whatever was once read as a record must be shown.
        for table in _tables(path, parquet):
            if lines := [line for line in wanted if first <= line < first + table.num_rows]:
                places = [line - first for line in lines]
                columns = [_series(values).gather(places).to_list() for values in table.columns]
                rows = (dict(zip(table.column_names, row, strict=True)) for row in zip(*columns, strict=True))
                yield from zip(lines, map(as_json, rows), strict=True)
            first += table.num_rows
            if not wanted or first > wanted[-1]:
                return
