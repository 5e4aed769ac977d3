"""Which of a reading's records were delivered before, and whether they were the same then."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice

import numpy as np
import polars as pl
from numpy.typing import NDArray

from lab import thresholds
from lab.feeds.contract import Contract
from lab.pipeline.context import Context
from lab.pipeline.settling import keys, skips, versions
from lab.store import merged, segments
from lab.store.entries import Reading
from lab.store.findings import Control
from lab.threads import in_threads

UNQUOTED = "this event was accepted before with other values, since purged."
SEGMENTS_AT_ONCE = 2  # of new records: bounds memory when a large file repeats a large history


def columns_of(context: Context, reading: Reading, names: Iterable[str]) -> pl.DataFrame:
    """Positions and some columns of a reading's valid records."""
    wanted = list(dict.fromkeys(["_record", "_line", *names]))
    frames = (segments.scan(context.files, segment.file).select(wanted).collect() for segment in reading.segments)
    return pl.concat([versions.no_records(context.contract(reading.contract)).select(wanted), *frames])


def declared_content(context: Context, reading: Reading) -> str | None:
    """One digest of a reading's distinct events, in any order. None if it has none, or a purge has left no trace."""
    if context.state.batches[reading.batch].purged or not reading.segments:
        return context.state.contents.get(reading.id)
    contract = context.contract(reading.contract)
    repeats = skips.load(context.files, reading.repeats)
    twice, replaced = (skips.with_outcome(repeats, outcome) for outcome in (skips.DUPLICATE, skips.REPLACED))
    frames = (skips.without(segments.scan(context.files, segment.file), twice) for segment in reading.segments)
    if replaced.height:  # the same changes in another order may leave other ones standing
        is_replaced = pl.col("_record").is_in(replaced["_record"].implode())
        frames = (frame.with_columns(_rest=is_replaced.cast(pl.String)) for frame in frames)
    return keys.content_digest(keys.content_sum(frame.collect(), contract) for frame in frames)


def may_be_alike(context: Context, ours: Reading, theirs: Reading) -> bool:
    """What can be told without reading a record. Equal keys give equal ranges, and the very same index."""
    other_index = ours.index and theirs.index and ours.index != theirs.index
    other_total = ours.contract == theirs.contract and ours.measurements.total != theirs.measurements.total
    if not (ours.repeats or theirs.repeats) and (other_index or other_total or ours.valid != theirs.valid):
        return False
    purged = context.state.purged
    if ours.batch in purged or theirs.batch in purged:
        return True
    return context.keys.bounds(ours)[0] == context.keys.bounds(theirs)[0]


def same_records(context: Context, ours: Reading, theirs: Reading) -> bool:
    """Whether two readings have the same valid records, however they were saved or ordered."""
    if not may_be_alike(context, ours, theirs):
        return False
    if versions.shape(context.contract(ours.contract)) != versions.shape(context.contract(theirs.contract)):
        return False
    content = declared_content(context, ours)
    return content is not None and content == declared_content(context, theirs)


def resaves(context: Context, ours: Reading, theirs: Reading) -> bool:
    """Whether one file is another, saved anew. With no key, undeclared cells may be all that tells records apart."""
    if not (ours.content or theirs.content):
        return same_records(context, ours, theirs)
    contents = (reading.content or declared_content(context, reading) for reading in (ours, theirs))
    return may_be_alike(context, ours, theirs) and len(set(contents)) == 1


def dated_apart(ours: Control, theirs: Control) -> bool:
    """Whether a control file gives a date or a sequence that another does not."""
    stated = ("business_date", "sequence", "first_date", "last_date")
    return any(getattr(ours, name) not in (None, getattr(theirs, name)) for name in stated)


