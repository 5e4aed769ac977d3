"""Which of a reading's records were delivered before, and whether they were the same then."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from lab.feeds.contract import Contract
from lab.pipeline import keys, skips, versions
from lab.pipeline.context import Context
from lab.store import segments
from lab.store.entries import Reading
from lab.store.findings import Control

UNQUOTED = "this event was accepted before with other values, since purged."
SEGMENTS_AT_ONCE = 4  # of new records: bounds memory when a large file repeats a large history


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
    twice = skips.with_outcome(skips.load(context.files, reading.repeats), skips.DUPLICATE)
    frames = (skips.without(segments.scan(context.files, segment.file), twice) for segment in reading.segments)
    return keys.content_digest(keys.content_sum(frame.collect(), contract) for frame in frames)


def same_records(context: Context, ours: Reading, theirs: Reading) -> bool:
    """Whether two readings have the same valid records, however they were saved or ordered."""
    if not (ours.repeats or theirs.repeats) and ours.valid != theirs.valid:
        return False
    if versions.shape(context.contract(ours.contract)) != versions.shape(context.contract(theirs.contract)):
        return False
    retained = not any(reading.batch in context.state.purged for reading in (ours, theirs))
    if retained and context.keys.bounds(ours)[0] != context.keys.bounds(theirs)[0]:
        return False
    content = declared_content(context, ours)
    return content is not None and content == declared_content(context, theirs)


def resaves(context: Context, ours: Reading, theirs: Reading) -> bool:
    """Whether one file is another, saved anew. With no key, undeclared cells may be all that tells records apart."""
    return ours.content == theirs.content if ours.content else same_records(context, ours, theirs)


def dated_apart(ours: Control, theirs: Control) -> bool:
    """Whether a control file gives a business date or a sequence that another does not."""
    return ours.business_date not in (None, theirs.business_date) or ours.sequence not in (None, theirs.sequence)


@dataclass
class Holding:
    """The events that an earlier batch registered: its reading's valid records, less those it set aside."""

    context: Context
    reading: Reading
    skipped: str | pl.DataFrame | None

    @cached_property
    def unregistered(self) -> pl.DataFrame:
        frame = self.skipped
        frame = frame if isinstance(frame, pl.DataFrame) else skips.load(self.context.files, frame)
        return frame.filter(pl.col("outcome") != skips.PENDING)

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

    def records(self, bounds: keys.Bounds) -> Iterator[pl.LazyFrame]:
        if self.purged:
            files = list(self.context.state.digests[self.reading.id].segments)
        else:
            each = zip(self.reading.segments, self.context.keys.bounds(self.reading)[1], strict=True)
            files = [segment.file for segment, held in each if keys.overlap(bounds, held)]
        for file in files:
            yield skips.without(segments.scan(self.context.files, file), self.unregistered)


def known(
    context: Context, reading: Reading, contract: Contract, history: Sequence[Holding]
) -> tuple[list[pl.DataFrame], list[pl.DataFrame]]:
    """Outcomes of the records that history already holds, and the problems of those that changed."""
    if not reading.segments:
        return [], []
    suspects, wanted = narrow(context, reading, contract, history)
    if not suspects:
        return [], []
    marks, problems = [], []
    # Without a key, occurrences are counted over the whole file, so it cannot be taken in slices.
    step = SEGMENTS_AT_ONCE if contract.key else len(reading.segments)
    for start in range(0, len(reading.segments), step):
        frames = (segments.read(context.files, segment.file) for segment in reading.segments[start : start + step])
        new = pl.concat(f if wanted is None else f.filter(keys.among(keys.hashes(f, contract), wanted)) for f in frames)
        if new.is_empty():
            continue
        if not contract.key:
            marks.append(overlapping(new, contract, suspects))
            continue
        for holding, pairs in paired(new, contract, suspects):
            columns = ["_payload"] if holding.purged else [c for c in contract.columns if c not in contract.key]
            differs = pl.any_horizontal(False, *(pl.col(c).ne_missing(pl.col(f"_was_{c}")) for c in columns))
            outcome = pl.when(differs).then(pl.lit(skips.CONFLICT)).otherwise(pl.lit(skips.DUPLICATE))
            marks.append(pairs.select("_record", outcome=outcome))
            if (changed := pairs.filter(differs)).height:
                problems += conflicts(changed, contract, holding, columns)
    return marks, problems


