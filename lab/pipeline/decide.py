"""The decision on a batch and its effect, as the entries of one commit.

Everything here runs again if another writer changed the feed, or a feed that it refers to, before that commit.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl
from msgspec.structs import replace

from lab.errors import Refused
from lab.feeds.contract import Contract
from lab.feeds.control import compare
from lab.pipeline import conditions, outcomes, policy, versions
from lab.pipeline.context import Context
from lab.pipeline.replay import bring
from lab.pipeline.settle import Settled, Settler
from lab.pipeline.withdraw import withdrawal
from lab.store import entries as e
from lab.store import segments
from lab.store.findings import Check
from lab.store.ledger import Overtaken
from lab.store.state import Feed, State


@dataclass(frozen=True)
class Authority:
    """Who asked for an attempt and why. A release also waives the holds that its actor was shown."""

    actor: str | None = None
    reason: str | None = None
    waived: frozenset[str] = frozenset()
    overlap: e.Overlap | None = None


def standing(feed: Feed, batch: str) -> e.Admitted | None:
    """The admission that makes another delivery of this batch a mere repeat."""
    admission = feed.admission_of(batch)
    if admission is None or not (admission.publication or admission.repeats):
        return admission
    published = feed.published()
    return admission if published and published.number in (admission.number, admission.repeats) else None


def require_supersedable(state: State, feed: str, old: str) -> None:
    batch = state.batch(old)
    if batch.received.feed != feed:
        raise Refused(f"batch {old} belongs to {batch.received.feed}, not {feed}. Nothing was changed.")
    if not state.feeds[feed].admission_of(old):
        raise Refused(
            f"batch {old} is {batch.status}, so there is nothing to supersede. Nothing was applied. "
            "Ingest the file without --supersedes, or name the batch that now stands."
        )


@dataclass
class Case:
    """One attempt at one batch."""

    context: Context
    started: e.Started
    contract: Contract
    interpreter: versions.Interpreter
    reading: e.Reading | None
    authority: Authority
    follows_current: bool
    since: int

    def watch(self, state: State) -> object:
        names = [self.contract.name, *conditions.referenced_feeds(self.contract)]
        return [state.feeds[name].changed if name in state.feeds else 0 for name in names]

    def decide(self, state: State) -> Sequence[e.AnyEntry]:
        started, feed = self.started, state.feeds[self.contract.name].fork()
        if self.follows_current and feed.current not in (None, started.version):
            raise Overtaken("another output version became current; run the call again")
        if admission := standing(feed, started.batch):
            return self._repeat(feed, admission)
        if state.batches[started.batch].purged:
            return [e.Ended(attempt=started.attempt, outcome="purged")]
        if self.reading is None:
            raise Overtaken("the batch was withdrawn meanwhile; run the call again")

        entries: list[e.AnyEntry] = []
        if feed.current is None:
            entries += [versions.declare(self.context, self.contract, started.version)]
            entries += [e.Promoted(feed=feed.name, version=started.version)]
            for entry in entries:
                feed.apply(entry)
        versions.target(self.context, feed, self.contract, started.version)
        if started.supersedes:
            require_supersedable(state, feed.name, started.supersedes)
            entries += self._supersede(feed, started.supersedes)
        return self._judge(state, feed, self.reading, entries)

    def _supersede(self, feed: Feed, old: str) -> list[e.AnyEntry]:
        reason = f"superseded by {self.started.batch}"
        entry = e.Withdrawn(feed=feed.name, batch=old, actor=self.authority.actor, reason=reason)
        return withdrawal(self.context, feed, entry, self.since)

    def _repeat(self, feed: Feed, admission: e.Admitted) -> list[e.AnyEntry]:
        started, entries = self.started, []
        if started.supersedes and started.supersedes != started.batch and feed.admission_of(started.supersedes):
            entries += self._supersede(feed, started.supersedes)
            admission = feed.admission_of(started.batch) or admission
        settler = Settler(self.context, feed, started.version, self.since, self.interpreter)
        if not settler.version.has(admission) and started.batch not in self.context.state.purged:
            entries += bring(settler, admission, started.attempt)
        return [*entries, e.Ended(attempt=started.attempt, outcome="applied" if entries else "duplicate")]

    def _judge(self, state: State, feed: Feed, reading: e.Reading, entries: list[e.AnyEntry]) -> list[e.AnyEntry]:
        context, contract, started = self.context, self.contract, self.started
        batch, files = state.batches[started.batch], self.context.files
        choice = self.authority.overlap or contract.policy.overlap
        unreferenced = conditions.unreferenced(context, reading, contract)
        marks = (outcomes.marked(rows.select(_record="record"), outcomes.INVALID) for rows in unreferenced)
        admission = e.Admitted(
            feed=feed.name,
            number=len(feed.admissions) + 1,
            batch=batch.id,
            reading=reading.id,
            overlap=None if choice == "hold" else choice,
            unreferenced=segments.write_any(files, [outcomes.merged(marks)]),
            keep=contract.mode == "replace" and contract.policy.on_failure == "keep",
            effective=policy.effective_date(context, batch, reading, contract),
        )
        settler = Settler(context, feed, started.version, self.since, self.interpreter)
        settled = settler.settle(admission, reading)
        for rows in unreferenced:
            failed = settled.skipped.filter(outcome=outcomes.INVALID).select(record="_record")
            settled.problems.append(rows.join(failed, on="record", how="semi"))
        published = feed.published()
        if published and not admission.unreferenced and policy.content(settler, published, reading):
            admission, settled.copy_of = replace(admission, repeats=published.number), published.batch
        counts = settled.counts
        if admission.repeats:
            counts = replace(counts, accepted=0, duplicates=counts.duplicates + counts.accepted)

        checks = self._checks(settler, admission, settled, undecided=choice == "hold")
        checks += policy.heirs(state, entries, started.version) if contract.mode == "events" else ()
        # Holds on the content itself were answered when the same content was applied.
        own = [check for check in reading.checks if check.action == "reject" or not settled.copy_of]
        actions = {check.action for check in own + checks if check.action == "reject" or not self._waives(check)}
        problems = [rows.sort("record", "column") for rows in settled.problems]
        decision = e.Decided(
            feed=feed.name,
            batch=batch.id,
            attempt=started.attempt,
            status="applied" if counts.accepted or not counts.duplicates or started.supersedes else "duplicate",
            counts=counts,
            reading=reading.id,
            checks=tuple(checks),
            problems=segments.write_any(files, [pl.concat(problems)] if problems else []),
            actor=self.authority.actor,
            reason=self.authority.reason,
        )
        if actions & {"reject", "hold"}:
            known = 0 if contract.mode == "events" and not contract.key else settled.counts.duplicates
            counts = replace(counts, accepted=0, duplicates=known, withheld=counts.accepted + counts.duplicates - known)
            return [replace(decision, status="rejected" if "reject" in actions else "held", counts=counts)]

        admission = replace(admission, set_aside=counts.invalid + counts.conflicts)
        if admission.repeats:
            return [*entries, admission, decision]
        if contract.mode == "replace":
            admission = replace(admission, publication=feed.next_publication())
        return [*entries, admission, settler.fill(admission, settled, started.attempt), decision]

    def _waives(self, check: Check) -> bool:
        return check.rule in self.authority.waived and check.rule != "overlap"

    def _checks(self, settler: Settler, admission: e.Admitted, settled: Settled, *, undecided: bool) -> list[Check]:
        state, contract = self.context.state, self.contract
        batch = state.batches[admission.batch]
        checks = [policy.tolerance(contract, settled.counts), *policy.retired(batch)]
        if control := batch.received.control:
            checks += compare(control, settled.reading.measurements, batch.received.artifact)
        order = policy.order(state, settler.feed, admission, contract, corrects=bool(self.started.supersedes))
        checks += [check for check in order if not (settled.copy_of and check.rule.endswith("_reused"))]
        if settled.copy_of:
            checks.append(Check("content", "note", f"These are the records of batch {settled.copy_of}."))
        elif contract.mode == "replace":
            # A correction is measured against what readers see now, which is the batch that it supersedes.
            seen = state.feeds[contract.name] if self.started.supersedes else settler.feed
            checks += policy.replacement(
                Settler(self.context, seen, settler.version.name, self.since), admission, settled
            )
            if kept := sum(rows.height for _, rows in settled.carried):
                checks.append(Check("on_failure", "note", f"{kept:,} keys keep their previous values.", str(kept)))
        elif not contract.key and undecided:
            checks.append(policy.overlap(settled.counts))
        return checks
