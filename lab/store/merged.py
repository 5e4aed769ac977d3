"""Merged files: many small tables of one kind as a single Parquet file, since opening a file costs more than its rows.

A merged file has its sources' rows as they are stored, with `_source`, the place of each row's file among them, and
`_row`, its place in that file. The sources stay, and no result depends on which of the two is read.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from io import BytesIO
from typing import NamedTuple, TypeVar

import polars as pl

from lab import thresholds
from lab.errors import Damaged, Overtaken
from lab.store import segments
from lab.store.files import Files

T = TypeVar("T")


class Share(NamedTuple):
    """Some wanted files that one merged file holds."""

    positions: list[int]  # in the list of wanted files
    sources: list[int]  # their places in the merged file


def joined(tables: Sequence[pl.DataFrame]) -> pl.DataFrame:
    sources = pl.Series([place for place, _ in enumerate(tables)], dtype=pl.Int32).repeat_by(
        pl.Series(map(len, tables))
    )
    rows = pl.concat(tables, how="diagonal").with_columns(_source=sources.explode(empty_as_null=False))
    return rows.with_columns(_row=pl.int_range(pl.len(), dtype=pl.Int64).over("_source"))


def as_stored(files: Files, file: str) -> pl.DataFrame:
    return pl.read_parquet(BytesIO(files.read(file)))


def unless_lost(load: Callable[[str], T], home: str) -> T | None:
    """A merged file only repeats its sources. It may be gone because another process has just purged one of them."""
    try:
        return load(home)
    except (Damaged, Overtaken):
        return None


def locate(files: Files, wanted: Sequence[str], load: Callable[[str], T]) -> Iterator[tuple[T | None, Share]]:
    """Each merged file that is worth reading, as `load` gives it; and last, with None, the files to read one by one."""
    shares: defaultdict[str | None, Share] = defaultdict(lambda: Share([], []))
    for position, file in enumerate(wanted):
        home, place = files.merged_into.get(file, (None, 0))
        shares[home].positions.append(position)
        shares[home].sources.append(place)
    loose, enough = [], max(2, thresholds.MERGE_BATCHES // 8)  # fewer are read sooner by themselves
    for home, share in shares.items():
        if home and len(share.positions) >= enough and (loaded := unless_lost(load, home)) is not None:
            yield loaded, share
        else:
            loose += share.positions
    yield None, Share(sorted(loose), [])


def scan(files: Files, wanted: Sequence[str]) -> Iterator[pl.LazyFrame]:
    """The rows of some tables, as `segments.scan` gives them, with `_file` the position of each table in the list."""
    for content, share in locate(files, wanted, files.read):
        if content is None:
            for position in share.positions:
                yield segments.scan(files, wanted[position]).with_columns(_file=pl.lit(position, pl.Int64))
            continue
        rows = segments.with_positions(pl.scan_parquet(BytesIO(content)))
        places = pl.LazyFrame([share.positions, share.sources], {"_file": pl.Int64, "_source": pl.Int32}, orient="col")
        yield rows.join(places, on="_source", maintain_order="left").drop("_source")


def read(
    files: Files, wanted: Sequence[str], narrow: Callable[[pl.LazyFrame], pl.LazyFrame] = lambda rows: rows
) -> pl.DataFrame:
    """The same as one frame, in the order of the list, which must not be empty."""
    rows = pl.concat((narrow(rows).collect() for rows in scan(files, wanted)), how="diagonal")
    return rows if rows["_file"].is_sorted() else rows.sort("_file", maintain_order=True)