@dataclass
class Holding:
    """The events that a batch registered: its reading's valid records, less those it set aside or only repeated."""

    context: Context
    reading: Reading
    skipped: str | pl.DataFrame | None

    @cached_property
    def unregistered(self) -> pl.DataFrame:
        frame = self.skipped
        frame = frame if isinstance(frame, pl.DataFrame) else skips.load(self.context.files, frame)
        return skips.with_outcome(frame, *skips.VOID).select("_record")

    @property
    def purged(self) -> bool:
        return self.reading.id in self.context.state.digests

    @property
    def contract(self) -> Contract:
        """Purged records cannot be read again, so their types may not be the present ones."""
        return self.context.contract(self.reading.contract)

    @property
    def index(self) -> str | None:
        return (self.context.state.digests.get(self.reading.id) or self.reading).index

    def may_hold(self, bounds: keys.Bounds) -> bool:
        if not self.reading.segments:
            return False
        return self.purged or keys.overlap(bounds, self.context.keys.bounds(self.reading)[0])

    def files(self, bounds: keys.Bounds) -> list[tuple[str, int]]:
        """The files that may have records within the bounds, and how many rows each has."""
        sizes = [segment.records for segment in self.reading.segments]
        if self.purged:
            return list(zip(self.context.state.digests[self.reading.id].segments, sizes, strict=True))
        each = zip(self.reading.segments, self.context.keys.bounds(self.reading)[1], strict=True)
        return [(segment.file, segment.records) for segment, held in each if keys.overlap(bounds, held)]


def by_form(history: Sequence[Holding]) -> Iterator[tuple[Contract | None, list[Holding]]]:
    """The holdings that have their records; then those with only digests, by the contract that made those."""
    forms: dict[str | None, list[Holding]] = {None: []}
    for holding in history:
        forms.setdefault(holding.reading.contract if holding.purged else None, []).append(holding)
    return ((alike[0].contract if form else None, alike) for form, alike in forms.items() if alike)


def registered(alike: Sequence[Holding], bounds: keys.Bounds) -> Iterator[pl.DataFrame]:
    """The events of holdings of one form, several small files at a time, with `_holder`, their place in the list."""
    groups: list[list[tuple[int, str]]] = []
    room = 0
    for holder, holding in enumerate(alike):
        for file, size in holding.files(bounds):
            if size > room:
                groups.append([])
                room = thresholds.COMPARED_ROWS
            groups[-1].append((holder, file))
            room -= size
    for group in groups:
        holders, files = pl.Series([holder for holder, _ in group]), [file for _, file in group]
        rows = merged.read(alike[0].context.files, files).with_columns(_holder=pl.lit(holders).gather("_file"))
        skipping = (n for n in holders.unique() if alike[n].skipped is not None)
        left_out = [alike[n].unregistered.with_columns(_holder=pl.lit(n, pl.Int64)) for n in skipping]
        yield rows.join(pl.concat(left_out), on=["_holder", "_record"], how="anti") if left_out else rows


def known(
    context: Context, reading: Reading, contract: Contract, history: Sequence[Holding]
) -> tuple[list[pl.DataFrame], list[pl.DataFrame]]:
    """Outcomes of the records that history already holds, and the problems of those that changed."""
    if not reading.segments:
        return [], []
    suspects, common = narrow(context, reading, contract, history)
    if not suspects:
        return [], []
    if not contract.key:
        return [skips.marked(overlapping(context, reading, suspects), skips.DUPLICATE)], []
    pieces = sifted(context, reading, contract, common)
    return compared((found for new in pieces for found in paired(new, contract, suspects)), contract)


def sifted(context: Context, reading: Reading, contract: Contract, common: list[keys.Hashes]) -> Iterator[pl.DataFrame]:
    """A reading's records in pieces, less those whose keys `narrow` has ruled out."""
    wanted = keys.index_of(common) if common else None
    for start in range(0, len(reading.segments), SEGMENTS_AT_ONCE):
        frames = (segments.read(context.files, s.file) for s in reading.segments[start : start + SEGMENTS_AT_ONCE])
        new = pl.concat(f if wanted is None else f.filter(keys.among(keys.hashes(f, contract), wanted)) for f in frames)
        if new.height:
            yield new


