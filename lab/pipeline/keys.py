"""Stable hashes of keys and payloads, and the ranges and indexes that narrow a search for a key.

Narrowing never decides anything: a match is confirmed on the values, or on their SHA-256 once they are purged.
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import msgspec
import numpy as np
import polars as pl
import polars_hash
from numpy.typing import NDArray

from lab import thresholds
from lab.feeds.contract import Contract
from lab.feeds.values import schema
from lab.store.entries import Reading
from lab.store.files import Files

Hashes: TypeAlias = NDArray[np.uint64]
Bounds: TypeAlias = tuple[Any, Any] | None  # None where they are unknown

_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def identity(contract: Contract) -> list[str]:
    """The columns that identify a record: its key, or with none, all of them."""
    return contract.key or sorted(contract.columns)


def canonical(types: pl.Schema, columns: Iterable[str]) -> pl.Expr:
    """Text that is equal for two rows exactly when their typed values are, in any release of polars."""
    cells = []
    for name in columns:
        if types[name] == pl.String:
            cell = pl.concat_str(pl.col(name).str.len_bytes(), pl.col(name), separator=":")
        else:
            cell = pl.col(name).to_physical().cast(pl.String)
        cells.append(cell.fill_null("~"))
    return pl.concat_str(cells, separator="|")


def sha256(text: pl.Expr) -> pl.Expr:
    digest: pl.Expr = polars_hash.CryptographicHashingNameSpace(text).sha2_256()
    return digest.str.decode("hex")


def digested(records: pl.DataFrame, contract: Contract) -> pl.DataFrame:
    """Records as a purge leaves them."""
    return records.select(
        "_record",
        "_line",
        _key=sha256(canonical(records.schema, identity(contract))),
        _payload=sha256(canonical(records.schema, sorted(contract.columns))),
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


def content_sum(records: pl.DataFrame, contract: Contract) -> Hashes:
    """The records' SHA-256 digests added as four 64-bit lanes, so that order and splitting do not matter."""
    records = records if "_rest" in records.columns else records.with_columns(_rest=pl.lit(""))
    columns = [*sorted(contract.columns), "_rest"]
    digests = records.select(sha256(canonical(records.schema, columns))).to_series()
    lanes: Hashes = digests.bin.reinterpret(dtype=pl.Array(pl.UInt64, 4)).to_numpy().sum(axis=0, dtype=np.uint64)
    return lanes


def content_digest(sums: Iterable[Hashes]) -> str:
    return sum(sums, np.zeros(4, np.uint64)).astype("<u8").tobytes().hex()


def hashes(records: pl.DataFrame, contract: Contract) -> Hashes:
    key = identity(contract)
    only = records.schema[key[0]] if len(contract.key) == 1 else None
    if only == pl.Int64:
        return records[key[0]].fill_null(0).to_numpy().view(np.uint64) * _ODD_MULTIPLIER
    text = pl.col(key[0]).fill_null("") if only == pl.String else canonical(records.schema, key)
    hashed = records.select(polars_hash.NonCryptographicHashingNameSpace(text).xxh3_64())
    return hashed.to_series().to_numpy()


def index_of(pieces: Sequence[Hashes]) -> Hashes:
    return pl.concat(map(pl.Series, pieces), rechunk=False).sort().to_numpy()


def among(needles: Hashes, index: Hashes) -> NDArray[np.bool_]:
    """Which of the needles a sorted, non-empty index holds."""
    found: NDArray[np.bool_] = index.take(index.searchsorted(needles), mode="clip") == needles
    return found


def shared(left: Hashes, right: Hashes) -> Hashes:
    small, large = sorted((left, right), key=len)
    if len(small) < thresholds.MERGED_HASHES:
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


def leading(records: pl.DataFrame, contract: Contract) -> pl.Series:
    """The column whose range stands for the records' identities."""
    name = contract.key[0] if contract.key else dating(contract) or identity(contract)[0]
    return records[name].to_physical()


def bounds_of(column: pl.Series) -> Bounds:
    return None if column.has_nulls() or column.is_empty() else (column.min(), column.max())


def span(each: Sequence[Bounds]) -> Bounds:
    known = [bounds for bounds in each if bounds]
    return (min(b[0] for b in known), max(b[1] for b in known)) if known and len(known) == len(each) else None


def overlap(left: Bounds, right: Bounds) -> bool:
    return left is None or right is None or bool(left[0] <= right[1] and right[0] <= left[1])


class Pool:
    """Small indexes merged in memory, so that a process searches a thousand small batches about as fast as ten."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self._runs: list[tuple[Hashes, NDArray[np.int32]]] = []  # sorted hashes, and the number of each one's file

    def has_room(self, index: Hashes) -> bool:
        pooled = sum(len(run) for run, _ in self._runs)
        return len(index) <= thresholds.SMALL_INDEX_HASHES and pooled < thresholds.POOLED_HASHES

    def add(self, file: str, index: Hashes) -> None:
        owners = np.full(len(index), self.numbers.setdefault(file, len(self.numbers)), np.int32)
        while self._runs and len(self._runs[-1][0]) <= 2 * len(index):
            run, theirs = self._runs.pop()
            index, owners = np.concatenate([run, index]), np.concatenate([theirs, owners])
            order = index.argsort(kind="stable")
            index, owners = index[order], owners[order]
        self._runs.append((index, owners))

    def sharing(self, ours: Hashes) -> set[int]:
        found = ((run, owners, shared(ours, run)) for run, owners in self._runs)
        return {
            n for run, owners, common in found if common.size for n in np.unique(owners[among(run, common)]).tolist()
        }


class KeyIndex:
    """Reads and writes the narrowing files. Bounds are key values, which is why they are not in the ledger."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._pool = Pool()
        self._bounds: dict[str, tuple[Bounds, list[Bounds]]] = {}

    def put_bounds(self, each: list[Bounds]) -> str:
        return self._files.put(msgspec.json.encode(each))

    def bounds(self, reading: Reading) -> tuple[Bounds, list[Bounds]]:
        """Of the whole reading, and of each segment."""
        if reading.bounds is None:
            return None, []
        if reading.bounds not in self._bounds:
            each = msgspec.json.decode(self._files.read(reading.bounds), type=list[Bounds])
            self._bounds[reading.bounds] = span(each), each
        return self._bounds[reading.bounds]

    def put_index(self, index: Hashes) -> str:
        return self._files.put(index.astype("<u8", copy=False).data)

    def index(self, file: str) -> Hashes:
        return np.frombuffer(self._files.read(file), "<u8")

    def common(self, ours: Hashes, files: Iterable[str]) -> dict[str, Hashes]:
        """For each of these indexes that shares any hash with ours, the shared ones."""
        pool, found = self._pool, {}
        sharing = pool.sharing(ours)
        for file in files:
            if file in pool.numbers and pool.numbers[file] not in sharing:
                continue
            index = self.index(file)
            if (both := shared(ours, index)).size:
                found[file] = both
            if file not in pool.numbers and pool.has_room(index):
                pool.add(file, index)
        return found
