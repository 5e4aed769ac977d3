"""Corrections: what one replaces, and what would still count beside it."""

from collections.abc import Iterator

import polars as pl

from lab.pipeline.context import Context
from lab.pipeline.settling import skips
from lab.pipeline.settling.identity import columns_of, count_shared, lacking, paired
from lab.pipeline.settling.settle import Settler, all_new
from lab.pipeline.settling.withdraw import consequences, discarding, heirs, original_of, with_copies, withdrawals
from lab.store import entries as e
from lab.store.findings import Check
from lab.store.state import WAITING, Batch, Feed
from lab.wording import counted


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
        self.entries = [discarding(self.context.state, old, actor, reason) for old in self.refused]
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
        for old in self.applied:
            yield from self._losses(settler, old, reading)
        if settler.contract.mode == "events":
            for note in consequences(self.context.state, self.entries, [self.batch, *self.named]):
                yield Check("superseded", "note", note)
            if not settler.contract.key:
                yield from self._survivors(settler, admission, reading)

    def _losses(self, settler: Settler, old: Batch, reading: e.Reading) -> Iterator[Check]:
        """A correction stands for the whole of the old file, so one with only the changed records loses the others."""
        assert old.admission
        context, theirs = self.context, settler.reading(old.admission)
        at_best = theirs.valid, reading.valid, min(theirs.valid, reading.valid)
        had, has, shared = at_best if old.purged else count_shared(context, theirs, reading)
        dropped = had - shared
        said = f"It drops {'at least ' * bool(old.purged)}{dropped:,} of the {counted(had, 'record')}"
        said += f" of {old.received.file}."
        if settler.contract.key and has == shared and dropped * 2 > had and not settler.version.publishes:
            advice = 'set mode = "changes", `lab replay` into a new version, ' * (settler.contract.mode != "changes")
            said += (
                f" If it holds only changes, {advice}`lab discard` this batch, ingest it without --supersedes, and "
                "release it."
            )
            yield Check("patch", "hold", said, str(dropped), f"at most {had // 2}")
        else:
            yield Check("drops", "note", said, str(dropped))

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


def suspected(context: Context, batch: Batch) -> list[str]:
    """The batch in force that a refused one looks like the correction of: by a check, or as the source of conflicts."""
    named = {check.found for check in batch.checks if check.rule in ("reissue", "continues")}
    if not named and batch.decision and batch.decision.counts.conflicts and not batch.purged:
        problems = skips.scan_problems(context.files, context.state.as_redacted(batch.decision.problems))
        advised = pl.col("message").str.extract(r"(?s).*--supersedes (\w+)\.")
        named = set(problems.filter(rule="conflict").select(advised.unique()).collect().to_series())
    return [old for old in named if old and old in batch.feed.in_force and len(named) == 1]


def successor(batch: Batch) -> Batch | None:
    """The correction that is in force in a closed batch's place."""
    seen = {batch}
    while not batch.admission and batch.superseded_by and batch.superseded_by not in seen:
        seen.add(batch := batch.superseded_by)
    return batch if batch.admission and len(seen) > 1 else None
