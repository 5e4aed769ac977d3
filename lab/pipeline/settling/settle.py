"""Settling: where each record of an admitted batch ends, in one output version.

A record is compared with the batches admitted before its own, also those that the version does not hold yet. So a
receipt names the first delivery, in whatever order a version is filled, and a changed payload is a conflict everywhere.
When that first delivery is withdrawn, a batch that repeated the record takes it over, with two exceptions: a record
that was set aside as a conflict stays set aside, and one that a correction carries yields to the correction.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import polars as pl
from msgspec.structs import replace

from lab.errors import Refused
from lab.feeds.contract import Contract
from lab.feeds.terms import Group
from lab.pipeline.context import Context
from lab.pipeline.intake.validate import validate
from lab.pipeline.settling import skips, versions
from lab.pipeline.settling.identity import Holding, columns_of, dated_apart, sharing
from lab.pipeline.settling.respelling import known, resaves
from lab.store import segments
from lab.store.entries import Admitted, Counts, Filled, Part, Reading
from lab.store.state import Feed, Version

STILL_SET_ASIDE = (
    "this event differed from a batch that has since been withdrawn, and stays set aside. "
    "If it is right, deliver it in a new file."
)


@dataclass
class Settled:
    reading: Reading
    skipped: pl.DataFrame
    problems: list[pl.DataFrame] = field(default_factory=list)
    carried: list[tuple[Part, pl.DataFrame]] = field(default_factory=list)  # earlier parts, and the records kept
    incomplete: bool = False

    def __post_init__(self) -> None:
        self.counts = self._counted()

    def _counted(self) -> Counts:
        found = dict(self.skipped["outcome"].value_counts().rows()) if self.skipped.height else {}
        return Counts(
            accepted=self.reading.valid - self.skipped.height,
            duplicates=found.get(skips.DUPLICATE, 0),
            invalid=self.reading.measurements.invalid + found.get(skips.INVALID, 0),
            conflicts=found.get(skips.CONFLICT, 0),
            withheld=found.get(skips.PENDING, 0),
        )

    def skip(self, *marks: pl.DataFrame) -> None:
        """A record keeps the first outcome that it is given."""
        if any(frame.height for frame in marks):
            self.skipped = skips.merged([self.skipped, *marks])
            self.counts = self._counted()


class Settler:
    """Settles admissions into one version of a feed. It changes that feed as it goes, so give it a fork.

    `incoming` is a correction that is about to be admitted, in the commit that withdraws what it supersedes.
    """

    def __init__(
        self,
        context: Context,
        feed: Feed,
        version: str,
        interpreter: versions.Interpreter | None = None,
        incoming: Admitted | None = None,
    ) -> None:
        self.context, self.feed = context, feed
        self.version: Version = feed.versions[version]
        self.contract = context.contract(self.version.declared.contract)
        self._interpreter, self._incoming = interpreter, incoming
        self._unfilled: dict[int, Holding] = {}

    def reading(self, admission: Admitted, *, afresh: bool = False) -> Reading:
        """The admission's records as this version reads them; if they are purged, as they were last read."""
        state = self.context.state
        if part := self.version.part(admission):
            return state.readings[part.reading]
        judged = state.readings[(self.feed.version().part(admission) or admission).reading]
        settings = self.context.contract(judged.contract)
        batch, reread = state.batches[admission.batch], self.version.declared.reread
        if batch.purged or (versions.shape(settings) == versions.shape(self.contract) and not reread):
            return judged
        contract = self.contract if reread else versions.with_settings(self.contract, settings)
        contract = contract.for_sheet(batch.received.sheet)
        earlier = [reading for reading in batch.readings if self.context.contract(reading.contract) == contract]
        return earlier[-1] if earlier and not afresh else validate(self.context, batch, contract)

    def earlier(self, admission: Admitted) -> Iterator[Admitted]:
        """The batches in force that came before it, less copies."""
        return (a for a in self.feed.active.values() if a.number < admission.number and not a.repeats)

    def history(self, admission: Admitted) -> list[Holding]:
        return [self._holding(earlier) for earlier in self.earlier(admission)]

    def original(self, admission: Admitted, reading: Reading) -> Admitted | None:
        """In an event feed, the earlier batch that has the very same records."""
        batches, contract = self.context.state.batches, self.context.contract(reading.contract)
        may_recur, ours = all_new(admission, contract), batches[admission.batch].control
        for earlier in self.earlier(admission):
            recurs = may_recur and dated_apart(ours, batches[earlier.batch].control)
            if not recurs and resaves(self.context, reading, self.reading(earlier)):
                return earlier
        return None

    def settle(self, admission: Admitted, reading: Reading, unreferenced: pl.DataFrame | None = None) -> Settled:
        """`unreferenced` holds the problems of failed references, for a batch whose decision has yet to store them."""
        context, contract = self.context, self.context.contract(reading.contract)
        repeats = skips.load(context.files, reading.repeats)
        settled = Settled(reading, skips.with_outcome(repeats, skips.CONFLICT) if repeats.height else repeats)
        if contract.mode == "events":
            self._compare(admission, settled, contract)
        settled.skip(skips.load(context.files, admission.unreferenced), repeats)
        if admission.unreferenced:
            rows = self._reference_problems(admission) if unreferenced is None else unreferenced
            settled.problems.append(skips.about(rows, skips.with_outcome(settled.skipped, skips.INVALID)))
        for group in contract.groups if reading.segments else ():
            settled.problems.append(broken_groups(context, reading, group, settled.skipped))
            settled.skip(skips.of_problems(settled.problems[-1], skips.INVALID))
        if contract.mode == "replace" and settled.counts.set_aside:
            settled.incomplete = not (admission.keep and self._carry(admission, settled))
        return settled

    def known(
        self, admission: Admitted, reading: Reading, contract: Contract
    ) -> tuple[list[pl.DataFrame], list[pl.DataFrame]]:
        """Outcomes of the records that earlier batches hold, and the problems of those that changed."""
        return known(self.context, reading, contract, self.history(admission))

    def _compare(self, admission: Admitted, settled: Settled, contract: Contract) -> None:
        """Skip the records of an event feed that other batches hold."""
        context, reading = self.context, settled.reading
        if admission.repeats or (not contract.key and self.original(admission, reading)):
            settled.skip(skips.marked(columns_of(context, reading, []), skips.DUPLICATE))
        elif not all_new(admission, contract):
            found, settled.problems = self.known(admission, reading, contract)
            before = self._settled_before(admission)
            if before and contract.key:
                self._keep_conflicts(admission, settled, *before)
            settled.skip(*found)
            if before and contract.key:
                self._yield_to_corrections(admission, settled, before[1])

    def _settled_before(self, admission: Admitted) -> tuple[Version, Part] | None:
        """Its part in this version, or else in another. A record has the same number in all of them."""
        for version in (self.version, self.feed.version(), *self.feed.versions.values()):
            if part := version.part(admission):
                return version, part
        return None

    def _keep_conflicts(self, admission: Admitted, settled: Settled, version: Version, part: Part) -> None:
        """Conflicts with batches that have since gone. Any other is found afresh, as a new reading may resolve it."""
        if not part.counts.conflicts:
            return
        context, then = self.context, self.context.state.readings[part.reading]
        live = settled.problems
        if then.id != settled.reading.id:
            history = Settler(context, self.feed, version.name).history(admission)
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
        found, problems = known(context, reading, context.contract(reading.contract), list(map(self._claimed, later)))
        settled.skip(skips.merged(found).join(freed, on="_record", how="semi"))
        settled.problems += [skips.about(rows, freed) for rows in problems]

    def _holding(self, admission: Admitted) -> Holding:
        """The events that an earlier batch has in this version, or will have once it is filled."""
        if part := self.version.part(admission):
            return Holding(self.context, self.context.state.readings[part.reading], part.skipped)
        if admission.batch in self.context.state.purged:
            return self._claimed(admission)
        if admission.number not in self._unfilled:
            reading = self.reading(admission)
            self._unfilled[admission.number] = Holding(self.context, reading, self.settle(admission, reading).skipped)
        return self._unfilled[admission.number]

    def _claimed(self, admission: Admitted) -> Holding:
        """The events that a batch was found to have, without settling it; before it is admitted, all that it brings."""
        files, reading = self.context.files, self.reading(admission)
        if before := self._settled_before(admission):
            return Holding(self.context, reading, before[1].skipped)
        own_failures = (skips.load(files, file) for file in (reading.repeats, admission.unreferenced))
        return Holding(self.context, reading, skips.merged(own_failures))

    def _reference_problems(self, admission: Admitted) -> pl.DataFrame:
        state = self.context.state
        decision = state.batches[admission.batch].decision
        file = state.as_redacted(decision.problems if decision else None)
        return skips.scan_problems(self.context.files, file).filter(rule="references").collect()

    def receipts(self, reading: Reading, skipped: pl.DataFrame) -> pl.DataFrame:
        """Positions and keys of a reading's records, less the skipped ones."""
        return columns_of(self.context, reading, self.contract.key).join(skipped, on="_record", how="anti")

    def previous(self, before: int) -> list[tuple[Part, pl.DataFrame]]:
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
        for part, held in self.previous(admission.number):
            if (kept := held.join(failed, on=key, how="semi")).height:
                settled.carried.append((part, kept))
        return sum(kept.height for _, kept in settled.carried) == failed.height

    def fill(self, admission: Admitted, settled: Settled, attempt: str, limit: int | None = None) -> Filled:
        """Write the effect. With a limit, only that many records get a receipt, and the others stay pending."""
        context = self.context
        if limit is not None and limit < settled.counts.accepted:
            pending = self.receipts(settled.reading, settled.skipped).sort("_record").slice(limit)
            settled.skip(skips.marked(pending, skips.PENDING))
        interpreter = self._interpreter = self._interpreter or versions.Interpreter(self.contract)
        own = interpreter.part(context, settled.reading, settled.skipped, settled.counts, attempt)
        parts = [replace(own, problems=skips.write_problems(context.files, settled.problems))]
        for part, kept in settled.carried:
            reading = context.state.readings[part.reading]
            unused = skips.marked(self.receipts(reading, kept).sort("_record"), skips.UNUSED)
            parts.append(interpreter.part(context, reading, unused, Counts(accepted=kept.height), part.attempt))
        return self.place(admission, parts, incomplete=settled.incomplete)

    def place(self, admission: Admitted, parts: list[Part], *, incomplete: bool) -> Filled:
        about = {"feed": self.feed.name, "version": self.version.name}
        filled = Filled(**about, admission=admission.number, parts=tuple(parts), incomplete=incomplete)
        self.feed.apply(filled)
        return filled

    def restate(self, after: int, gone: Sequence[Admitted] = ()) -> list[Filled]:
        """Settle later admissions again, now that history before them has lost `gone`, or else grown.

        Returns those that change.
        """
        state, files, grown = self.context.state, self.context.files, not gone
        later = [(a, part) for a in self.feed.active.values() if a.number > after and (part := self.version.part(a))]
        if self.contract.mode == "events" and gone:
            later = [(a, part) for a, part in later if part.counts.duplicates or part.counts.conflicts]
        touched = self._sharing(gone, later)
        changed: list[Filled] = []
        for admission, part in later:
            if gone and part.batch not in touched:
                continue
            if self.contract.mode == "replace":
                kept_from = state.feeds[self.feed.name].published(admission.number)
                moved = grown or bool(changed) or kept_from != self.feed.published(admission.number)
                may_change = moved and admission.keep and part.counts.set_aside > 0
            else:
                may_change = grown or part.counts.duplicates > 0
            if part.batch in state.purged:
                if may_change and not grown:
                    raise Refused(
                        f"the results of batch {part.batch} may depend on this one, and cannot be worked out again "
                        "because its records were purged. Withdraw it first. Nothing was changed.",
                        batch=part.batch,
                    )
            elif may_change or (self.contract.mode == "events" and part.counts.conflicts):
                settled = self.settle(admission, state.readings[part.reading])
                before = skips.load(files, part.skipped).filter(pl.col("outcome") != skips.PENDING)
                same_problems = skips.write_problems(files, settled.problems) == state.as_redacted(part.problems)
                if admission.keep or not (settled.skipped.equals(before) and same_problems):
                    limit = part.counts.accepted if part.counts.withheld else None
                    changed.append(self.fill(admission, settled, part.attempt, limit))
                    if self.context.contract(settled.reading.contract).groups and gone:  # its other keys may move too
                        touched |= self._sharing([admission], later)
        return changed

    def _sharing(self, some: Sequence[Admitted], others: Sequence[tuple[Admitted, Part]]) -> set[str]:
        """The batches among `others` that have an event of `some`. Where that cannot be told, all of them."""
        context, readings = self.context, self.context.state.readings
        parts = [part for admission in some if (part := self.version.part(admission))]
        holdings = [Holding(context, readings[part.reading], None) for _, part in others]
        unfilled = any(not (admission.repeats or self.version.part(admission)) for admission in some)
        purged = any(part.batch in context.state.purged for part in parts)
        respelled = any(readings[part.reading].measurements.respelled for part in (*parts, *(p for _, p in others)))
        if unfilled or purged or respelled or self.contract.mode == "replace":
            return {part.batch for _, part in others}
        return {
            holding.reading.batch for part in parts for holding in sharing(context, readings[part.reading], holdings)
        }


