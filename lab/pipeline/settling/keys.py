"""Stable hashes of keys and payloads, and the ranges and indexes that narrow a search for a key.

Narrowing never decides anything: a match is confirmed on the values, or on their SHA-256.
"""

import binascii
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

import msgspec
import numpy as np
import polars as pl
import polars_hash
from numpy.typing import NDArray

from lab import thresholds
from lab.feeds.contract import Contract
from lab.feeds.values import schema
from lab.lineage.versions import local_day
from lab.store import merged
from lab.store.entries import Reading
from lab.store.files import Files

Hashes: TypeAlias = NDArray[np.uint64]
Bounds: TypeAlias = tuple[Any, Any] | None  # None where they are unknown

_bounds_decoder = msgspec.json.Decoder(list[Bounds])
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_INVERSE = np.uint64(pow(int(_ODD_MULTIPLIER), -1, 2**64))  # turns an integer key's hash back into the key


def identity(contract: Contract) -> list[str]:
    """The columns that identify a record: its key, or with none, all of them."""
    return contract.key or sorted(contract.columns)


def canonical(records: pl.DataFrame, columns: Iterable[str]) -> pl.Expr:
    """Text that is equal for two rows exactly when their typed values are, in any release of polars."""
    forms, values = [], []
    for name in columns:
        cell, dtype = pl.col(name), records.schema[name]
        if dtype == pl.String:
            form, cells = "{}:{}", [cell.str.len_bytes(), cell]
        else:
            form, cells = "{}", [cell.cast(pl.String) if dtype in (pl.Float64, pl.Boolean) else cell.to_physical()]
        if records[name].has_nulls():
            form, cells = "{}", [pl.format(form, *cells).fill_null("~")]
        forms.append(form)
        values += cells
    return pl.format("|".join(forms), *values)


def sha256(text: pl.Expr) -> pl.Expr:
    digest: pl.Expr = polars_hash.CryptographicHashingNameSpace(text).sha2_256()
    return digest.str.decode("hex")


def change_identity(contract: Contract) -> list[str]:
    """The columns in which a record equals those that it repeats or contradicts."""
    return [*identity(contract), *filter(None, [contract.changes.order])]


def when(contract: Contract) -> list[pl.Expr]:
    """`_when`, where it decides what replaces a record: the order of a change, or the day in a window."""
    if window := contract.window:
        return [local_day(window.column, schema(contract)[window.column], contract.timezone).alias("_when")]
    return [pl.col(contract.changes.order).alias("_when")] if contract.changes.order else []


def digested(records: pl.DataFrame, contract: Contract) -> pl.DataFrame:
    """Records as a purge leaves them."""
    return records.select(
        "_record",
        "_line",
        *when(contract),
        _key=sha256(canonical(records, identity(contract))),
        _payload=sha256(canonical(records, sorted(contract.columns))),
    )


def digested_as(records: pl.DataFrame, contract: Contract) -> pl.DataFrame:
    """Like `digested`, for records that may have other types. A value that these types cannot hold matches nothing."""
    fits = {}
    for name, dtype in schema(contract).items():
        if records.schema.get(name) != dtype:
            column = records.get_column(name, default=pl.Series(name, [None] * records.height))
            try:
                converted = column.cast(dtype, strict=False)
                fits[name] = converted.cast(column.dtype, strict=False).eq_missing(column)
            except pl.exceptions.PolarsError:
                converted, fits[name] = pl.Series(name, [None] * records.height, dtype), column.is_null()
            records = records.with_columns(converted)

    def unless_unfit(digest: str, columns: Iterable[str]) -> pl.Expr:
        fit = pl.all_horizontal(True, *(pl.lit(fits[name]) for name in columns if name in fits))
        return pl.when(fit).then(digest).otherwise(pl.lit(bytes(32)))

    return digested(records, contract).with_columns(
        unless_unfit("_key", identity(contract)), unless_unfit("_payload", contract.columns)
    )


def sealed(digests: pl.DataFrame) -> Hashes:
    """Hashes for the index of purged records. The ordinary ones are quicker, and can be turned back into keys."""
    return digests["_key"].bin.head(8).bin.reinterpret(dtype=pl.UInt64).to_numpy()


def lanes(records: pl.DataFrame, columns: Iterable[str]) -> Hashes:
    """Each record's SHA-256, as a row of four 64-bit numbers. binascii decodes the digits faster than polars does."""
    digits = polars_hash.CryptographicHashingNameSpace(canonical(records, columns)).sha2_256()
    table = records.select(digits.cast(pl.Binary).bin.reinterpret(dtype=pl.Array(pl.UInt64, 8))).to_series().to_numpy()
    return np.frombuffer(binascii.unhexlify(table.data), "<u8").reshape(-1, 4)