def compared(
    found: Iterable[tuple[Holding, pl.DataFrame]], contract: Contract
) -> tuple[list[pl.DataFrame], list[pl.DataFrame]]:
    """Each of these pairs is a duplicate, or a conflict with its problems."""
    marks, problems = [], []
    for holding, pairs in found:
        columns = ["_payload"] if holding.purged else [c for c in contract.columns if c not in contract.key]
        differs = pl.any_horizontal(False, *(pl.col(c).ne_missing(pl.col(f"_was_{c}")) for c in columns))
        outcome = pl.when(differs).then(pl.lit(skips.CONFLICT)).otherwise(pl.lit(skips.DUPLICATE))
        marks.append(pairs.select("_record", outcome=outcome))
        if (changed := pairs.filter(differs)).height:
            problems += conflicts(changed, contract, holding, columns)
    return marks, problems


def narrow(
    context: Context, reading: Reading, contract: Contract, history: Sequence[Holding]
) -> tuple[list[Holding], list[keys.Hashes]]:
    """The holdings worth reading, and the only key hashes that can be in them, unless any can."""
    bounds = context.keys.bounds(reading)[0]
    near = [holding for holding in history if holding.may_hold(bounds)]
    if not any(holding.index for holding in near):
        return near, []
    ours = index_for(context, reading, contract)
    indexes = [holding.index for holding in near]
    common = context.keys.common(ours, (holding.index for holding in near if holding.index and not holding.purged))
    for read_as, alike in by_form(near):
        common |= common_with_purged(context, reading, contract, alike) if read_as else {}
    suspects = [holding for holding, index in zip(near, indexes, strict=True) if index is None or index in common]
    return suspects, list(common.values()) if all(indexes) else []


def index_for(context: Context, reading: Reading, contract: Contract) -> keys.Hashes:
    if reading.index:
        return context.keys.index(reading.index)
    return keys.index_of([keys.hashes(segments.read(context.files, s.file), contract) for s in reading.segments])


def common_with_purged(
    context: Context, reading: Reading, contract: Contract, alike: list[Holding]
) -> dict[str, keys.Hashes]:
    frames = (segments.read(context.files, segment.file) for segment in reading.segments)
    both = [(keys.hashes(frame, contract), keys.sealed(keys.digested_as(frame, alike[0].contract))) for frame in frames]
    ours, sealed = map(np.concatenate, zip(*both, strict=True))
    found = context.keys.common(np.sort(sealed), (holding.index for holding in alike if holding.index))
    return {file: ours[keys.among(sealed, common)] for file, common in found.items()}


def paired(new: pl.DataFrame, contract: Contract, history: Sequence[Holding]) -> Iterator[tuple[Holding, pl.DataFrame]]:
    """New records beside the registered ones of the same identity, whose columns start with `_was_`."""
    bounds = keys.bounds_of(keys.leading(new, contract))
    for read_as, alike in by_form(history):
        ours = new.with_columns(keys.digested_as(new, read_as)) if read_as else new
        on = ["_key"] if read_as else keys.identity(contract)
        for old in registered(alike, bounds):
            old = old.rename({name: f"_was_{name}" for name in old.columns if name not in on})
            pairs = ours.lazy().join(old.lazy(), on=on, nulls_equal=True).collect()
            pairs, start = pairs if pairs["_was__holder"].is_sorted() else pairs.sort("_was__holder"), 0
            for count, holder in pairs["_was__holder"].rle().struct.unnest().rows():
                yield alike[holder], pairs.slice(start, count)
                start += count


def sharing(context: Context, reading: Reading, history: Sequence[Holding]) -> Iterator[Holding]:
    """The holdings that have any event of a reading; some perhaps more than once."""
    contract = context.contract(reading.contract)
    suspects = narrow(context, reading, contract, history)[0] if reading.segments else []
    for segment in reading.segments if suspects else ():
        events = segments.read(context.files, segment.file).unique(keys.identity(contract))
        yield from (holding for holding, _ in paired(events, contract, suspects))


