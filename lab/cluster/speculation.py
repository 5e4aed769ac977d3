"""Speculation: a worker does ahead of its turn what the decision will need, and the decision takes what fits.

A worker cannot know what will be decided about the batches that are ahead of its own, so it assumes that they will be
applied. The decision checks every assumption, and does the work itself where one has failed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import polars as pl
from msgspec.structs import replace

from lab.feeds.contract import Contract
from lab.pipeline.context import Context
from lab.pipeline.intake.validate import validate
from lab.pipeline.settling import respelling, signs, skips, versions
from lab.pipeline.settling.decide import Case
from lab.pipeline.settling.identity import Holding
from lab.pipeline.settling.modes import settler_for
from lab.pipeline.settling.modes.events import EventSettler
from lab.pipeline.settling.settle import Settled, Settler, all_new
from lab.store import entries as e
from lab.store import segments
from lab.store.findings import Check
from lab.store.state import Feed


class Basis(NamedTuple):
    """The history that a batch was compared with."""

    admissions: int  # how many the feed had had,
    active: int  # and how many of those were in force
    purged: int
    ahead: frozenset[str]  # the readings that were assumed to be applied first
    relied_on: frozenset[str]  # those of them that were the first to hold one of its records

    def holds(self, settler: Settler) -> bool:
        feed, state = settler.feed, settler.context.state
        since = feed.admissions[self.admissions :]
        if len(feed.active) != self.active + len(since) or len(state.purged) != self.purged:
            return False
        whole = set()
        for admission in (each for each in since if not each.repeats):
            part = settler.version.part(admission)
            if part is None or part.reading not in self.ahead:
                return False
            reading = state.readings[part.reading]
            contract, measured = settler.context.contract(reading.contract), reading.measurements
            if all_new(admission, contract) != is_all_new(contract):
                return False
            # A record that failed a reference or a group, or that repeats one under an older spelling, is not held.
            if part.counts.invalid == measured.invalid and not measured.respelled:
                whole.add(reading.id)
        return self.relied_on <= whole


class Speculation(NamedTuple):
    """All that crosses the network: ledger entries and the names of stored files, but no record."""

    reading: e.Reading | None = None
    skipped: str | None = None
    part: e.Part | None = None  # the effect of the records that are not skipped
    basis: Basis | None = None  # None if it has not been compared
    problems: tuple[str | None, ...] = ()
    continues_none: bool = False  # no earlier file is this one cut short


def is_all_new(contract: Contract) -> bool:
    return not contract.key and contract.policy.overlap == "new"


class ReusingInterpreter(versions.Interpreter):
    """Gives the speculated effect if that leaves out exactly the right records."""

    def __init__(self, context: Context, contract: Contract, speculation: Speculation) -> None:
        super().__init__(contract)
        self._files, self.speculation = context.files, speculation

    @cached_property
    def skipped(self) -> pl.DataFrame:
        return skips.load(self._files, self.speculation.skipped)

    def part(
        self, context: Context, reading: e.Reading, skipped: pl.DataFrame, counts: e.Counts, attempt: str
    ) -> e.Part:
        ready = self.speculation.part
        if ready and ready.reading == reading.id and skipped.equals(self.skipped):
            return replace(ready, counts=counts, attempt=attempt)
        return super().part(context, reading, skipped, counts, attempt)


class ReusingSettler(EventSettler):
    """Gives the speculated outcomes if the history that they assumed has come about."""

    def __init__(self, context: Context, feed: Feed, version: str, interpreter: ReusingInterpreter) -> None:
        super().__init__(context, feed, version, interpreter)
        self._done, self._reusing = interpreter.speculation, interpreter

    def settle(self, admission: e.Admitted, reading: e.Reading, unreferenced: pl.DataFrame | None = None) -> Settled:
        if not self._fits(admission, reading):
            return super().settle(admission, reading, unreferenced)
        problems = [segments.read(self.context.files, file) for file in self._done.problems if file]
        return Settled(reading, self._reusing.skipped, problems)

    def continuation(self, admission: e.Admitted, settled: Settled) -> list[Check]:
        if self._done.continues_none and self._fits(admission, settled.reading):
            return []
        return super().continuation(admission, settled)

    def _fits(self, admission: e.Admitted, reading: e.Reading) -> bool:
        basis = self._done.basis
        is_ordinary = not (admission.corrects or admission.repeats or admission.unreferenced)
        return is_ordinary and reading == self._done.reading and basis is not None and basis.holds(self)


@dataclass
class SpeculatedCase(Case):
    interpreter: ReusingInterpreter

    def settler(self, feed: Feed) -> Settler:
        if self.interpreter.speculation.basis is None:
            return super().settler(feed)
        return ReusingSettler(self.context, feed, self.started.version, self.interpreter)


class SpeculativeSettler(EventSettler):
    """Compares a batch with history, and then with each reading that is ahead of it.

    Those have not been settled, so a record may be in several. The first that has it is the one that will hold it.
    With no key, history comes to hold a row as often as any one file has it, so the same rule serves.
    """

    def __init__(self, context: Context, feed: Feed, version: str, ahead: Sequence[e.Reading]) -> None:
        super().__init__(context, feed, version)
        self._ahead = ahead
        self.relied_on: set[str] = set()

    def known(
        self, admission: e.Admitted, reading: e.Reading, contract: Contract
    ) -> tuple[list[pl.DataFrame], list[pl.DataFrame]]:
        marks, problems = super().known(admission, reading, contract)
        for theirs in self._ahead:
            holding = Holding(self.context, theirs, theirs.repeats)
            found, changed = respelling.known(self.context, reading, contract, [holding])
            if found and (first := skips.merged(found).join(skips.merged(marks), on="_record", how="anti")).height:
                self.relied_on.add(theirs.id)
                marks, problems = [*marks, first], [*problems, *(skips.about(rows, first) for rows in changed)]
        return marks, problems


def read(context: Context, started: e.Started) -> Speculation:
    """Parse and validate a delivery, and total it as though no other batch had any of its records."""
    contract, batch = context.contract(started.contract), context.state.batches[started.batch]
    if batch.purged or batch.done:
        return Speculation()
    interpreter = versions.Interpreter(contract)
    reading = validate(context, batch, contract, interpreter.total_early)
    if contract.transform:  # a user's code sees no record before it is accepted
        return Speculation(reading)
    part = interpreter.part(context, reading, skips.load(context.files, reading.repeats), e.Counts(), started.attempt)
    return Speculation(reading, part.skipped, part)


def compare(
    context: Context, started: e.Started, own: Speculation | None, earlier: Sequence[Speculation | None]
) -> Speculation | None:
    """Settle a delivery that has been read, as it will be once the earlier ones are applied."""
    state, files = context.state, context.files
    contract, batch = context.contract(started.contract), state.batches[started.batch]
    if own is None or (reading := own.reading) is None or contract.mode != "events" or batch.admission:
        return own
    feed = batch.feed.fork()
    if feed.current is None:
        feed.apply(versions.declare(context, contract, started.version))
        feed.apply(e.Promoted(feed=feed.name, version=started.version))
    readings = (each.reading for each in earlier if each and each.reading and each.reading.batch != batch.id)
    ahead = [each for each in readings if not all(attempt.outcome for attempt in state.batches[each.batch].attempts)]
    basis = Basis(
        len(feed.admissions), len(feed.active), len(state.purged), frozenset(r.id for r in ahead), frozenset()
    )

    settler = SpeculativeSettler(context, feed, started.version, ahead)
    admission = e.Admitted(feed=feed.name, number=len(feed.admissions) + 1, batch=batch.id, reading=reading.id)
    settled = settler.settle(admission, reading)
    counts, part = settled.counts, own.part
    if part:
        part = ReusingInterpreter(context, contract, own).part(
            context, reading, settled.skipped, counts, started.attempt
        )
    return Speculation(
        reading,
        part.skipped if part else segments.write_any(files, [settled.skipped]),
        part,
        basis._replace(relied_on=frozenset(settler.relied_on)),
        tuple(segments.write_any(files, [rows]) for rows in settled.problems),
        continues_none=not signs.cut_short(settler, admission, settled, batch.feed.batches),
    )


def replay(context: Context, started: e.Started) -> Speculation:
    contract, batch = context.contract(started.contract), context.state.batches[started.batch]
    if batch.admission is None or batch.purged:
        return Speculation()
    reading = settler_for(context, batch.feed.fork(), started.version).reading(batch.admission, afresh=True)
    if batch.part is None:
        return Speculation(reading)
    # A new version nearly always leaves out the records that the current one does.
    skipped = skips.load(context.files, batch.part.skipped)
    part = versions.Interpreter(contract).part(context, reading, skipped, e.Counts(), "")
    return Speculation(reading, part.skipped, part)
