"""Where each record of an admitted batch ends, in one output version.

Only earlier admissions are consulted, also those that the version does not hold yet. So an event's receipt always
names the position that first delivered it, in whatever order a version is filled, and a changed payload is a
conflict everywhere.
"""

from dataclasses import dataclass, field

import polars as pl

from lab.errors import Refused
from lab.pipeline import conditions, outcomes, versions
from lab.pipeline.context import Context
from lab.pipeline.identity import Holding, known
from lab.pipeline.validate import validate
from lab.store.entries import Admitted, Counts, Filled, Part, Reading
from lab.store.state import Feed, Version


@dataclass
class Settled:
    reading: Reading
    skipped: pl.DataFrame
    problems: list[pl.DataFrame] = field(default_factory=list)
    copy_of: str | None = None  # with no key: the batch whose records these are, one for one
    carried: list[tuple[Part, pl.DataFrame]] = field(default_factory=list)  # earlier parts, and the records kept
    incomplete: bool = False

    @property
    def counts(self) -> Counts:
        found = dict(self.skipped["outcome"].value_counts().rows()) if self.skipped.height else {}
        return Counts(
            accepted=sum(segment.records for segment in self.reading.segments) - self.skipped.height,
            duplicates=found.get(outcomes.DUPLICATE, 0),
            invalid=self.reading.measurements.invalid + found.get(outcomes.INVALID, 0),
            conflicts=found.get(outcomes.CONFLICT, 0),
            withheld=found.get(outcomes.PENDING, 0),
        )


