"""Parquet files. pyarrow reads them, since it checks each page's checksum and knows every type."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from lab.feeds.formats import blocks
from lab.feeds.formats.blocks import Block, Table, as_json, as_text, damage
from lab.feeds.formats.layout import HeaderSearch, Layout, UnreadableFile, reads_rows
from lab.feeds.formats.streams import MAX_EXPANSION
from lab.feeds.terms import Terms
from lab.feeds.values import typed

_PROBED_ROWS = 16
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


def _shared_sizes(coded: Any, group: int, name: str) -> Iterator[tuple[int, int]]:
    """For some rows at a time: the longest text in a column's dictionary, and the size of their own written out."""
    for batch in coded.iter_batches(2048, [group], [name], use_threads=False):
        values = batch[0]
        while values.type.num_fields:  # Of a list or struct, only this one part was read.
            values = values.field(0) if pa.types.is_struct(values.type) else values.values
        if pa.types.is_dictionary(values.type):
            sizes = pl.Series(values.dictionary).cast(pl.Binary).bin.size().cast(pl.Int64)
            yield int(sizes.top_k(1).sum()), int(sizes.gather(pl.Series(values.indices)).sum())


def _row_sizes(path: Path, parquet: Any) -> list[int]:
    """How long a row of each group may be. Rows share texts and prefixes, so its size alone does not tell."""
    texts = [column.path for column in parquet.schema if column.physical_type == "BYTE_ARRAY"]
    sizes, repeated = [], 0
    with pq.ParquetFile(path, metadata=parquet.metadata, read_dictionary=texts) as coded:
        for number in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(number)
            chunks = [group.column(column) for column in range(group.num_columns)]
            sizes.append(group.total_byte_size // max(group.num_rows, 1))
            if group.num_rows and any("DELTA_BYTE_ARRAY" in chunk.encodings for chunk in chunks):
                sizes[-1] += next(parquet.iter_batches(_PROBED_ROWS, [number])).nbytes // _PROBED_ROWS
            for chunk in chunks:
                if chunk.path_in_schema in texts and chunk.has_dictionary_page:
                    shared = _shared_sizes(coded, number, chunk.path_in_schema)
                    longest, first = next(shared, (0, 0))
                    sizes[-1] += longest * chunk.num_values // max(group.num_rows, 1)
                    repeated += first + sum(size for _, size in shared) if longest > _LONG_VALUE_BYTES else 0
    if repeated > MAX_REPEATED_BYTES + MAX_EXPANSION * path.stat().st_size:
        raise UnreadableFile("limit", f"its rows repeat long values to over {MAX_REPEATED_BYTES >> 30} GiB, the limit")
    return sizes


def _tables(path: Path, parquet: Any) -> Iterator[Any]:
    """The rows, about a block at a time. INT96, the timestamp of Spark and Hive, is in UTC and does not say so."""
    legacy = {column.path for column in parquet.schema if column.physical_type == "INT96"}
    fields = [f.with_type(pa.timestamp("us", "UTC")) if f.name in legacy else f for f in parquet.schema_arrow]
    # Texts are written out, so that a batch's size is what it will take.
    schema = pa.schema(f.with_type(f.type.value_type) if pa.types.is_dictionary(f.type) else f for f in fields)
    with damage("Parquet file"):
        fitting = [int(1 / blocks.fullness(1, len(fields), size)) or 1 for size in _row_sizes(path, parquet)]
        groups = (parquet.iter_batches(rows, [group], use_threads=False) for group, rows in enumerate(fitting))
        batches = (batch.cast(schema) for group in groups for batch in group)
        for some in blocks.gathered(batches, lambda batch: blocks.fullness(len(batch), len(fields), batch.nbytes)):
            yield pa.Table.from_batches(some)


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
    if isinstance(kind, pa.UuidType):
        return pl.Series([value and str(value) for value in values.to_pylist()], dtype=pl.String)
    if isinstance(kind, pa.BaseExtensionType):
        return _series(values.cast(kind.storage_type))
    if pa.types.is_timestamp(kind) and kind.tz:
        return pl.Series(values.cast(pa.timestamp(kind.unit, "UTC")))
    if pa.types.is_decimal(kind) and kind.bit_width != 128:
        if kind.precision <= 38:
            return pl.Series(values.cast(pa.decimal128(kind.precision, kind.scale)))
        return pl.Series([None if value is None else f"{value:f}" for value in values.to_pylist()], dtype=pl.String)
    if pa.types.is_nested(kind) or (series := pl.Series(values)).dtype == pl.Binary:
        return pl.Series([_spelled(value) for value in values.to_pylist()], dtype=pl.String)
    return series


def column_blocks(parts: Iterable[Iterable[pl.Series]], layout: Layout, contract: Terms) -> Iterator[Block]:
    """A block for each part of a file's columns. A column becomes text only if something has to read it as text."""
    numeric, sources, line = blocks.numeric_positions(contract, layout), contract.sources(), 1

    def cells(position: int, values: pl.Series) -> pl.Series:
        declared = [contract.columns[sources[name].column] for name, at in layout.positions.items() if at == position]
        is_taken = declared and not reads_rows(contract) and all(typed.takes(each, values.dtype) for each in declared)
        if is_taken or layout.is_unread(position, contract):
            return values
        texts, has_point = blocks.column_text(values), values.dtype.is_float() or values.dtype.is_decimal()
        return blocks.under_mark(texts, contract.file.decimal) if has_point and position in numeric else texts

    for columns in parts:
        with damage("Parquet file"):
            rows = pl.DataFrame({str(position): cells(position, values) for position, values in enumerate(columns)})
        absent = (pl.lit(None, pl.String).alias(str(position)) for position in range(rows.width, layout.width))
        yield blocks.finished(blocks.numbered(rows.with_columns(absent), line))
        line += rows.height


def _columns(table: Any, layout: Layout, contract: Terms) -> Iterator[pl.Series]:
    """Of a list or struct that nothing reads, it only matters which rows have one."""
    for position, values in enumerate(table.columns):
        is_unread = pa.types.is_nested(values.type) and layout.is_unread(position, contract)
        yield pl.Series(values.is_valid()).replace(False, None) if is_unread else _series(values)


@contextmanager
def open_parquet(path: Path, contract: Terms) -> Iterator[Table]:
    with _opened(path) as parquet:
        layout = HeaderSearch(contract).require(parquet.schema_arrow.names)
        declared = {layout.header[position] for position in layout.positions.values()}
        untyped = [c for c in parquet.schema if c.physical_type in ("INT96", "BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY")]
        respelled = any(c.path in declared and c.logical_type.type in ("NONE", "UUID") for c in untyped)
        parts = (_columns(table, layout, contract) for table in _tables(path, parquet))
        yield Table(layout, column_blocks(parts, layout, contract), respelled=respelled)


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