def fingerprints(records: pl.DataFrame, contract: Contract) -> pl.DataFrame:
    """Each `_record`, with as `_key` the first 128 bits of the SHA-256 of its identity, which a purge leaves too."""
    if "_key" in records.columns:
        return records.select("_record", pl.col("_key").bin.head(16).bin.reinterpret(dtype=pl.UInt128))
    digests = lanes(records, identity(contract))
    low, high = (pl.Series(digests[:, lane]).cast(pl.UInt128) for lane in (0, 1))
    return records.select("_record", _key=high * pl.Series([1 << 64], dtype=pl.UInt128) + low)


def content_sum(records: pl.DataFrame, contract: Contract) -> Hashes:
    """The records' SHA-256 digests added lane by lane, so that order and splitting do not matter."""
    records = records if "_rest" in records.columns else records.with_columns(_rest=pl.lit(""))
    total: Hashes = lanes(records, [*sorted(contract.columns), "_rest"]).sum(axis=0, dtype=np.uint64)
    return total


def content_digest(sums: Iterable[Hashes]) -> str:
    return sum(sums, np.zeros(4, np.uint64)).astype("<u8").tobytes().hex()


def is_numbered(contract: Contract) -> bool:
    """Whether the key is one integer, whose hash can be turned back into it."""
    return [contract.columns[name].type for name in contract.key] == ["integer"]


def hashes(records: pl.DataFrame, contract: Contract) -> Hashes:
    key = identity(contract)
    if is_numbered(contract):
        return records[key[0]].fill_null(0).to_numpy().view(np.uint64) * _ODD_MULTIPLIER
    is_named = len(contract.key) == 1 and records.schema[key[0]] == pl.String
    text = pl.col(key[0]).fill_null("") if is_named else canonical(records, key)
    hashed = records.select(polars_hash.NonCryptographicHashingNameSpace(text).xxh3_64())
    return hashed.to_series().to_numpy()


def index_of(pieces: Sequence[Hashes]) -> Hashes:
    return pl.concat(map(pl.Series, pieces), rechunk=False).sort().to_numpy()


def is_run(pieces: Sequence[Hashes], bounds: Bounds, contract: Contract) -> bool:
    """Whether these hashes are of many integer keys, all different, that take up most of the numbers in their range."""
    count = sum(map(len, pieces))
    if not (is_numbered(contract) and bounds) or count < thresholds.RUN_KEYS or bounds[1] - bounds[0] >= 1.5 * count:
        return False
    seen = np.zeros(bounds[1] - bounds[0] + 1, bool)
    for piece in pieces:
        seen[(piece * _INVERSE).view(np.int64) - bounds[0]] = True
    return bool(np.count_nonzero(seen) == count)


def among(needles: Hashes, index: Hashes) -> NDArray[np.bool_]:
    """Which of the needles a sorted, non-empty index holds."""
    found: NDArray[np.bool_] = index.take(index.searchsorted(needles), mode="clip") == needles
    return found


def shared(left: Hashes, right: Hashes) -> Hashes:
    small, large = sorted((left, right), key=len)
    if len(small) < thresholds.LONG_INDEX_HASHES:
        return small[among(small, large)]
    # Two long sorted runs merge several times faster than one is looked up in the other.
    ours, theirs = (pl.LazyFrame({"hash": distinct(side)}).set_sorted("hash") for side in (small, large))
    return ours.join(theirs, on="hash", maintain_order="left").collect().to_series().to_numpy()


def distinct(index: Hashes) -> Hashes:
    new = index[1:] != index[:-1]
    return index if new.all() else index[np.concatenate([[True], new])]


def dating(contract: Contract) -> str | None:
    """With no key, the column whose range is kept: a time separates files best."""
    return next((name for name in sorted(contract.columns) if schema(contract)[name].is_temporal()), None)


def ranged(contract: Contract) -> pl.Expr:
    """The column whose range stands for the records' identities."""
    return pl.col(contract.key[0] if contract.key else dating(contract) or identity(contract)[0]).to_physical()


def leading(records: pl.DataFrame, contract: Contract) -> pl.Series:
    return records.select(ranged(contract)).to_series()


def within(bounds: Bounds, contract: Contract) -> pl.Expr:
    """With no key, the records whose date is within some bounds."""
    return ranged(contract).is_between(*bounds) if bounds and dating(contract) else pl.lit(True)


