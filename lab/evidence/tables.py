"""Tables as a pack keeps them: scrubbed, in Parquet, and known by a digest of their content."""

import hashlib
import io
import json
from pathlib import Path

import polars as pl
import polars.selectors as cs
from pyarrow import parquet

from lab.errors import LabError
from lab.evidence.scrub import Scrubber
from lab.quoting import without_formulas

MAX_CELLS = 20_000_000
MAX_BYTES = 256_000_000


def digest(frame: pl.DataFrame) -> str:
    """SHA-256 of the rows as sorted JSON lines, so that neither row order nor the Parquet writer matters."""
    if frame.is_empty():
        return hashlib.sha256().hexdigest()
    exact = frame.with_columns(cs.binary().bin.encode("hex"), cs.float().cast(pl.String))
    lines = exact.select(pl.struct(sorted(frame.columns)).struct.json_encode().sort()).to_series()
    sha256 = hashlib.sha256()
    for start in range(0, len(lines), 100_000):
        sha256.update(lines.slice(start, 100_000).str.join("\n").item().encode() + b"\n")
    return sha256.hexdigest()


def fingerprint(frame: pl.DataFrame) -> pl.DataFrame:
    """One row that stands for a table too large or too private to keep. An empty table stays empty."""
    return pl.DataFrame({"rows": [frame.height], "sha256": [digest(frame)]}).filter(pl.col("rows") > 0)


def portable(frame: pl.DataFrame) -> pl.DataFrame:
    """Other Parquet readers know neither polars' 128-bit integers nor its enums."""
    return frame.with_columns(
        cs.by_dtype(pl.Int128).cast(pl.Decimal(38, 0)), (cs.categorical() | cs.enum()).cast(pl.String)
    )


def scrubbed(frame: pl.DataFrame, scrubber: Scrubber) -> pl.DataFrame:
    for column in frame.select(cs.string()):
        changed = {old: new for old in column.drop_nulls().unique().sort() if (new := scrubber.value(old)) != old}
        if changed:
            frame = frame.with_columns(column.replace(changed))
    for column in frame.select(cs.nested()):
        frame = frame.with_columns(pl.Series(column.name, scrubber.value(column.to_list()), column.dtype))
    return frame.rename(scrubber.value)


def write(frame: pl.DataFrame, path: Path) -> None:
    """Each page is compressed alone, and the readings of fault trials are long and alike, so pages are large."""
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        frame.write_parquet(file, compression="zstd", compression_level=17, statistics=False, data_page_size=64 << 20)


def as_csv(frame: pl.DataFrame) -> bytes:
    """For a spreadsheet: lists as JSON, and an apostrophe before text that would be taken for a formula."""
    for column in frame.select(cs.nested() | cs.binary() | cs.duration()):
        cells = [
            None if value is None else json.dumps(value, default=str, ensure_ascii=False) for value in column.to_list()
        ]
        frame = frame.with_columns(pl.Series(column.name, cells, pl.String))
    return without_formulas(frame)[0].write_csv(include_bom=True, quote_style="non_numeric").encode()


def read(path: Path) -> pl.DataFrame:
    content = path.read_bytes()
    stated = parquet.read_metadata(io.BytesIO(content))
    size = sum(stated.row_group(group).total_byte_size for group in range(stated.num_row_groups))
    if stated.num_rows * stated.num_columns > MAX_CELLS or size > MAX_BYTES:
        raise LabError(
            f"{path.name} has {stated.num_rows:,} rows of {stated.num_columns} columns in {size:,} bytes. A table in a "
            f"pack holds at most {MAX_CELLS:,} cells and {MAX_BYTES:,} bytes; keep its fingerprint() instead"
        )
    # From bytes, because polars would take a path for a glob.
    return pl.read_parquet(content)