def narrow(
    context: Context, reading: Reading, contract: Contract, history: Sequence[Holding]
) -> tuple[list[Holding], keys.Hashes | None]:
    """The holdings worth reading, and the only key hashes that can be in them (None if any can)."""
    bounds = context.keys.bounds(reading)[0]
    near = [holding for holding in history if holding.may_hold(bounds)]
    if not any(holding.index for holding in near):
        return near, None
    if reading.index:
        ours = context.keys.index(reading.index)
    else:
        ours = keys.index_of([keys.hashes(segments.read(context.files, s.file), contract) for s in reading.segments])
    indexes = [holding.index for holding in near]
    common = context.keys.common(ours, (holding.index for holding in near if holding.index and not holding.purged))
    purged = [holding for holding in near if holding.purged]
    for read_as in dict.fromkeys(holding.reading.contract for holding in purged):
        alike = [holding for holding in purged if holding.reading.contract == read_as]
        common |= common_with_purged(context, reading, contract, alike)
    suspects = [holding for holding, index in zip(near, indexes, strict=True) if index is None or index in common]
    return suspects, keys.index_of(list(common.values())) if common and all(indexes) else None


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
    digested: dict[str, pl.DataFrame] = {}
    for holding in history:
        ours, on = new, keys.identity(contract)
        if holding.purged:
            if holding.reading.contract not in digested:
                digested[holding.reading.contract] = new.with_columns(keys.digested_as(new, holding.contract))
            ours, on = digested[holding.reading.contract], ["_key"]
        for old in holding.records(bounds):
            old = old.rename(lambda name, on=on: name if name in on else f"_was_{name}")  # type: ignore[misc]
            if (pairs := ours.lazy().join(old, on=on, nulls_equal=True).collect()).height:
                yield holding, pairs


def overlapping(new: pl.DataFrame, contract: Contract, history: Sequence[Holding]) -> pl.DataFrame:
    """With no key: a row that history holds n times makes duplicates of its first n occurrences here."""
    columns = keys.identity(contract)
    new = new.with_columns(_first=pl.col("_record").min().over(columns))
    distinct = new.filter(pl.col("_record") == pl.col("_first"))
    met = [pairs.select("_first") for _, pairs in paired(distinct, contract, history)]
    if not met:
        return skips.SKIPPED.to_frame()
    counted = new.join(pl.concat(met).group_by("_first").len("_held"), on="_first")
    return skips.marked(counted.filter(pl.col("_record").rank().over("_first") <= pl.col("_held")), skips.DUPLICATE)


def lacking(context: Context, records: pl.DataFrame, reading: Reading) -> pl.DataFrame:
    """With no key: those of some records that a reading does not have, occurrence for occurrence."""
    if records.is_empty():
        return records
    shared = overlapping(records, context.contract(reading.contract), [Holding(context, reading, None)])
    return records.join(shared, on="_record", how="anti")


def conflicts(changed: pl.DataFrame, contract: Contract, holding: Holding, columns: list[str]) -> list[pl.DataFrame]:
    source = holding.context.state.batches[holding.reading.batch].received
    opening = pl.format("event {} was accepted from {}", skips.named(contract.key), pl.lit(source.file))
    advice = f"If {source.file} was wrong, ingest its correction with --supersedes {source.batch}."
    if holding.purged:
        return [skips.problems(changed, contract.key[0], "conflict", pl.lit(f"{UNQUOTED} {advice}"))]
    found = []
    for name in columns:
        was, now = skips.shown(f"_was_{name}"), skips.shown(name)
        message = pl.format("{} with {} {} and now has {}. {}", opening, pl.lit(name), was, now, pl.lit(advice))
        rows = changed.filter(pl.col(name).ne_missing(pl.col(f"_was_{name}")))
        found.append(skips.problems(rows, name, "conflict", message))
    return found