def all_new(admission: Admitted, contract: Contract) -> bool:
    """Whether, with no key, records that equal earlier ones are taken for new events."""
    return not contract.key and (admission.overlap or contract.policy.overlap) == "new"


def broken_groups(context: Context, reading: Reading, group: Group, skipped: pl.DataFrame) -> pl.DataFrame:
    """Problems of the records, otherwise acceptable, whose group does not balance or has lost a member."""
    members = columns_of(context, reading, [*group.by, *([group.balance] if group.balance else [])])
    failed = skips.with_outcome(skipped, skips.INVALID, skips.CONFLICT)
    lost = [members.join(failed, on="_record", how="semi").select(group.by)]
    if reading.invalid:
        lost.append(segments.read(context.files, reading.invalid).select(group.by))
    broken = [pl.concat(lost).with_columns(_why=pl.lit("another of its records failed"))]
    if group.balance:
        once = members.join(skips.load(context.files, reading.repeats), on="_record", how="anti")
        amount = pl.col(group.balance)
        amount = amount.cast(pl.Int128) if members.schema[group.balance].is_integer() else amount
        sums = once.group_by(group.by).agg(_sum=amount.sum()).filter(pl.col("_sum") != 0)
        broken.append(sums.select(*group.by, _why=pl.format("its {} sums to {}", pl.lit(group.balance), "_sum")))
    reasons = pl.concat(broken).unique(group.by, keep="first")
    records = members.join(skipped, on="_record", how="anti").join(reasons, on=group.by, nulls_equal=True)
    message = pl.format("group {} cannot be applied, because {}.", skips.named(group.by), "_why")
    return skips.problems(records, group.by[0], "group", message)
