"""An event feed: each batch adds its new records, and absence means nothing.

A record is compared with the batches admitted before its own, also those that the version does not hold yet. So a
receipt names the first delivery, in whatever order a version is filled, and a changed payload is a conflict everywhere.
When that first delivery is withdrawn, a batch that repeated the record takes it over, with two exceptions: a record
that was set aside as a conflict stays set aside, and one that a correction carries yields to the correction.
"""

from collections.abc import Sequence

import polars as pl
from msgspec.structs import replace

from lab.feeds.contract import Contract
from lab.pipeline.settling import policy, signs, skips
from lab.pipeline.settling.identity import columns_of
from lab.pipeline.settling.respelling import known
from lab.pipeline.settling.settle import Settled, Settler, all_new
from lab.store.entries import Admitted, Filled, Part, Reading
from lab.store.findings import Check
from lab.store.state import Version

STILL_SET_ASIDE = (
    "this event differed from a batch that has since been withdrawn, and stays set aside. "
    "If it is right, deliver it in a new file."
)


class EventSettler(Settler):
    def copy_of(self, admission: Admitted, reading: Reading) -> Admitted | None:
        """A correction is none, as its records must stand when the batches that it repeats have gone."""
        return None if admission.corrects else self.original(admission, reading)

    def compare(self, admission: Admitted, settled: Settled, contract: Contract) -> None:
        context, reading = self.context, settled.reading
        if admission.repeats or (not contract.key and self.original(admission, reading)):
            settled.skip(skips.marked(columns_of(context, reading, []), skips.DUPLICATE))
        elif not all_new(admission, contract):
            found, settled.problems = self.known(admission, reading, contract)
            before = self.settled_before(admission)
            if before and contract.key:
                self._keep_conflicts(admission, settled, *before)
            settled.skip(*found)
            if before and contract.key:
                self._yield_to_corrections(admission, settled, before[1])

    def complete(self, admission: Admitted, settled: Settled) -> None:
        """An event changes no earlier one."""

    def checks(self, admission: Admitted, settled: Settled, common: list[Check], waived: frozenset[str]) -> list[Check]:
        checks, counts, keyless = list(common), settled.counts, not self.contract.key
        checks += signs.returns_withdrawn(self, admission, settled.reading)
        found = self.continuation(admission, settled)
        only_the_cut_line_failed = found and counts.set_aside == counts.conflicts == 1
        if only_the_cut_line_failed:
            checks = [
                replace(c, action="hold") if (c.rule, c.action) == ("max_invalid", "reject") else c for c in checks
            ]
        if keyless and not found:
            found += signs.reissue(self, admission, settled.reading)
        if keyless and not admission.overlap and all(sign.rule in waived for sign in found):
            found += [*signs.reworded(self, admission, settled), policy.overlap(counts)]
        return [*checks, *found]

    def restate(self, after: int, gone: Sequence[Admitted] = ()) -> list[Filled]:
        state, later = self.context.state, self.later(after)
        if not gone:  # a replay has filled in an earlier batch, which may hold records of any later one
            again = (self.settle_again(admission, part) for admission, part in later if part.batch not in state.purged)
            return [filled for filled in again if filled]
        skipping = [(a, part) for a, part in later if part.counts.duplicates or part.counts.conflicts]
        touched, changed = self.sharing(gone, skipping), []
        for admission, part in skipping:
            may_take_over = part.counts.duplicates > 0
            has_conflicts_to_reword = part.counts.conflicts > 0 and part.batch not in state.purged
            may_change = part.batch in touched and (may_take_over or has_conflicts_to_reword)
            if may_change and (filled := self.settle_again(admission, part)):
                changed.append(filled)
                if self.context.contract(state.readings[part.reading].contract).groups:  # its other keys may move too
                    touched |= self.sharing([admission], skipping)
        return changed

    def continuation(self, admission: Admitted, settled: Settled) -> list[Check]:
        """This and `settle` read the batch's bytes and records, so a cluster has them done ahead."""
        return list(signs.continuation(self, admission, settled))

    def known(
        self, admission: Admitted, reading: Reading, contract: Contract
    ) -> tuple[list[pl.DataFrame], list[pl.DataFrame]]:
        """Outcomes of the records that earlier batches hold, and the problems of those that changed."""
        return known(self.context, reading, contract, self.history(admission))

    def _keep_conflicts(self, admission: Admitted, settled: Settled, version: Version, part: Part) -> None:
        """Conflicts with batches that have since gone. Any other is found afresh, as a new reading may resolve it."""
        if not part.counts.conflicts:
            return
        context, then = self.context, self.context.state.readings[part.reading]
        live = settled.problems
        if then.id != settled.reading.id:
            history = EventSettler(context, self.feed, version.name).history(admission)
            live = known(context, then, context.contract(then.contract), history)[1]
        explained = [skips.load(context.files, then.repeats), *(skips.of_problems(rows, "") for rows in live)]
        conflicts = skips.with_outcome(skips.load(context.files, part.skipped), skips.CONFLICT)
        if (orphaned := conflicts.join(skips.merged(explained), on="_record", how="anti")).height:
            key = self.contract.key[0]
            records = columns_of(context, settled.reading, [key]).join(orphaned, on="_record", how="semi")
            settled.problems.append(skips.problems(records, key, "conflict", pl.lit(STILL_SET_ASIDE)))
            settled.skip(skips.marked(records, skips.CONFLICT))

    def _yield_to_corrections(self, admission: Admitted, settled: Settled, part: Part) -> None:
        """Compare the records that the batch would take over with the corrections that came after it."""
        later = [a for a in self.feed.active.values() if a.corrects and a.number > admission.number]
        later += [self._incoming] if self._incoming else []
        if not (later and part.counts.duplicates):
            return
        context, reading = self.context, settled.reading
        repeated = skips.with_outcome(skips.load(context.files, part.skipped), skips.DUPLICATE)
        if (freed := repeated.join(settled.skipped, on="_record", how="anti")).is_empty():
            return
        found, problems = known(context, reading, context.contract(reading.contract), list(map(self.claimed, later)))
        settled.skip(skips.merged(found).join(freed, on="_record", how="semi"))
        settled.problems += [skips.about(rows, freed) for rows in problems]
