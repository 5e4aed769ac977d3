"""What a caller is told about a batch: its status, its counts, and why."""

from dataclasses import dataclass, field

import polars as pl
from msgspec.structs import asdict, replace

from lab.feeds.reading import PROBLEMS
from lab.pipeline import outcomes
from lab.pipeline.context import Context
from lab.pipeline.decide import standing
from lab.pipeline.display import Shown
from lab.pipeline.settle import Settled, Settler
from lab.store import entries as e
from lab.store import segments
from lab.store.findings import Check
from lab.store.state import Batch, State

PROBLEMS_QUOTED = 3


@dataclass(repr=False)
class Outcome(Shown):
    """`records` is the sum of the five counts after it."""

    batch: str
    file: str
    status: str
    records: int
    accepted: int
    duplicates: int
    invalid: int
    conflicts: int
    withheld: int
    commit: int
    reasons: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def refused(self) -> bool:
        return self.status not in ("applied", "duplicate")


def checks_of(state: State, decision: e.Decided | None) -> tuple[Check, ...]:
    if decision is None:
        return ()
    return (*(state.readings[decision.reading].checks if decision.reading else ()), *decision.checks)


def problems_of(context: Context, batch: Batch, state: State | None = None, *, ordered: bool = True) -> pl.LazyFrame:
    """Every problem behind a batch's counts, in file order. `state` is the one that the batch was taken from."""
    decision = batch.decision
    reading = context.state.readings[decision.reading] if decision and decision.reading else None
    reading = reading or next(reversed(batch.readings), None)
    files = [None, None] if batch.purged else [reading.problems if reading else None, context.state.problems(decision)]
    read, judged = (segments.scan(context.files, file) if file else pl.LazyFrame(schema=PROBLEMS) for file in files)
    frames = [read, judged]
    if settled := restated(context, state or context.state, batch):
        failed = settled.skipped.filter(outcome=outcomes.INVALID)["_record"].implode()
        unreferenced = judged.filter(pl.col("record").is_in(failed), rule="references")
        frames = [read, unreferenced, *(rows.lazy().sort("record", "column") for rows in settled.problems)]
    return pl.concat(frames).sort("line", "record", maintain_order=True) if ordered else pl.concat(frames)


def restated(context: Context, state: State, batch: Batch) -> Settled | None:
    """An applied batch against history as it stands, if a withdrawal may have ended a conflict or begun one."""
    feed, decision = state.feeds[batch.received.feed], batch.decision
    admission = feed.admission_of(batch.id)
    if batch.purged or not (admission and decision) or all(n in feed.active for n in range(1, admission.number)):
        return None
    if feed.version().declared.mode != "events" or feed.missing(feed.version()):
        return None
    part = feed.version().filled[admission.number].parts[0]
    if part.reading != decision.reading or not (decision.problems or part.counts != decision.counts):
        return None
    settler = Settler(context, feed.fork(), feed.version().name, state.head)
    return settler.settle(admission, state.readings[part.reading])


def condition(state: State, batch: Batch, version: str | None = None) -> tuple[e.Status, e.Counts | None]:
    """A batch's status and counts as they stand. Withdrawing another batch can turn its duplicates into receipts."""
    feed = state.feeds[batch.received.feed]
    counts = batch.decision.counts if batch.decision else None
    admission = feed.admission_of(batch.id)
    if admission is None or (batch.status in ("held", "rejected") and not standing(feed, batch.id)):
        if counts and batch.status == "withdrawn":
            counts = replace(counts, accepted=0, withheld=counts.withheld + counts.accepted)
        return batch.status, counts
    if counts and admission.repeats:
        counts = replace(counts, duplicates=counts.duplicates + counts.withheld, withheld=0)
    filled = feed.version(version).filled.get(admission.number)
    counts = filled.parts[0].counts if filled else counts
    return "duplicate" if counts and counts.duplicates and not counts.accepted else "applied", counts


def make(batch: Batch, status: str, counts: e.Counts, commit: int) -> Outcome:
    return Outcome(batch.id, batch.received.file, status, counts.records, **asdict(counts), commit=commit)


def with_reasons(context: Context, batch: Batch, outcome: Outcome) -> Outcome:
    checks = checks_of(context.state, batch.decision)
    outcome.notes = [check.message for check in checks if check.action == "note"]
    if outcome.refused:
        outcome.reasons = [check.message for action in ("reject", "hold") for check in checks if check.action == action]
    if outcome.refused or outcome.invalid or outcome.conflicts:
        for row in problems_of(context, batch).head(PROBLEMS_QUOTED).collect().iter_rows(named=True):
            place = f", record {row['record']} (line {row['line']})" if row["record"] else ""
            outcome.reasons.append(f"{batch.received.file}{place}: {row['message']}")
        if outcome.invalid or outcome.conflicts:
            outcome.reasons.append(f"`lab problems {batch.id}` lists every problem.")
    if outcome.refused:
        step = f" Decide with `lab release {batch.id}` or `lab discard`." if outcome.status == "held" else ""
        outcome.reasons.append(f"Nothing from this file was applied.{step}")
    return outcome


def outcome_of(context: Context, started: e.Started, commit: e.Commit) -> Outcome:
    """The result of the attempt that a commit ended."""
    state, last = context.state, commit.entries[-1]
    batch = state.batches[started.batch]
    if isinstance(last, e.Decided):
        return with_reasons(context, batch, make(batch, last.status, last.counts, commit.number))
    assert isinstance(last, e.Ended)
    counts = condition(state, batch, started.version if state.feeds[batch.received.feed].current else None)[1]
    counts = counts or e.Counts()
    if last.outcome == "purged":
        counts = replace(counts, accepted=0, withheld=counts.withheld + counts.accepted)
        outcome = make(batch, "rejected", counts, commit.number)
    else:
        had = receipts_before(state, started, commit.number) if last.outcome == "applied" else counts.accepted
        counts = replace(counts, accepted=counts.accepted - had, duplicates=counts.duplicates + had)
        outcome = make(batch, last.outcome, counts, commit.number)
    if batch.purged:
        said = outcome.reasons if outcome.refused else outcome.notes
        said.append("This batch was purged, so its bytes were not retained again.")
    return outcome


def receipts_before(state: State, started: e.Started, number: int) -> int:
    """How many receipts an attempt's batch had in its version before a commit."""
    counts = (
        entry.parts[0].counts.accepted
        for commit, entry in state.log(e.Filled)
        if commit.number < number and (entry.version, entry.parts[0].batch) == (started.version, started.batch)
    )
    return [0, *counts][-1]


def standing_outcome(context: Context, batch: Batch, *, releasing: bool = False) -> Outcome:
    """A batch as it stands, when a call changed nothing."""
    status, counts = condition(context.state, batch)
    outcome = make(batch, status, counts or e.Counts(), context.state.head)
    if outcome.refused and releasing:
        state = "purged" if batch.purged else status
        outcome = with_reasons(context, batch, outcome) if state == "rejected" else outcome
        outcome.reasons.insert(0, f"Batch {batch.id} is {state}, and only a held batch can be released.")
    return outcome
