"""The signs of a file that corrects or brings back an earlier one without saying so."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import polars as pl

from lab import thresholds
from lab.feeds.contract import Contract
from lab.pipeline.context import Context
from lab.pipeline.settling import keys
from lab.pipeline.settling.identity import columns_of, count_shared, dated_apart, registered, resaves
from lab.pipeline.settling.settle import Settled, Settler, all_new, may_recur
from lab.store import entries as e
from lab.store.findings import Check
from lab.store.state import Batch
from lab.wording import counted

UNNAMED = "frame.parquet"  # the file name of every frame
PIECE_BYTES = 1 << 20
COINCIDENCES = 2  # so many records may have the date and amount of others by chance


def returns_withdrawn(settler: Settler, admission: e.Admitted, reading: e.Reading) -> Iterator[Check]:
    """A copy of a withdrawn batch is held, as that batch's own bytes are."""
    context, contract = settler.context, settler.context.contract(reading.contract)
    batch = context.state.batches[admission.batch]
    if admission.corrects or batch.retired:
        return
    gone = {a.batch for a in settler.feed.admissions} - batch.feed.in_force.keys() - {batch.id}
    for old in (other for other in batch.feed.batches if other.id in gone):
        recurs = may_recur(admission, contract) and dated_apart(batch.control, old.control)
        if not recurs and any(resaves(context, reading, theirs) for theirs in old.readings):
            message = f"These are the records of {old.label}, which was withdrawn; only a release applies them again."
            yield Check("retired", "hold", message, old.id)
            return


def reissue(settler: Settler, admission: e.Admitted, reading: e.Reading) -> Iterator[Check]:
    """With no key: a file with an applied one's name and dates, and not all its records, is likely its correction."""
    context, contract = settler.context, settler.context.contract(reading.contract)
    batch = context.state.batches[admission.batch]
    namesakes = (old for name in batch.names if name != UNNAMED for old in reversed(batch.feed.came_as[name]))
    for old in dict.fromkeys(namesakes):
        theirs = settler.feed.in_force.get(old.id)
        if theirs is None or old.purged or dated_apart(batch.control, old.control):
            continue
        earlier = settler.reading(theirs)
        if not spans(dates(context, reading, contract), dates(context, earlier, contract)):
            continue
        if missing := earlier.valid - count_shared(context, earlier, reading)[2]:
            message = (
                f"This file has the name and covers the dates of batch {old.id}, and lacks {missing:,} of its "
                f"{counted(earlier.valid, 'record')}, so it looks like a correction. If it is one, release it with "
                f"--supersedes {old.id}. A plain release counts both."
            )
            yield Check("reissue", "hold", message, old.id)
            return


def reworded(settler: Settler, admission: e.Admitted, settled: Settled) -> Iterator[Check]:
    """With no key: records that have the date and amount of applied ones, and differ elsewhere, may be the same."""
    context, reading = settler.context, settled.reading
    contract, bounds = context.contract(reading.contract), context.keys.bounds(reading)[0]
    day, amount = keys.dating(contract), contract.summed()
    if not (day and amount) or settled.counts.accepted <= COINCIDENCES:
        return
    if not (
        near := [holding for holding in settler.history(admission) if not holding.purged and holding.may_hold(bounds)]
    ):
        return
    shared = keys.within(keys.span([context.keys.bounds(holding.reading)[0] for holding in near]), contract)
    ours = columns_of(context, reading, [day, amount]).filter(shared).select(day, amount)
    theirs = (
        rows.select(day, amount).join(ours, [day, amount], "semi", nulls_equal=True)
        for rows in registered(near, bounds)
    )
    if (count := matched(ours, pl.concat([ours.clear(), *theirs])) - settled.counts.duplicates) > COINCIDENCES:
        message = (
            f"{count:,} records have the date and amount of applied ones and differ elsewhere, so they may be the same "
            f'ones reworded. If each file is the whole truth for its dates, set mode = "window" and column = "{day}" '
            "under [window], `lab replay` into a new version, and `lab retry` this batch. A release counts both."
        )
        yield Check("reworded", "hold", message, str(count), f"at most {COINCIDENCES}")


