"""Settling: where each record of an admitted batch ends, in one output version.

This is what every mode of feed shares. A subclass in `modes/` says which records stand, given the batches in force.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import polars as pl
from msgspec.structs import replace

from lab.errors import Refused
from lab.feeds.contract import Contract
from lab.feeds.terms import Group
from lab.pipeline.context import Context
from lab.pipeline.intake.validate import validate
from lab.pipeline.settling import skips, versions
from lab.pipeline.settling.identity import Holding, columns_of, dated_apart, sharing
from lab.pipeline.settling.respelling import resaves
from lab.store import segments
from lab.store.entries import Admitted, Counts, Filled, Part, Reading
from lab.store.findings import Check
from lab.store.state import Feed, Version


@dataclass
class Settled:
    reading: Reading
    skipped: pl.DataFrame
    problems: list[pl.DataFrame] = field(default_factory=list)
    carried: list[tuple[Part, pl.DataFrame]] = field(default_factory=list)  # earlier parts, and the records kept
    incomplete: bool = False
    met: list[tuple[Admitted, pl.DataFrame]] = field(default_factory=list)  # other batches' records of the same keys
    retires: dict[Admitted, pl.DataFrame] = field(default_factory=dict)  # other batches' records that stood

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
            replaced=found.get(skips.REPLACED, 0),
            deletes=found.get(skips.DELETE, 0),
        )

    def skip(self, *marks: pl.DataFrame) -> None:
        """A record keeps the first outcome that it is given."""
        if any(frame.height for frame in marks):
            self.skipped = skips.merged([self.skipped, *marks])
            self.counts = self._counted()


class Settler(ABC):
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

    @cached_property
    def interpreter(self) -> versions.Interpreter:
        return self._interpreter or versions.Interpreter(self.contract)

    def copy_of(self, admission: Admitted, reading: Reading) -> Admitted | None:
        """The batch that a new one only repeats. A copy has no effect of its own."""
        return self.original(admission, reading)

    def admit(self, admission: Admitted, superseded: Sequence[Admitted]) -> Admitted:
        """The admission, with whatever else this mode records of it."""
        return admission

    def retire(self, admission: Admitted, settled: Settled | None) -> list[Filled]:
        """Once a batch is filled: the other batches' parts that it changes. A purged batch is not `settled`."""
        return []

    def doubts(self, admission: Admitted, settled: Settled) -> list[str]:
        """What this mode would have held a batch for that was applied in another."""
        return []

    @abstractmethod
    def compare(self, admission: Admitted, settled: Settled, contract: Contract) -> None:
        """Skip the records that other batches hold."""

    @abstractmethod
    def complete(self, admission: Admitted, settled: Settled) -> None:
        """Once each of its own records has an outcome, work out what the batch does to earlier ones."""

    @abstractmethod
    def checks(self, admission: Admitted, settled: Settled, common: list[Check], waived: frozenset[str]) -> list[Check]:
        """The checks that are `common` to all modes, and this mode's own. A release has `waived` some rules."""

    @abstractmethod
    def restate(self, after: int, gone: Sequence[Admitted] = ()) -> list[Filled]:
        """Settle later admissions again, now that history has lost `gone`, or else grown. Returns those that change."""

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
        """The earlier batch that has the very same records."""
        batches, contract = self.context.state.batches, self.context.contract(reading.contract)
        ours = batches[admission.batch].control
        for earlier in self.earlier(admission):
            if may_recur(admission, contract) and dated_apart(ours, batches[earlier.batch].control):
                continue
            theirs = self.reading(earlier)
            if not retitled(admission, contract, reading, theirs) and resaves(self.context, reading, theirs):
                return earlier
        return None

    def settle(self, admission: Admitted, reading: Reading, unreferenced: pl.DataFrame | None = None) -> Settled:
        """`unreferenced` holds the problems of failed references, for a batch whose decision has yet to store them."""
        context, contract = self.context, self.context.contract(reading.contract)
        repeats = skips.load(context.files, reading.repeats)
        settled = Settled(reading, skips.with_outcome(repeats, skips.CONFLICT))
        self.compare(admission, settled, contract)
        settled.skip(skips.load(context.files, admission.unreferenced), skips.with_outcome(repeats, skips.DUPLICATE))
        if admission.unreferenced:
            rows = self._reference_problems(admission) if unreferenced is None else unreferenced
            settled.problems.append(skips.about(rows, skips.with_outcome(settled.skipped, skips.INVALID)))
        for group in contract.groups if reading.segments else ():
            settled.problems.append(broken_groups(context, reading, group, settled.skipped))
            settled.skip(skips.of_problems(settled.problems[-1], skips.INVALID))
        self.complete(admission, settled)
        return settled

    def settled_before(self, admission: Admitted) -> tuple[Version, Part] | None:
        """Its part in this version, or else in another. A record has the same number in all of them."""
        for version in (self.version, self.feed.version(), *self.feed.versions.values()):
            if part := version.part(admission):
                return version, part
        return None

    def _holding(self, admission: Admitted) -> Holding:
        """The events that an earlier batch has in this version, or will have once it is filled."""
        if part := self.version.part(admission):
            return Holding(self.context, self.context.state.readings[part.reading], part.skipped)
        if admission.batch in self.context.state.purged:
            return self.claimed(admission)
        if admission.number not in self._unfilled:
            reading = self.reading(admission)
            self._unfilled[admission.number] = Holding(self.context, reading, self.settle(admission, reading).skipped)
        return self._unfilled[admission.number]

    def claimed(self, admission: Admitted) -> Holding:
        """The events that a batch was found to have, without settling it; before it is admitted, all that it brings."""
        files, reading = self.context.files, self.reading(admission)
        if before := self.settled_before(admission):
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

    def fill(self, admission: Admitted, settled: Settled, attempt: str, limit: int | None = None) -> Filled:
        """Write the effect. With a limit, only that many records get a receipt, and the others stay pending."""
        context = self.context
        if limit is not None and limit < settled.counts.accepted:
            pending = self.receipts(settled.reading, settled.skipped).sort("_record").slice(limit)
            settled.skip(skips.marked(pending, skips.PENDING))
        interpreter = self.interpreter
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

    def later(self, after: int) -> list[tuple[Admitted, Part]]:
        """The admissions in force after one, as far as this version holds them."""
        return [(a, part) for a in self.feed.active.values() if a.number > after and (part := self.version.part(a))]

    def settle_again(self, admission: Admitted, part: Part) -> Filled | None:
        """The admission's new effect, or None if that is as it was."""
        return self.fill_again(admission, part, self.settle(admission, self.retained(part)))

    def retained(self, part: Part) -> Reading:
        if part.batch in self.context.state.purged:
            raise Refused(
                f"the results of batch {part.batch} may depend on this one, and cannot be worked out again "
                "because its records were purged. Withdraw it first. Nothing was changed.",
                batch=part.batch,
            )
        return self.context.state.readings[part.reading]

    def fill_again(self, admission: Admitted, part: Part, settled: Settled) -> Filled | None:
        state, files = self.context.state, self.context.files
        before = skips.load(files, part.skipped).filter(pl.col("outcome") != skips.PENDING)
        same_skips = skips.as_stored(settled.skipped, self.contract.mode).equals(
            skips.as_stored(before, self.contract.mode)
        )
        same_problems = skips.write_problems(files, settled.problems) == state.as_redacted(part.problems)
        if same_skips and same_problems and not admission.keep:
            return None
        partly_replayed = part.counts.withheld > 0
        return self.fill(admission, settled, part.attempt, part.counts.accepted if partly_replayed else None)

    def sharing(self, some: Sequence[Admitted], others: Sequence[tuple[Admitted, Part]]) -> set[str]:
        """The batches among `others` that have an event of `some`. Where that cannot be told, all of them."""
        context, readings = self.context, self.context.state.readings
        parts = [part for admission in some if (part := self.version.part(admission))]
        holdings = [Holding(context, readings[part.reading], None) for _, part in others]
        unfilled = any(not (admission.repeats or self.version.part(admission)) for admission in some)
        purged = any(part.batch in context.state.purged for part in parts)
        respelled = any(readings[part.reading].measurements.respelled for part in (*parts, *(p for _, p in others)))
        if unfilled or purged or respelled:
            return {part.batch for _, part in others}
        return {
            holding.reading.batch for part in parts for holding in sharing(context, readings[part.reading], holdings)
        }


def all_new(admission: Admitted, contract: Contract) -> bool:
    """Whether, with no key, records that equal earlier ones are taken for new events."""
    return not contract.key and (admission.overlap or contract.policy.overlap) == "new"


def may_recur(admission: Admitted, contract: Contract) -> bool:
    """Whether an earlier batch's very records are news when a control file gives them a new date or sequence."""
    return contract.mode != "events" or all_new(admission, contract)


def retitled(admission: Admitted, contract: Contract, ours: Reading, theirs: Reading) -> bool:
    """With no key, equal records under another title may be another account's. Someone must say, unless policy has."""
    titles = {ours.measurements.title, theirs.measurements.title} - {None}
    may_be_new = contract.mode == "events" and not contract.key and admission.overlap != "duplicate"
    return len(titles) == 2 and may_be_new and contract.policy.overlap == "hold"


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
