"""An artifact becomes a reading: typed segments, problems, measurements, and keys that the file itself repeats."""

import hashlib
from collections.abc import Callable

import msgspec
import polars as pl

from lab import thresholds
from lab.feeds.contract import Contract
from lab.feeds.reading import Chunk, Reader
from lab.pipeline import telemetry
from lab.pipeline.context import Context
from lab.pipeline.display import progress
from lab.pipeline.settling import keys, skips
from lab.store import segments
from lab.store.entries import Reading, Segment, Validated
from lab.store.state import Batch
from lab.threads import ahead

Listener = Callable[[Segment, pl.DataFrame], None]


class Keys:
    """Follows the keys of a file. While they only rise they are unique, and their ranges are index enough.

    Ranges also do for a long run of numbers in any order, of which an index would rule out few; and for the dates of a
    large file with no key, whose index would cost a good part of its load.
    """

    def __init__(self, context: Context, contract: Contract) -> None:
        self._context, self._contract = context, contract
        self._hashes: list[keys.Hashes] | None = None
        self.bounds: list[keys.Bounds] = []

    def add(self, records: pl.DataFrame, earlier: list[Segment]) -> None:
        column = keys.leading(records, self._contract)
        if self._hashes is None and not self._range_will_do(column):
            read = (segments.read(self._context.files, segment.file) for segment in earlier)
            self._hashes = [keys.hashes(frame, self._contract) for frame in read]
        if self._hashes is not None:
            self._hashes.append(keys.hashes(records, self._contract))
        is_rising = self._hashes is None and bool(self._contract.key)
        self.bounds.append((column[0], column[-1]) if is_rising else keys.bounds_of(column))

    def _range_will_do(self, column: pl.Series) -> bool:
        last = self.bounds[-1] if self.bounds else None
        if column.has_nulls():
            return False
        if not self._contract.key:
            is_large = bool(last) or len(column) > thresholds.SMALL_FILE_ROWS
            return is_large and keys.dating(self._contract) is not None
        if last and column[0] <= last[1]:
            return False
        return column.is_sorted() and bool((column[1:] != column[:-1]).all())

    def index(self) -> keys.Hashes | None:
        pieces, self._hashes = self._hashes, None
        if not pieces or keys.is_run(pieces, keys.span(self.bounds), self._contract):
            return None
        return keys.index_of(pieces)


def detached(rows: pl.DataFrame) -> pl.DataFrame:
    """A copy that owns its text. Rows picked out of a block point into it, and would keep all of it in memory."""
    return pl.DataFrame.deserialize(rows.serialize()) if rows.height else rows.clear()


def declared(rows: pl.DataFrame) -> pl.DataFrame:
    """Undeclared cells stay in the artifact alone."""
    return rows.drop("_rest") if "_rest" in rows.columns else rows


def write_segment(context: Context, contract: Contract, chunk: Chunk) -> Segment | None:
    if chunk.records.is_empty():
        return None
    file = segments.write_records(context.files, declared(chunk.records), contract.key)
    numbers = chunk.records["_record"]
    days = keys.bounds_of(chunk.records.select(keys.when(contract)).to_series()) if contract.window else None
    return Segment(file=file, records=len(numbers), first=numbers[0], last=numbers[-1], days=days)


@telemetry.stage("validate")
def validate(context: Context, batch: Batch, contract: Contract, listen: Listener | None = None) -> Reading:
    """Read a batch's artifact and commit what was found, whatever is decided about the batch afterwards."""
    return committed(context, read_artifact(context, batch, contract, listen))


def committed(context: Context, reading: Reading) -> Reading:
    context.ledger.commit(lambda state: [] if reading.id in state.readings else [Validated(reading=reading)])
    return reading


def read_artifact(context: Context, batch: Batch, contract: Contract, listen: Listener | None) -> Reading:
    """This writes files and no commit, so several may run in threads."""
    files, contract = context.files, contract.for_sheet(batch.received.sheet)
    stored: list[Segment] = []
    problems, invalid = [], []
    followed = Keys(context, contract)
    sums = []
    # Parsing, writing and summing each have serial parts, so they run side by side, a chunk apart.
    with (
        files.checking(batch.received.artifact) as path,
        ahead(iter(reader := Reader(path, contract)), path) as chunks,
        ahead(((chunk, write_segment(context, contract, chunk)) for chunk in chunks), path) as written,
        progress(batch.received.file, " records") as advance,
    ):
        for chunk, segment in written:
            advance(chunk.records.height + chunk.invalid.height)
            problems.append(detached(chunk.problems))
            invalid.append(detached(declared(chunk.invalid)))
            if segment is None:
                continue
            records = declared(chunk.records)
            # Otherwise the segments hold all that the content is made of, and it is worked out if it is ever needed.
            if contract.mode == "replace" or (not contract.key and "_rest" in chunk.records.columns):
                sums.append(keys.content_sum(chunk.records, contract))
            followed.add(records, stored)
            stored.append(segment)
            if listen:
                listen(segment, records)

    index = followed.index()
    repeats: list[pl.DataFrame] = []
    if contract.key and index is not None and (twice := index[1:][index[1:] == index[:-1]]).size:
        frames = (segments.read(files, segment.file) for segment in stored)
        suspects = (detached(frame.filter(keys.among(keys.hashes(frame, contract), twice))) for frame in frames)
        repeats, found = repeated_keys(pl.concat(suspects), contract)
        problems.append(found)

    reading = Reading(
        id="",
        batch=batch.id,
        contract=context.retain(contract),
        segments=tuple(stored),
        measurements=reader.measurements,
        checks=tuple(reader.checks),
        problems=segments.write_any(files, problems),
        invalid=segments.write_any(files, invalid),
        repeats=segments.write_any(files, [skips.merged(repeats)]),
        bounds=context.keys.put_bounds(followed.bounds) if stored else None,
        index=None if index is None else context.keys.put_index(index),
        content=keys.content_digest(sums) if sums else None,
    )
    return msgspec.structs.replace(reading, id=hashlib.sha256(msgspec.json.encode(reading)).hexdigest()[:16])


def repeated_keys(suspects: pl.DataFrame, contract: Contract) -> tuple[list[pl.DataFrame], pl.DataFrame]:
    """Equal records under one key leave the first standing; any difference makes conflicts of them all.

    In a feed of changes that holds for records of one key and order, and a key's last change replaces the others.
    """
    same = keys.change_identity(contract)
    if contract.mode == "changes" and not contract.changes.order:
        same.append("_record")
    payload = pl.struct(name for name in suspects.columns if name not in ("_record", "_line"))
    compared = suspects.with_columns(
        _differs=payload.n_unique().over(same) > 1,
        _first=pl.col("_record").min().over(same),
        _last=pl.col("_record").max().over(same),
    )
    conflicts = compared.filter("_differs")
    duplicates = compared.filter(~pl.col("_differs"), pl.col("_record") != pl.col("_first"))
    other = pl.when(pl.col("_record") == pl.col("_first")).then("_last").otherwise("_first")
    message = pl.format(
        "event {} is in this file more than once with different values; see record {}.",
        skips.named(contract.key),
        other,
    )
    marks = [skips.marked(conflicts, skips.CONFLICT), skips.marked(duplicates, skips.DUPLICATE)]
    if contract.mode == "changes":
        order = pl.col(same[-1])
        marks.append(skips.marked(suspects.filter(order < order.max().over(contract.key)), skips.REPLACED))
    return marks, skips.problems(conflicts, contract.key[0], "conflict", message)
