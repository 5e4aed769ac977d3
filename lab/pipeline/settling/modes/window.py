"""A feed of windows: a batch retires every earlier record within its dates, and there absence means deleted.

With a key, it also retires the earlier record of a key that has moved into its dates, so that none counts twice.
"""

from collections.abc import Iterator
from datetime import date

import polars as pl

from lab.pipeline.settling import keys, signs, skips
from lab.pipeline.settling.identity import columns_of
from lab.pipeline.settling.modes.retiring import RetiringSettler, replaced
from lab.pipeline.settling.settle import Settled
from lab.store import segments
from lab.store.entries import Admitted, Reading
from lab.store.findings import Action, Check, verdict
from lab.wording import counted

Days = tuple[date, date]


class WindowSettler(RetiringSettler):
    def days(self, reading: Reading) -> Days | None:
        """From the first date to the last, of its control file or else of its valid records."""
        control = self.context.state.batches[reading.batch].control
        first, last = keys.span([segment.days for segment in reading.segments]) or (None, None)
        first, last = control.first_date or first, control.last_date or last
        return (first, last) if first and last else None

    def within(self, reading: Reading, days: Days) -> Iterator[pl.DataFrame]:
        """A reading's records of some days, each with its day as `_when`; if they are purged, what is left of them."""
        digests = self.context.state.digests.get(reading.id)
        for number, segment in enumerate(reading.segments):
            if keys.overlap(segment.days, days):
                rows = segments.scan(self.context.files, digests.segments[number] if digests else segment.file)
                rows = rows if digests else rows.with_columns(keys.when(self.contract))
                yield rows.filter(pl.col("_when").is_between(*days)).collect()

    def complete(self, admission: Admitted, settled: Settled) -> None:
        if admission.repeats:
            return
        self.contend(admission, settled)
        ours = self.days(settled.reading)
        for other, part in self.others(admission):
            reading = self.context.state.readings[part.reading]
            if other.place > admission.place and (theirs := self.days(reading)):
                settled.skip(*(replaced(rows, other) for rows in self.within(settled.reading, theirs)))
            elif other.place < admission.place and ours and self.may_matter(other, admission):
                found = list(self.within(reading, ours))
                self.take(settled, other, pl.concat(found) if found else pl.DataFrame())

    def checks(self, admission: Admitted, settled: Settled, common: list[Check], waived: frozenset[str]) -> list[Check]:
        return [*super().checks(admission, settled, common, waived), *self._accidents(admission, settled)]

    def doubts(self, admission: Admitted, settled: Settled) -> list[str]:
        judged = self.context.contract(self.context.state.readings[admission.reading].contract)
        unasked = () if judged.window == self.contract.window else self._accidents(admission, settled)
        return [check.message for check in unasked if check.action in ("hold", "reject")]

    def _accidents(self, admission: Admitted, settled: Settled) -> Iterator[Check]:
        """The signs that a file is not the whole truth for its dates."""
        contract, reading = self.contract, settled.reading
        if not (days := self.days(reading)):
            return
        yield from self._late(admission, days)
        if any(s.days and not days[0] <= s.days[0] <= s.days[1] <= days[1] for s in reading.segments):
            said = f"The control file gives the dates {days[0]} to {days[1]}, and some records lie outside them."
            yield Check("control_dates", "hold", said)
        if not settled.retires:
            return
        assert contract.window
        compared = ["_when", *filter(None, [contract.summed()])]
        ours = columns_of(self.context, reading, [*contract.key, contract.window.column, *compared[1:]])
        ours = ours.join(skips.with_outcome(settled.skipped, *skips.VOID), on="_record", how="anti").with_columns(
            keys.when(contract)
        )
        theirs = pl.concat([ours.clear(), *settled.retires.values()], how="diagonal")

        has, stood = (rows.filter(_when=days[0]).height for rows in (ours, theirs))
        said = (
            f"This file has {counted(has, 'record')} for {days[0]}, its first day, and {stood:,} stood there, so it "
            "may begin in the middle of that day. Export it again from the start of a day. A release drops the others."
        )
        yield verdict("first_day", has >= stood, said, has, f"at least {stood}")

        retired = theirs.height
        if key := contract.key:
            ours, theirs = (a.join(b, on=key, how="anti") for a, b in ((ours, theirs), (theirs, ours)))
        back = retired - theirs.height + signs.matched(ours.select(compared), theirs.select(compared))
        said = (
            f"This file would retire {counted(retired, 'record')} and brings only {back:,} of them again, so it may be "
            "another account's. Deliver each account to a feed of its own. A release drops the others."
        )
        yield verdict("returning", back * 2 >= retired, said, back, f"at least {(retired + 1) // 2}")

    def _late(self, admission: Admitted, days: Days) -> Iterator[Check]:
        """An older export would bring old records back. Of two that end on one day, their control files may tell."""
        state, late = self.context.state, self.contract.policy.late or "hold"
        action: Action = "note" if late == "apply" else late
        ours = state.batches[admission.batch].control
        for other, part in reversed(self.others(admission)):
            theirs, batch = self.days(state.readings[part.reading]), state.batches[other.batch]
            if other.place > admission.place or not (theirs and keys.overlap(days, theirs)):
                continue
            stated = ((getattr(ours, name), getattr(batch.control, name)) for name in ("business_date", "sequence"))
            if theirs[1] > days[1] or any(a is not None and b is not None and a < b for a, b in stated):
                said = (
                    f"This file ends on {days[1]} and overlaps {batch.label}, which is later and ends on {theirs[1]}, "
                    f"so it may be an older export (late = {late}). Applied, it replaces that batch on its days."
                )
                yield Check("late", action, said, str(days[1]), f"{theirs[1]} or later")
                return
