"""What feeds of changes and of windows share: a batch retires records of other batches.

A retired record joins its part's skipped ones, with the admission that replaced it, and leaves that part's totals. So
readers need no rule of their own. A version always holds what its batches would give if delivered in order of place.
"""

from collections.abc import Iterator, Sequence

import polars as pl
from msgspec.structs import replace

from lab.errors import Refused
from lab.feeds.contract import Contract
from lab.pipeline.settling import keys, signs, skips
from lab.pipeline.settling.identity import Holding, columns_of, narrow, paired, sifted
from lab.pipeline.settling.settle import Settled, Settler
from lab.store import segments
from lab.store.entries import Admitted, Filled, Part
from lab.store.findings import Check
from lab.wording import counted


def replaced(records: pl.DataFrame, by: Admitted) -> pl.DataFrame:
    return skips.marked(records, skips.REPLACED).with_columns(by=pl.lit(by.number, pl.Int64))


class RetiringSettler(Settler):
    def admit(self, admission: Admitted, superseded: Sequence[Admitted]) -> Admitted:
        """A correction takes the place of what it mends, unless it is a copy."""
        place = min((old.place for old in superseded), default=None)
        return admission if admission.repeats else replace(admission, instead_of=place)

    def others(self, admission: Admitted) -> list[tuple[Admitted, Part]]:
        return [(other, part) for other, part in self.later(0) if other.number != admission.number]

    def part(self, admission: Admitted) -> Part:
        return self.version.filled[admission.number].own

    def compare(self, admission: Admitted, settled: Settled, contract: Contract) -> None:
        """Find the other batches' records that have our keys. Each comes once, however often its key does."""
        context, reading, key = self.context, settled.reading, contract.key
        if admission.repeats:
            settled.skip(skips.marked(columns_of(context, reading, []), skips.DUPLICATE))
        if admission.repeats or not (key and reading.segments):
            return
        others = {part.batch: (other, part) for other, part in self.others(admission)}
        history = [self._claims(part) for other, part in others.values() if self.may_matter(other, admission)]
        suspects, common = narrow(context, reading, contract, history)
        pieces = sifted(context, reading, contract, common) if suspects else ()
        ours = [rows.select("_record", "_line", *key) for rows in pieces]
        for holding, pairs in paired(pl.concat(ours).unique(key), contract, suspects) if ours else ():
            theirs = pairs.select(*key, pl.col("^_was_.*$").name.map(lambda name: name.removeprefix("_was_")))
            theirs = theirs if holding.purged else theirs.with_columns(keys.when(contract))
            settled.met.append((others[holding.reading.batch][0], theirs))

    def _claims(self, part: Part) -> Holding:
        """A long list of skips need not be read if none of them is void."""
        reading = self.context.state.readings[part.reading]
        return Holding(self.context, reading, part.skipped if part.counts.effective < reading.valid else None)

    def may_matter(self, other: Admitted, admission: Admitted) -> bool:
        """An earlier batch of which nothing stands can be passed over, unless it may have the later changes."""
        counts = self.part(other).counts
        stands = counts.accepted + counts.deletes + counts.withheld > 0
        return stands or other.place > admission.place or self.contract.changes.order is not None

    def contend(self, admission: Admitted, settled: Settled) -> None:
        """Of the records of one key, the last stands: by the stated order, or else by place and then by line."""
        if not (settled.met or settled.reading.repeats) or not (key := self.contract.key):
            return
        order = self.contract.changes.order
        ours = columns_of(self.context, settled.reading, keys.change_identity(self.contract))
        ours = ours.join(skips.with_outcome(settled.skipped, *skips.VOID), on="_record", how="anti")
        is_last = pl.col(order or "_record") == pl.col(order or "_record").max().over(key)
        settled.skip(replaced(ours.filter(~is_last), admission))
        ours = ours.filter(is_last).select(*key, _ours="_record", _rank=order or pl.lit(admission.place))
        marks = []
        for other, theirs in settled.met:
            pairs, their_rank = theirs.join(ours, on=key, nulls_equal=True), pl.col("_when") if order else other.place
            marks.append(replaced(pairs.filter(pl.col("_rank") < their_rank).select(_record="_ours"), other))
            self.take(settled, other, pairs.filter(pl.col("_rank") > their_rank).select(theirs.columns))
        settled.skip(*marks)

    def take(self, settled: Settled, other: Admitted, records: pl.DataFrame) -> None:
        """Note that a batch retires these records of another, as far as they stand."""
        if records.is_empty():
            return
        skipped = skips.load(self.context.files, self.part(other).skipped)
        records = records.join(skips.with_outcome(skipped, skips.REPLACED, *skips.VOID), on="_record", how="anti")
        if records.height:
            settled.retires[other] = pl.concat(
                [settled.retires.get(other, records.clear()), records], how="diagonal"
            ).unique("_record")

    def checks(self, admission: Admitted, settled: Settled, common: list[Check], waived: frozenset[str]) -> list[Check]:
        checks, count = [*common, *signs.returns_withdrawn(self, admission, settled.reading)], 0
        for other, records in settled.retires.items():
            count += (lost := self._with_receipts(other, records).height)
            if why := self._inseparable(other, lost):
                checks.append(
                    Check("purged", "reject", f"{why} Withdraw that batch, and `lab retry` this one.", other.batch)
                )
        if count and not admission.corrects:
            checks.append(Check("retires", "note", f"It retires {counted(count, 'earlier record')}.", str(count)))
        return checks

    def retire(self, admission: Admitted, settled: Settled | None) -> list[Filled]:
        if settled is None:
            return self._settle_all(
                [a for a, part in self.others(admission) if part.batch not in self.context.state.purged]
            )
        changed = [self._without(other, records, admission) for other, records in settled.retires.items()]
        return [*changed, *self._settle_all(self._compared_with([admission]))]

    def restate(self, after: int, gone: Sequence[Admitted] = ()) -> list[Filled]:
        return self._settle_all([*self._replaced_by(gone), *self._compared_with(gone, gone=True)]) if gone else []

    def _settle_all(self, due: list[Admitted]) -> list[Filled]:
        """Settle some batches again, and then any that depend on a record that has become void or ceased to be."""
        changed: list[Filled] = []
        while due:
            admission = min(due, key=lambda each: each.place)
            due = [each for each in due if each is not admission]
            part = self.part(admission)
            settled = self.settle(admission, self.retained(part))
            changed += filter(None, [self.fill_again(admission, part, settled)])
            changed += [self._without(other, records, admission) for other, records in settled.retires.items()]
            was, now = (
                skips.with_outcome(rows, *skips.VOID)["_record"]
                for rows in (skips.load(self.context.files, part.skipped), settled.skipped)
            )
            due += [] if was.equals(now) else [*self._replaced_by([admission]), *self._compared_with([admission])]
        return list({filled.admission: filled for filled in changed}.values())

    def _replaced_by(self, some: Sequence[Admitted]) -> Iterator[Admitted]:
        numbers = [admission.number for admission in some]
        for other, part in self.later(0):
            may_have = part.counts.replaced and other.number not in numbers
            if may_have and skips.load(self.context.files, part.skipped)["by"].is_in(numbers).any():
                yield other

    def _compared_with(self, some: Sequence[Admitted], *, gone: bool = False) -> list[Admitted]:
        """The later batches that may repeat or contradict a change of these. A purged one yields to no newcomer."""
        first, purged = min(admission.place for admission in some), self.context.state.purged
        later = [
            (other, part)
            for other, part in (self.later(0) if self.contract.changes.order else ())
            if other.place > first
            and (part.counts.duplicates + part.counts.conflicts if gone else part.batch not in purged)
        ]
        touched = self.sharing(some, later) if later else set()
        return [other for other, part in later if part.batch in touched]

    def _with_receipts(self, other: Admitted, records: pl.DataFrame) -> pl.DataFrame:
        part = self.part(other)
        if part.counts.deletes or part.counts.withheld:
            return records.join(skips.load(self.context.files, part.skipped), on="_record", how="anti")
        return records

    def _inseparable(self, other: Admitted, lost: int) -> str | None:
        """Why some records cannot be taken out of their part's totals, if that is so."""
        batch, part = self.context.state.batches[other.batch], self.part(other)
        if batch.purged and part.totals and 0 < lost < part.counts.accepted:
            some = f"{counted(lost, 'record')} of {batch.label}"
            return f"This would retire {some}, which was purged and keeps only its totals."
        return None

    def _without(self, other: Admitted, records: pl.DataFrame, by: Admitted) -> Filled:
        """Another batch's effect, once some of its records are retired."""
        context, part, lost = self.context, self.part(other), self._with_receipts(other, records)
        if why := self._inseparable(other, lost.height):
            raise Refused(f"{why} Withdraw that batch first. Nothing was changed.", batch=other.batch)
        reading = context.state.readings[part.reading]
        left = Settled(reading, skips.merged([replaced(records, by), skips.load(context.files, part.skipped)]))
        now = replace(part, counts=left.counts, skipped=segments.write(context.files, left.skipped))
        is_purged = part.batch in context.state.purged
        if is_purged:
            now = replace(now, outputs=None, ends=())
        if lost.height and not left.counts.accepted:
            now = replace(now, totals=None, periods=None, outputs=now.outputs and ())
        elif lost.height and not is_purged:
            now = self.interpreter.without(context, now, left.skipped, lost)
        problems = None if is_purged else context.state.as_redacted(part.problems)
        return self.place(other, [replace(now, problems=problems)], incomplete=False)
