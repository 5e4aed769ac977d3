"""The decision on a batch and its effect, as the entries of one commit.

Everything here runs again if another writer changed the feed, or a feed that it refers to, before that commit.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import polars as pl
from msgspec.structs import replace

from lab.errors import Overtaken
from lab.feeds.contract import Contract
from lab.feeds.control import compare
from lab.pipeline.context import Context
from lab.pipeline.settling import policy, skips, versions
from lab.pipeline.settling.correct import Correction
from lab.pipeline.settling.modes import settler_for
from lab.pipeline.settling.replay import bring
from lab.pipeline.settling.settle import Settled, Settler
from lab.pipeline.settling.withdraw import Authority
from lab.store import entries as e
from lab.store import segments
from lab.store.findings import Check
from lab.store.state import Batch, Feed, State, applied_status


@dataclass
class Case:
    """One attempt at one batch."""

    context: Context
    started: e.Started
    contract: Contract
    interpreter: versions.Interpreter
    reading: e.Reading | None = None
    follows_current: bool = True  # False if the caller named an output version
    authority: Authority | None = None
    waived: frozenset[str] = frozenset()  # by a release: the rules that held the batch
    overlap: e.Overlap | None = None  # chosen by a release
    applied_elsewhere: bool = False  # by the store that a value pack came from, so no check refuses it here
    left_out: Collection[int] = ()  # records that that store set aside, for reasons from outside the feed
    repeated: e.Counts = field(default_factory=e.Counts)  # filled in if the batch turns out to be applied already

    @property
    def batch(self) -> Batch:
        return self.context.state.batches[self.started.batch]

    def watch(self, state: State) -> object:
        names = [self.contract.name, *policy.referenced_feeds(self.contract)]
        return [state.feeds[name].changed if name in state.feeds else 0 for name in names]

    def decide(self, _: State) -> Sequence[e.AnyEntry]:
        started, batch, feed = self.started, self.batch, self.batch.feed.fork()
        if self.follows_current and feed.current not in (None, started.version):
            raise Overtaken("another output version became current; run the call again")
        if self.authority:
            self.authority.require_undecided(batch)
        if batch.done:
            return self._repeat(feed)
        if batch.purged:
            return [e.Ended(attempt=started.attempt, outcome="purged")]
        if self.reading is None:
            raise Overtaken("the batch was withdrawn meanwhile; run the call again")

        first_version: list[e.AnyEntry] = []
        if feed.current is None:
            first_version += [versions.declare(self.context, self.contract, started.version)]
            first_version += [e.Promoted(feed=feed.name, version=started.version)]
            for entry in first_version:
                feed.apply(entry)
        versions.target(self.context, feed, self.contract, started.version)
        effect, decision = self._judge(feed, self.reading)
        return [*first_version, *effect, decision] if effect else [decision]

    def settler(self, feed: Feed) -> Settler:
        return settler_for(self.context, feed, self.started.version, self.interpreter)

    def _repeat(self, feed: Feed) -> list[e.AnyEntry]:
        """A batch that is already applied changes nothing, unless the version that it is sent to still lacks it."""
        started, admission = self.started, self.batch.admission
        assert admission
        settler = self.settler(feed)
        before = settler.version.part(admission)
        counts = before.counts if before else self.batch.counts or e.Counts()
        if settler.version.has(admission) or self.batch.purged:
            self.repeated = counts.repeating(counts.accepted)
            return [e.Ended(attempt=started.attempt, outcome="duplicate")]
        filled = bring(settler, admission, started.attempt)
        self.repeated = filled[0].own.counts.repeating(before.counts.accepted if before else 0)
        return [*filled, e.Ended(attempt=started.attempt, outcome="applied")]

    def _judge(self, feed: Feed, reading: e.Reading) -> tuple[list[e.AnyEntry], e.Decided]:
        """The entries that apply the batch, or none if a check refuses it; and the decision."""
        context, contract, attempt = self.context, self.contract, self.started.attempt
        unreferenced = policy.unreferenced(context, reading, contract)
        correction = Correction(context, self.batch)
        admission = self._admission(feed, reading, unreferenced, corrects=bool(correction))
        if correction:
            correction.make_room(feed, admission, self.authority.actor if self.authority else None)

        settler = self.settler(feed)
        if original := settler.copy_of(admission, reading):
            admission = replace(admission, repeats=original.number)
        admission = settler.admit(admission, [old.admission for old in correction.applied if old.admission])
        settled = settler.settle(admission, reading, unreferenced)
        counts = settled.counts.repeating(settled.counts.accepted) if original else settled.counts
        if not admission.overlap and 0 < counts.duplicates == correction.handed_over:
            admission = replace(admission, overlap="duplicate")  # it repeats only what it supersedes

        checks = [*self._checks(settler, admission, settled), *correction.checks(settler, admission, reading)]
        refusal = self._refusal(reading, checks, applied_before=bool(original or self.batch.stands))
        problems = settled.problems
        if not (refusal or original):  # the references of repeats matter if the batch ever takes those over
            problems = [unreferenced, *(rows.filter(pl.col("rule") != "references") for rows in problems)]
        decision = e.Decided(
            feed=feed.name,
            batch=self.batch.id,
            attempt=attempt,
            status=refusal or applied_status(counts, corrects=admission.corrects),
            counts=self._withheld(settled) if refusal else counts,
            reading=reading.id,
            checks=tuple(checks),
            problems=skips.write_problems(context.files, problems),
            actor=self.authority.actor if self.authority else None,
            reason=self.authority.reason if self.authority else None,
        )
        if refusal:
            return [], decision
        admission = replace(admission, set_aside=counts.set_aside)
        if original:
            return [*correction.entries, admission], decision
        feed.apply(admission)
        own = settler.fill(admission, settled, attempt)
        return [*correction.entries, admission, own, *settler.retire(admission, settled)], decision

    def _admission(self, feed: Feed, reading: e.Reading, unreferenced: pl.DataFrame, *, corrects: bool) -> e.Admitted:
        context, contract, batch = self.context, self.contract, self.batch
        chosen_before = batch.admission.overlap if batch.admission else None
        choice = self.overlap or chosen_before or contract.policy.overlap
        failed = skips.merged([skips.of_problems(unreferenced, skips.INVALID)]) if unreferenced.height else unreferenced
        if self.left_out:
            failed = skips.marked(pl.DataFrame({"_record": sorted(self.left_out)}), skips.UNUSED)
        return e.Admitted(
            feed=feed.name,
            number=len(feed.admissions) + 1,
            batch=batch.id,
            reading=reading.id,
            overlap=None if choice == "hold" else choice,
            unreferenced=segments.write_any(context.files, [failed]),
            corrects=corrects,
            keep=contract.policy.on_failure == "keep",
            effective=policy.latest_day(context, reading, contract) or batch.control.business_date,
        )

    def _checks(self, settler: Settler, admission: e.Admitted, settled: Settled) -> list[Check]:
        state, contract, batch = self.context.state, self.contract, self.batch
        checks = [policy.tolerance(contract, settled.counts)]
        if batch.retired:
            message = "This batch was withdrawn or discarded before; only a release applies it again."
            checks.append(Check("retired", "hold", message))
        if batch.received.control:
            checks += compare(batch.control, settled.reading.measurements, batch.received.artifact)
        order = list(policy.order(state, settler.feed, admission, contract))
        if admission.repeats:
            original = settler.feed.admissions[admission.repeats - 1].batch
            checks += [check for check in order if not check.rule.endswith("_reused")]
            return [*checks, Check("content", "note", f"These are the records of batch {original}.", original)]
        checks += [*order, *policy.drift(state, settler.feed, settled.reading, contract)]
        has_waited = batch.decision is None or any(check.rule == "overtaken" for check in batch.checks)
        if has_waited and self.started.operation != "ingest":
            replaced = filter(None, [*settled.retires, settler.feed.published()])
            checks += policy.overtaken(batch, admission, replaced, contract)
        return settler.checks(admission, settled, checks, self.waived)

    def _refusal(self, reading: e.Reading, checks: list[Check], *, applied_before: bool) -> e.Status | None:
        if self.applied_elsewhere:
            return None
        if any(check.action == "reject" for check in (*reading.checks, *checks)):
            return "rejected"
        # Holds on the content itself were answered when the same content was applied.
        open_checks = checks if applied_before else [*reading.checks, *checks]
        holds = {check.rule for check in open_checks if check.action == "hold"}
        return "held" if holds - self.waived else None

    def _withheld(self, settled: Settled) -> e.Counts:
        """With no key, only applying a batch decides which of its records are repeats."""
        counts = settled.counts.withholding()
        if self.contract.mode == "events" and not self.contract.key:
            return replace(counts, duplicates=0, withheld=counts.withheld + counts.duplicates)
        return counts