def matched(ours: pl.DataFrame, theirs: pl.DataFrame) -> int:
    """How many rows two frames have in common, occurrence for occurrence."""
    left, right = (rows.group_by(pl.all()).len("_count") for rows in (ours, theirs))
    both = left.join(right, on=ours.columns, nulls_equal=True)
    return int(both.select(pl.min_horizontal("_count", "_count_right").sum()).item())


def dates(context: Context, reading: e.Reading, contract: Contract) -> keys.Bounds:
    """The first and last date of a reading that has no key; None if it has no dates."""
    if not (column := keys.dating(contract)):
        return None
    stored = context.keys.bounds(reading)[0]
    return stored or keys.bounds_of(columns_of(context, reading, [column])[column].drop_nulls().to_physical())


def spans(ours: keys.Bounds, theirs: keys.Bounds) -> bool:
    """With no dates to go by, a file may span any other."""
    return ours is None or theirs is None or bool(ours[0] <= theirs[0] and theirs[1] <= ours[1])


def continuation(settler: Settler, admission: e.Admitted, settled: Settled) -> Iterator[Check]:
    """A file that goes on from the middle of an applied one's last line shows that one to have been cut short."""
    reading, skipped = settled.reading, settled.skipped["_record"]

    def may_continue(earlier: e.Admitted) -> bool:
        """Hashing a large file is dear. If it began with a batch that was applied whole, it would repeat that first."""
        theirs = settler.context.state.readings[earlier.reading]
        if theirs.valid <= thresholds.SMALL_FILE_ROWS or earlier.set_aside or theirs.contract != reading.contract:
            return True
        return all_new(admission, settler.contract) or (skipped < theirs.valid).sum() == theirs.valid - 1

    suspects = (settler.context.state.batches[name] for name, a in settler.feed.in_force.items() if may_continue(a))
    if old := cut_short(settler, admission, settled, suspects):
        message = (
            f"This file continues {old.label} in the middle of its last line, so that one was cut short. "
            f"Ingest this one with --supersedes {old.id}."
        )
        yield Check("continues", "hold", message, old.id)


def cut_short(settler: Settler, admission: e.Admitted, settled: Settled, others: Iterable[Batch]) -> Batch | None:
    """The other batch whose bytes are the start of this one's, up to the middle of a line."""
    context, counts = settler.context, settled.counts
    batch = context.state.batches[admission.batch]
    # It would repeat that file's whole records, so there is a need to look only where they could go unnoticed.
    may_repeat = counts.duplicates or counts.conflicts or all_new(admission, context.contract(settled.reading.contract))
    shorter = {
        (old.received.size_bytes, old.received.artifact): old
        for old in others
        if old.received.size_bytes < batch.received.size_bytes
        and (may_repeat or any(reading.valid < 2 for reading in old.readings))
    }
    if not shorter:
        return None
    with context.files.checking(batch.received.artifact) as path:
        starts = starts_ending_mid_line(path, sorted({size for size, _ in shorter}))
        return next((shorter[start] for start in starts if start in shorter), None)


def starts_ending_mid_line(path: Path, sizes: list[int]) -> Iterator[tuple[int, str]]:
    """The size and SHA-256 of the file's first so many bytes, wherever those end inside a line."""
    digest, hashed = hashlib.sha256(), 0
    with path.open("rb") as file:
        for size in sizes:
            file.seek(max(0, size - 2))
            before, after = file.read(min(2, size)).strip(b"\0"), file.read(2).strip(b"\0")  # also in UTF-16
            if size and not (before.endswith((b"\r", b"\n")) or after.startswith((b"\r", b"\n"))):
                file.seek(hashed)
                while hashed < size:
                    digest.update(piece := file.read(min(PIECE_BYTES, size - hashed)))
                    hashed += len(piece)
                yield size, digest.hexdigest()
