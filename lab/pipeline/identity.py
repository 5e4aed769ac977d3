"""Which of a reading's records were delivered before, and whether they were the same then."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from lab.feeds.contract import Contract
from lab.pipeline import keys, outcomes
from lab.pipeline.context import Context
from lab.store import segments
from lab.store.entries import Reading, Received

SEGMENTS_AT_ONCE = 4  # of new records: bounds memory when a large file repeats a large history


@dataclass
class Holding:
    """The events that an earlier batch registered: its reading's valid records, less those it set aside."""

    context: Context
    reading: Reading
    skipped: str | pl.DataFrame | None

    @cached_property
    def unregistered(self) -> pl.DataFrame:
        frame = self.skipped
        frame = frame if isinstance(frame, pl.DataFrame) else outcomes.load(self.context.files, frame)
        return frame.filter(pl.col("outcome") != outcomes.PENDING)

    @property
    def purged(self) -> bool:
        return self.reading.id in self.context.state.digests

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
            yield outcomes.without(segments.scan(self.context.files, file), self.unregistered)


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
            outcome = pl.when(differs).then(pl.lit(outcomes.CONFLICT)).otherwise(pl.lit(outcomes.DUPLICATE))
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
    if purged := [holding.index for holding in near if holding.index and holding.purged]:
        common |= common_with_purged(context, reading, contract, purged)
    suspects = [holding for holding, index in zip(near, indexes, strict=True) if index is None or index in common]
    return suspects, keys.index_of(list(common.values())) if common and all(indexes) else None


def common_with_purged(
    context: Context, reading: Reading, contract: Contract, indexes: list[str]
) -> dict[str, keys.Hashes]:
    frames = (segments.read(context.files, segment.file) for segment in reading.segments)
    both = [(keys.hashes(frame, contract), keys.sealed(keys.digested(frame, contract))) for frame in frames]
    ours, sealed = map(np.concatenate, zip(*both, strict=True))
    found = context.keys.common(np.sort(sealed), indexes)
    return {file: ours[keys.among(sealed, common)] for file, common in found.items()}


def paired(new: pl.DataFrame, contract: Contract, history: Sequence[Holding]) -> Iterator[tuple[Holding, pl.DataFrame]]:
    """New records beside the registered ones of the same identity, whose columns start with `_was_`."""
    bounds = keys.bounds_of(keys.leading(new, contract))
    if any(holding.purged for holding in history):
        new = new.with_columns(keys.digested(new, contract))
    for holding in history:
        on = ["_key"] if holding.purged else keys.identity(contract)
        for old in holding.records(bounds):
            old = old.rename(lambda name, on=on: name if name in on else f"_was_{name}")  # type: ignore[misc]
            if (pairs := new.lazy().join(old, on=on, nulls_equal=True).collect()).height:
                yield holding, pairs


def overlapping(new: pl.DataFrame, contract: Contract, history: Sequence[Holding]) -> pl.DataFrame:
    """With no key: a row that history holds n times makes duplicates of its first n occurrences here."""
    columns = keys.identity(contract)
    new = new.with_columns(_first=pl.col("_record").min().over(columns))
    distinct = new.filter(pl.col("_record") == pl.col("_first"))
    met = [pairs.select("_first") for _, pairs in paired(distinct, contract, history)]
    if not met:
        return outcomes.SKIPPED.to_frame()
    counted = new.join(pl.concat(met).group_by("_first").len("_held"), on="_first")
    return outcomes.marked(
        counted.filter(pl.col("_record").rank().over("_first") <= pl.col("_held")), outcomes.DUPLICATE
    )


def advice(source: Received) -> str:
    """How every conflict with a batch ends, which is how a purge finds those that quote it."""
    return f"If {source.file} was wrong, ingest its correction with --supersedes {source.batch}."


def unquoted(source: Received) -> str:
    return f"this event was accepted from {source.file} with other values, since purged. {advice(source)}"


def conflicts(changed: pl.DataFrame, contract: Contract, holding: Holding, columns: list[str]) -> list[pl.DataFrame]:
    source = holding.context.state.batches[holding.reading.batch].received
    opening = pl.format("event {} was accepted from {}", outcomes.named(contract.key), pl.lit(source.file))
    if holding.purged:
        return [outcomes.problems(changed, contract.key[0], "conflict", pl.lit(unquoted(source)))]
    found = []
    for name in columns:
        was, now = outcomes.shown(f"_was_{name}"), outcomes.shown(name)
        message = pl.format("{} with {} {} and now has {}. {}", opening, pl.lit(name), was, now, pl.lit(advice(source)))
        rows = changed.filter(pl.col(name).ne_missing(pl.col(f"_was_{name}")))
        found.append(outcomes.problems(rows, name, "conflict", message))
    return found