def overlapping(context: Context, reading: Reading, history: Sequence[Holding]) -> pl.DataFrame:
    """With no key: a row that history holds n times makes repeats of its first n occurrences in a reading.

    Rows are compared by SHA-256, and history a file at a time, so that no values need stay in memory.
    """
    contract, bounds = context.contract(reading.contract), context.keys.bounds(reading)[0]
    ranges = [None if holding.purged else context.keys.bounds(holding.reading)[0] for holding in history]

    repeats = pl.DataFrame(schema={"_record": pl.Int64})
    for read_as, alike in by_form(history):
        sieve = keys.Sieve(contract.columns, reading.valid)
        frames = (segments.scan(context.files, segment.file) for segment in reading.segments)
        in_range = keys.within(keys.span(ranges), contract)
        left = (skips.without(frame.filter(in_range), repeats).collect() for frame in frames)
        ours: Iterator[pl.DataFrame] = (keys.digested_as(frame, read_as) if read_as else frame for frame in left)
        theirs = registered(alike, bounds)
        theirs = theirs if read_as else (frame.filter(keys.within(bounds, contract)) for frame in theirs)
        is_worth_sifting = not read_as and sum(holding.reading.valid for holding in alike) > reading.valid
        if is_worth_sifting:  # the sieve has been shown all our rows before it sifts any
            ours, theirs = map(sieve.show, ours), map(sieve.sift, theirs)
        with closing(in_threads(partial(keys.fingerprints, contract=contract), chain(ours, theirs))) as prints:
            new = pl.concat(islice(prints, len(reading.segments))).sort("_key", maintain_order=True)
            place, count = tallied(new["_key"], (frame["_key"] for frame in prints))
        repeats = pl.concat([repeats, new.select("_record").filter(place < count)])
    return repeats.sort("_record")


def tallied(ours: pl.Series, theirs: Iterable[pl.Series]) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
    """For each of our sorted values: how many equal ones come before it, and how many are among theirs."""
    counts = np.zeros(len(ours), np.uint32)
    for some in (values.sort() for values in theirs if len(ours)):
        places = ours.search_sorted(some, side="left").clip(upper_bound=len(ours) - 1)
        np.add.at(counts, places.filter(ours.gather(places) == some).to_numpy(), np.uint32(1))
    each = np.arange(len(ours), dtype=np.uint32)
    first = np.maximum.accumulate(each * ours.ne_missing(ours.shift()).to_numpy())
    return each - first, counts[first]


def count_shared(context: Context, left: Reading, right: Reading) -> tuple[int, int, int]:
    """How many keys, or with no key records, each reading has, and both. Hashes are enough for a suspicion."""
    contract = context.contract(left.contract)
    indexes = (
        index_for(context, each, contract) if each.segments else np.zeros(0, np.uint64) for each in (left, right)
    )
    ours, theirs = (pl.Series(keys.distinct(index) if contract.key else index) for index in indexes)
    return len(ours), len(theirs), int(np.less(*tallied(ours, [theirs])).sum())


def lacking(context: Context, reading: Reading, other: Reading) -> pl.DataFrame:
    """With no key: the records of a reading that another does not have, occurrence for occurrence."""
    records = columns_of(context, reading, [])
    if not (reading.segments and other.segments):
        return records
    return records.join(overlapping(context, reading, [Holding(context, other, None)]), on="_record", how="anti")


def conflicts(changed: pl.DataFrame, contract: Contract, holding: Holding, columns: list[str]) -> list[pl.DataFrame]:
    source = holding.context.state.batches[holding.reading.batch].received
    opening = pl.format("event {} was accepted from {}", skips.named(contract.key), pl.lit(source.file))
    advice = f"If {source.file} was wrong, ingest its whole correction with --supersedes {source.batch}."
    advice += ' If files bring updates, set mode = "changes".' * (contract.mode == "events")
    if holding.purged:
        return [skips.problems(changed, contract.key[0], "conflict", pl.lit(f"{UNQUOTED} {advice}"))]
    found = []
    for name in columns:
        was, now = skips.shown(f"_was_{name}"), skips.shown(name)
        message = pl.format("{} with {} {} and now has {}. {}", opening, pl.lit(name), was, now, pl.lit(advice))
        rows = changed.filter(pl.col(name).ne_missing(pl.col(f"_was_{name}")))
        found.append(skips.problems(rows, name, "conflict", message))
    return found