def bounds_of(column: pl.Series) -> Bounds:
    return None if column.has_nulls() or column.is_empty() else (column.min(), column.max())


def span(each: Sequence[Bounds]) -> Bounds:
    known = [bounds for bounds in each if bounds]
    return (min(b[0] for b in known), max(b[1] for b in known)) if known and len(known) == len(each) else None


def overlap(left: Bounds, right: Bounds) -> bool:
    return left is None or right is None or bool(left[0] <= right[1] and right[0] <= left[1])


class Sieve:
    """Keeps every row that equals one it was shown, and about a fifth of the rest.

    It uses polars' own hash, which is quick, and may change between releases: a sieve is never stored.
    """

    def __init__(self, columns: Iterable[str], rows: int) -> None:
        self._columns, self._shown = list(columns), np.zeros(1 << (4 * rows).bit_length(), bool)

    def show(self, rows: pl.DataFrame) -> pl.DataFrame:
        self._shown[self._places(rows)] = True
        return rows

    def sift(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.filter(self._shown[self._places(rows)])

    def _places(self, rows: pl.DataFrame) -> NDArray[np.int64]:
        return rows.select(self._columns).hash_rows().to_numpy().view(np.int64) & (len(self._shown) - 1)


class KeyIndex:
    """Reads and writes the narrowing files. Bounds are key values, which is why they are not in the ledger."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._bounds: dict[str, tuple[Bounds, list[Bounds]]] = {}
        self._merged_bounds: dict[str, list[bytes]] = {}
        self._indexes: dict[str, tuple[NDArray[Any], ...]] = {}
        self._cached = 0

    def put_bounds(self, each: list[Bounds]) -> str:
        return self._files.put(msgspec.json.encode(each))

    def bounds(self, reading: Reading) -> tuple[Bounds, list[Bounds]]:
        """Of the whole reading, and of each segment."""
        if reading.bounds is None:
            return None, []
        if reading.bounds not in self._bounds:
            each = _bounds_decoder.decode(self._stored_bounds(reading.bounds))
            self._bounds[reading.bounds] = each[0] if len(each) == 1 else span(each), each
        return self._bounds[reading.bounds]

    def _stored_bounds(self, file: str) -> bytes:
        home, place = self._files.merged_into.get(file, (None, 0))
        if home and home not in self._merged_bounds:
            table = merged.unless_lost(partial(merged.as_stored, self._files), home)
            self._merged_bounds[home] = [] if table is None else table["bounds"].to_list()
        each = self._merged_bounds.get(home or "")
        return each[place] if each else self._files.read(file)

    def bounds_table(self, file: str) -> pl.DataFrame:
        """This and `index_table` are the forms in which these files are merged."""
        return pl.DataFrame({"bounds": [self._files.read(file)]})

    def put_index(self, index: Hashes) -> str:
        return self._files.put(index.astype("<u8", copy=False).data)

    def index(self, file: str) -> Hashes:
        return np.frombuffer(self._files.read(file), "<u8")

    def index_table(self, file: str) -> pl.DataFrame:
        return pl.DataFrame({"hash": self.index(file)})

    def common(self, ours: Hashes, files: Iterable[str]) -> dict[str, Hashes]:
        """For each of these indexes that shares any hash with ours, the shared ones."""
        wanted, found = list(files), dict[str, Hashes]()
        for loaded, share in merged.locate(self._files, wanted, partial(self._load, is_merged=True)):
            names = [wanted[position] for position in share.positions]
            if loaded is None:
                found |= {file: shared(ours, self._load(file, is_merged=False)[0]) for file in names}
            elif (both := shared(ours, loaded[0])).size:
                index, sources = (column[among(loaded[0], both)] for column in loaded)
                found |= {file: index[sources == source] for file, source in zip(names, share.sources, strict=True)}
        return {file: hashes for file, hashes in found.items() if hashes.size}

    def _load(self, file: str, *, is_merged: bool) -> tuple[NDArray[Any], ...]:
        """Sorted hashes, and in a merged index, the source of each."""
        if loaded := self._indexes.get(file):
            return loaded
        if is_merged:
            table = merged.as_stored(self._files, file)
            loaded = table["hash"].to_numpy(), table["_source"].to_numpy()
        else:
            loaded = (self.index(file),)
        is_small = is_merged or len(loaded[0]) <= thresholds.SMALL_FILE_ROWS
        if is_small and self._cached < thresholds.CACHED_HASHES:
            self._indexes[file], self._cached = loaded, self._cached + len(loaded[0])
        return loaded