class Settler:
    """Settles admissions into one version of a feed. It changes that feed as it goes, so give it a fork."""

    def __init__(
        self, context: Context, feed: Feed, version: str, since: int, interpreter: versions.Interpreter | None = None
    ) -> None:
        self.context, self.feed, self.since = context, feed, since
        self.version: Version = feed.versions[version]
        self.contract = context.contract(self.version.declared.contract)
        self._interpreter = interpreter
        self._unfilled: dict[int, Holding | None] = {}

    def reading(self, admission: Admitted, *, afresh: bool = False) -> Reading | None:
        """The admission's records as this version reads them; None if that would need purged bytes."""
        state = self.context.state
        if filled := self.version.filled.get(admission.number):
            return state.readings[filled.parts[0].reading]
        latest = self.feed.version().filled.get(admission.number)
        judged = state.readings[latest.parts[0].reading if latest else admission.reading]
        settings = self.context.contract(judged.contract)
        batch, reread = state.batches[admission.batch], self.version.declared.reread
        if versions.shape(settings) == versions.shape(self.contract) and (batch.purged or not reread):
            return judged
        if batch.purged:
            return None
        contract = self.contract if reread else versions.with_settings(self.contract, settings)
        earlier = [reading for reading in batch.readings if self.context.contract(reading.contract) == contract]
        return earlier[-1] if earlier and not afresh else validate(self.context, batch, contract, self.since)

    def history(self, before: int) -> list[Holding]:
        holdings = []
        readings = self.context.state.readings
        for number, admission in self.feed.active.items():
            if number >= before:
                break
            if filled := self.version.filled.get(number):
                holdings.append(Holding(self.context, readings[filled.parts[0].reading], filled.parts[0].skipped))
            elif holding := self._as_if_filled(admission):
                holdings.append(holding)
        return holdings

    def _as_if_filled(self, admission: Admitted) -> Holding | None:
        if admission.number not in self._unfilled:
            reading = self.reading(admission)
            holding = None
            if reading and self.context.state.batches[admission.batch].purged:
                parts = (v.filled[admission.number].parts[0] for v in self.feed.versions.values() if v.has(admission))
                holding = next(
                    (Holding(self.context, reading, p.skipped) for p in parts if p.reading == reading.id), None
                )
            elif reading:
                holding = Holding(self.context, reading, self.settle(admission, reading).skipped)
            self._unfilled[admission.number] = holding
        return self._unfilled[admission.number]

    def settle(self, admission: Admitted, reading: Reading) -> Settled:
        context, contract = self.context, self.context.contract(reading.contract)
        repeats = outcomes.load(context.files, reading.repeats)
        settled = Settled(reading, repeats)
        marks = [repeats.filter(outcome=outcomes.CONFLICT)] if repeats.height else []
        if contract.mode == "events":
            history = self.history(admission.number)
            copies = (h.reading.batch for h in history if reading.content and h.reading.content == reading.content)
            settled.copy_of = next(copies, None)
            if settled.copy_of:
                marks.append(outcomes.marked(conditions.columns_of(context, reading, []), outcomes.DUPLICATE))
            elif contract.key or (admission.overlap or contract.policy.overlap) != "new":
                found, settled.problems = known(context, reading, contract, history)
                marks += found
        settled.skipped = outcomes.merged([*marks, outcomes.load(context.files, admission.unreferenced), repeats])
        for group in contract.groups if reading.segments else ():
            problems = conditions.broken_groups(context, reading, group, settled.skipped)
            settled.problems.append(problems)
            failed = outcomes.marked(problems.select(_record="record"), outcomes.INVALID)
            settled.skipped = outcomes.merged([settled.skipped, failed])
        if contract.mode == "replace" and settled.counts.invalid + settled.counts.conflicts:
            settled.incomplete = not (admission.keep and self._carry(admission, settled))
        return settled

    def receipts(self, reading: Reading, skipped: pl.DataFrame) -> pl.DataFrame:
        """Positions and keys of a reading's records, less the skipped ones."""
        if not reading.segments:
            return versions.no_records(self.contract).select("_record", "_line", *self.contract.key)
        return conditions.columns_of(self.context, reading, self.contract.key).join(skipped, on="_record", how="anti")

    def previous(self, before: int) -> list[tuple[Part, pl.DataFrame]]:
        """The publication before an admission: each part that has not been purged, with its keys."""
        published = self.feed.published(before)
        filled = self.version.filled.get(published.number) if published else None
        state, files = self.context.state, self.context.files
        parts = [part for part in (filled.parts if filled else ()) if part.batch not in state.purged]
        return [(p, self.receipts(state.readings[p.reading], outcomes.load(files, p.skipped))) for p in parts]

    def _carry(self, admission: Admitted, settled: Settled) -> bool:
        """Keep the previous values of the keys that failed. True if every one of them had a value to keep."""
        key, reading = self.contract.key, settled.reading
        if not key:
            return False
        delivered = [self.receipts(reading, outcomes.SKIPPED.to_frame()).select(key)]
        if reading.invalid:
            delivered.append(outcomes.load(self.context.files, reading.invalid).select(key))
        failed = pl.concat(delivered).unique().join(self.receipts(reading, settled.skipped), on=key, how="anti")
        for part, held in self.previous(admission.number):
            if (kept := held.join(failed, on=key, how="semi")).height:
                settled.carried.append((part, kept))
        return sum(kept.height for _, kept in settled.carried) == failed.height

    def fill(self, admission: Admitted, settled: Settled, attempt: str, limit: int | None = None) -> Filled:
        """Write the effect. With a limit, only that many records get a receipt, and the others stay pending."""
        context = self.context
        if limit is not None and limit < settled.counts.accepted:
            pending = self.receipts(settled.reading, settled.skipped).sort("_record").slice(limit)
            settled.skipped = outcomes.merged([settled.skipped, outcomes.marked(pending, outcomes.PENDING)])
        interpreter = self._interpreter = self._interpreter or versions.Interpreter(self.contract)
        parts = [interpreter.part(context, settled.reading, settled.skipped, settled.counts, attempt)]
        for part, kept in settled.carried:
            reading = context.state.readings[part.reading]
            unused = outcomes.marked(self.receipts(reading, kept).sort("_record"), outcomes.UNUSED)
            parts.append(interpreter.part(context, reading, unused, Counts(accepted=kept.height), part.attempt))
        filled = Filled(
            feed=self.feed.name,
            version=self.version.name,
            admission=admission.number,
            parts=tuple(parts),
            incomplete=settled.incomplete,
        )
        self.feed.apply(filled)
        return filled

    def restate(self, after: int, *, grown: bool = False) -> list[Filled]:
        """Settle later admissions again, now that history before them has shrunk or grown; return those that change."""
        changed: list[Filled] = []
        for admission in self.feed.active.values():
            filled = self.version.filled.get(admission.number)
            if admission.number <= after or filled is None:
                continue
            own = filled.parts[0]
            if self.contract.mode == "replace":
                kept_from = self.context.state.feeds[self.feed.name].published(admission.number)
                moved = grown or bool(changed) or kept_from != self.feed.published(admission.number)
                depends = moved and admission.keep and bool(own.counts.invalid or own.counts.conflicts)
            else:
                depends = grown or bool(own.counts.duplicates or own.counts.conflicts or changed)
            if depends and own.batch in self.context.state.purged and not grown:
                raise Refused(
                    f"the results of batch {own.batch} may depend on this one, and cannot be worked out again "
                    "because its records were purged. Nothing was changed.",
                    batch=own.batch,
                )
            if depends and own.batch not in self.context.state.purged:
                settled = self.settle(admission, self.context.state.readings[own.reading])
                before = outcomes.load(self.context.files, own.skipped).filter(pl.col("outcome") != outcomes.PENDING)
                if admission.keep or not settled.skipped.equals(before):
                    limit = own.counts.accepted if own.counts.withheld else None
                    changed.append(self.fill(admission, settled, own.attempt, limit))
        return changed
