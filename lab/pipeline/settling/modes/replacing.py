"""A replacement feed: each batch retires every earlier record, and absence means deleted.

Under `on_failure = "keep"`, a key whose record failed keeps its value from the publication before.
"""

from collections.abc import Iterator, Sequence

import polars as pl
from msgspec.structs import replace

from lab.feeds.contract import Contract
from lab.pipeline.settling import skips
from lab.pipeline.settling.settle import Settled, Settler
from lab.store.entries import Admitted, Filled, Part, Reading
from lab.store.findings import Check, verdict
from lab.wording import counted


class ReplacementSettler(Settler):
    def copy_of(self, admission: Admitted, reading: Reading) -> Admitted | None:
        published = self.feed.published()
        same = published and not admission.unreferenced and self._same_content(published, reading)
        return published if same else None

    def admit(self, admission: Admitted, superseded: Sequence[Admitted]) -> Admitted:
        return admission if admission.repeats else replace(admission, publication=self.feed.next_publication())

    def compare(self, admission: Admitted, settled: Settled, contract: Contract) -> None:
        """A publication stands alone, so no other batch holds any of its records."""

    def complete(self, admission: Admitted, settled: Settled) -> None:
        if settled.counts.set_aside:
            settled.incomplete = not (admission.keep and self._carry(admission, settled))

    def checks(self, admission: Admitted, settled: Settled, common: list[Check], waived: frozenset[str]) -> list[Check]:
        # A correction is measured against what readers see now, which is the batch that it supersedes.
        committed = self.context.state.feeds[self.feed.name]
        seen = ReplacementSettler(self.context, committed, self.version.name) if committed.current else self
        checks = [*common, *seen._losses(admission, settled)]
        if kept := sum(rows.height for _, rows in settled.carried):
            said = counted(kept, "key keeps its previous value.", "keys keep their previous values.")
            checks.append(Check("on_failure", "note", said, str(kept)))
        return checks

    def restate(self, after: int, gone: Sequence[Admitted] = ()) -> list[Filled]:
        state, changed = self.context.state, list[Filled]()
        for admission, part in self.later(after):
            keeps_earlier_values = admission.keep and part.counts.set_aside > 0
            if not keeps_earlier_values or (part.batch in state.purged and not gone):
                continue
            kept_from = state.feeds[self.feed.name].published(admission.number)
            those_may_differ = not gone or changed or kept_from != self.feed.published(admission.number)
            if those_may_differ and (filled := self.settle_again(admission, part)):
                changed.append(filled)
        return changed

    def _previous(self, before: int) -> list[tuple[Part, pl.DataFrame]]:
        """The publication before an admission: each part that has not been purged, with its keys."""
        published = self.feed.published(before)
        filled = self.version.filled.get(published.number) if published else None
        state, files = self.context.state, self.context.files
        parts = [part for part in (filled.parts if filled else ()) if part.batch not in state.purged]
        return [(p, self.receipts(state.readings[p.reading], skips.load(files, p.skipped))) for p in parts]

    def _carry(self, admission: Admitted, settled: Settled) -> bool:
        """Keep the previous values of the keys that failed. True if every one of them had a value to keep."""
        key, reading = self.contract.key, settled.reading
        if not key:
            return False
        delivered = [self.receipts(reading, skips.SKIPPED.to_frame()).select(key)]
        if reading.invalid:
            delivered.append(skips.load(self.context.files, reading.invalid).select(key))
        failed = pl.concat(delivered).unique().join(self.receipts(reading, settled.skipped), on=key, how="anti")
        for part, held in self._previous(admission.number):
            if (kept := held.join(failed, on=key, how="semi")).height:
                settled.carried.append((part, kept))
        return sum(kept.height for _, kept in settled.carried) == failed.height

    def _losses(self, admission: Admitted, settled: Settled) -> Iterator[Check]:
        """A replacement must not quietly go back in time, or lose much of what is published."""
        feed, state, key = self.feed, self.context.state, self.contract.key
        same = [a.publication for a in feed.admissions if a.publication and self._same_content(a, settled.reading)]
        if same and not state.batches[admission.batch].stands:
            said = f"These records are those of publication {same[-1]}, not the latest. A release publishes them again."
            yield Check("earlier_publication", "hold", said, str(same[-1]))
        if (published := feed.published()) is None:
            return
        filled = self.version.filled.get(published.number)
        if key and filled and not any(part.batch in state.purged for part in filled.parts):
            before = pl.concat(held.select(key) for _, held in self._previous(admission.number))
            after = [self.receipts(settled.reading, settled.skipped), *(kept for _, kept in settled.carried)]
            had, dropped = before.height, before.join(pl.concat(after), on=key, how="anti").height
        else:
            rows = state.readings[published.reading].measurements.records
            had = sum(part.counts.accepted for part in filled.parts) if filled else rows
            dropped = max(0, had - settled.counts.accepted)
        published_items = counted(had, "published key" if key else "published row")
        said = f"This would drop {dropped:,} of {published_items}, which is over a tenth."
        yield verdict("shrinkage", dropped * 10 <= had, said, dropped, f"at most {had // 10}")

    def _same_content(self, admission: Admitted, reading: Reading) -> bool:
        """Whether an admission has exactly a reading's records."""
        theirs = self.context.state.readings[(self.version.part(admission) or admission).reading]
        same_failures = theirs.measurements.invalid == reading.measurements.invalid
        if admission.keep:  # which records failed decides which values are kept
            same_failures = theirs.invalid == reading.invalid
        return reading.content is not None and theirs.content == reading.content and same_failures
