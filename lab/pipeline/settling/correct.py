"""Corrections: what one replaces, and the signs of a file that is one without saying so."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from lab.feeds.contract import Contract
from lab.pipeline.context import Context
from lab.pipeline.settling import keys
from lab.pipeline.settling.identity import columns_of, count_lacking, dated_apart, lacking, paired, resaves
from lab.pipeline.settling.settle import Settled, Settler, all_new
from lab.pipeline.settling.withdraw import closing, consequences, heirs, in_force, original_of, with_copies, withdrawals
from lab.store import entries as e
from lab.store.findings import Check
from lab.store.state import WAITING, Batch, Feed

UNNAMED = "frame.parquet"  # the file name of every frame
PIECE_BYTES = 1 << 20


class Correction:
    """What applying a batch would supersede. For most batches that is nothing."""

    def __init__(self, context: Context, batch: Batch) -> None:
        self.context, self.batch = context, batch
        self.entries: list[e.AnyEntry] = []
        self.named: list[Batch] = []
        old = batch.to_supersede
        while old and old is not batch and old not in self.named:  # a refused correction hands on its own target
            self.named.append(old)
            old = old.to_supersede
        self.refused = [old for old in self.named if old.status in WAITING and not old.admission]
        originals = {old: original_of(context, old) for old in self.named if old.admission}
        self.applied = [old if original is batch else original for old, original in originals.items()]

    def __bool__(self) -> bool:
        return bool(self.refused or self.applied)

    def make_room(self, feed: Feed, incoming: e.Admitted, actor: str | None) -> None:
        """Work out the entries that close the superseded batches. `feed` follows them."""
        batch, reason = self.batch, f"superseded by {self.batch.id}"
        self.entries = [closing(self.context.state, old, actor, reason) for old in self.refused]
        going: dict[Batch, str] = {}
        for old in self.applied:
            going |= with_copies(self.context, old, reason)
        if batch.stands:  # it was applied as an ordinary batch, and its conflicts were set aside
            going[batch] = f"applied again, as the correction of {self.named[0].id}"
        if going:
            self.entries += withdrawals(self.context, feed, going, actor, incoming)

    @property
    def handed_over(self) -> int:
        """How many of the superseded records other batches take over."""
        return sum(heirs(self.context.state, self.entries).values())

    def checks(self, settler: Settler, admission: e.Admitted, reading: e.Reading) -> Iterator[Check]:
        for old in self.named:
            if (rival := successor(old)) and rival is not self.batch and rival not in self.named:
                message = (
                    f"This corrects {old.label}, which {rival.label} has superseded meanwhile. "
                    f"If this file is the later correction, ingest it with --supersedes {rival.id}."
                )
                yield Check("superseded_meanwhile", "hold", message, rival.id)
        if settler.contract.mode == "events":
            for note in consequences(self.context.state, self.entries, [self.batch, *self.named]):
                yield Check("superseded", "note", note)
            if not settler.contract.key:
                yield from self._survivors(settler, admission, reading)

    def _survivors(self, settler: Settler, admission: e.Admitted, reading: e.Reading) -> Iterator[Check]:
        """With no key, a changed record replaces nothing: if another batch keeps the old one, both would count."""
        context, contract = self.context, self.context.contract(reading.contract)
        gained = {heir.id for heir in heirs(context.state, self.entries)}
        for old in self.applied:
            assert old.admission and old.counts
            sharing = gained | {a.batch for a in settler.earlier(old.admission) if old.counts.duplicates}
            holders = [holding for holding in settler.history(admission) if holding.reading.batch in sharing]
            if holders and old.purged:
                kept_by = [holding.reading.batch for holding in holders]
            elif holders:
                theirs = settler.reading(old.admission)
                dropped = columns_of(context, theirs, contract.columns)
                if not all_new(admission, contract):
                    dropped = dropped.join(lacking(context, theirs, reading), on="_record", how="semi")
                kept_by = [holding.reading.batch for holding, _ in paired(dropped, contract, holders)]
            else:
                continue
            for other in (context.state.batches[name] for name in dict.fromkeys(kept_by)):
                message = (
                    f"{other.label} also delivered records of {old.received.file} that this correction replaces, and "
                    "with no key they would count beside it. Withdraw that batch, or ingest and release its own "
                    "correction. Then `lab retry` this one."
                )
                yield Check("kept_elsewhere", "hold", message, other.id)


def successor(batch: Batch) -> Batch | None:
    """The correction that is in force in a closed batch's place."""
    seen = {batch}
    while not batch.admission and batch.superseded_by and batch.superseded_by not in seen:
        seen.add(batch := batch.superseded_by)
    return batch if batch.admission and len(seen) > 1 else None


def returns_withdrawn(settler: Settler, admission: e.Admitted, reading: e.Reading) -> Iterator[Check]:
    """A copy of a withdrawn batch is held, as that batch's own bytes are."""
    context, contract = settler.context, settler.context.contract(reading.contract)
    batch = context.state.batches[admission.batch]
    gone = {a.batch for a in settler.feed.admissions} - batch.feed.in_force.keys() - {batch.id}
    for old in (other for other in batch.feed.batches if other.id in gone):
        recurs = all_new(admission, contract) and dated_apart(batch.control, old.control)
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
        theirs = settler.feed.admission_of(old.id)
        if theirs is None or old.purged or dated_apart(batch.control, old.control):
            continue
        earlier = settler.reading(theirs)
        if not spans(dates(context, reading, contract), dates(context, earlier, contract)):
            continue
        if missing := count_lacking(context, earlier, reading):
            message = (
                f"This file has the name and covers the dates of batch {old.id}, and lacks {missing:,} of its "
                f"{earlier.valid:,} records, so it looks like a correction. If it is one, ingest it with --supersedes "
                f"{old.id}. A release counts both."
            )
            yield Check("reissue", "hold", message, old.id)
            return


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
    if old := cut_short(settler, admission, settled, in_force(settler.context, settler.feed)):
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
    path = context.files.path(batch.received.artifact)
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
