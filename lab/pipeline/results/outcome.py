"""What a caller is told about a batch: its status, its counts, and the checks and problems behind them."""

from dataclasses import dataclass, field

import polars as pl

from lab.pipeline.context import Context
from lab.pipeline.display import Shown
from lab.pipeline.settling import skips
from lab.store import entries as e
from lab.store.state import Batch

PROBLEMS_QUOTED = 3


@dataclass(repr=False)
class Outcome(Shown):
    """`records` is the sum of the six counts after it."""

    batch: str
    file: str
    status: str
    records: int
    accepted: int
    duplicates: int
    invalid: int
    conflicts: int
    withheld: int
    replaced: int
    commit: int
    reasons: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def refused(self) -> bool:
        return self.status not in e.APPLIED


def problems_of(context: Context, batch: Batch) -> pl.LazyFrame:
    """Every problem behind a batch's counts as they stand: first those found in reading it, then in settling it."""
    state, files, part = context.state, context.files, batch.part
    reading = batch.reading(part.reading) if part else batch.judged or next(reversed(batch.readings), None)
    if reading is None or state.batches[batch.id].purged:
        return skips.scan_problems(files, None)
    if part and part.problems:
        settling = skips.scan_problems(files, state.as_redacted(part.problems))
    else:
        settling = skips.scan_problems(files, state.as_redacted(batch.decision.problems if batch.decision else None))
        if part:
            aside = skips.with_outcome(skips.load(files, part.skipped), skips.INVALID, skips.CONFLICT)
            settling = skips.about(settling.collect(), aside).lazy()
    return pl.concat([skips.scan_problems(files, reading.problems), settling])


def in_file_order(problems: pl.LazyFrame) -> pl.LazyFrame:
    return problems.sort("line", "record", maintain_order=True)


def counted(batch: Batch, status: str, counts: e.Counts, commit: int) -> Outcome:
    return Outcome(batch.id, batch.received.file, status, **counts.shown(), commit=commit, reasons=[], notes=[])


def standing(context: Context, batch: Batch) -> Outcome:
    """A batch as it stands."""
    return counted(batch, batch.status, batch.counts or e.Counts(), context.state.head)


def decided(context: Context, decision: e.Decided, commit: int) -> Outcome:
    """The result of an attempt that judged its batch."""
    batch = context.state.batches[decision.batch]
    outcome, checks = counted(batch, decision.status, decision.counts, commit), batch.checks_behind(decision)
    outcome.notes = [check.message for check in checks if check.action == "note"]
    if outcome.refused:
        outcome.reasons = [check.message for action in ("reject", "hold") for check in checks if check.action == action]
    if outcome.refused or decision.counts.set_aside:
        first = in_file_order(problems_of(context, batch)).head(PROBLEMS_QUOTED).collect()
        for row in first.iter_rows(named=True):
            place = f", record {row['record']} (line {row['line']})" if row["record"] else ""
            outcome.reasons.append(f"{batch.received.file}{place}: {row['message']}")
    if decision.counts.set_aside:
        outcome.reasons.append(f"`lab problems {batch.id}` lists the problems.")
    if outcome.refused:
        step = f" Decide with `lab release {batch.id}` or `lab discard`." if outcome.status == "held" else ""
        outcome.reasons.append(f"Nothing from this file was applied.{step}")
    if outcome.refused and batch.to_supersede:
        outcome.notes.append(f"Until it is discarded, it stays the correction of {batch.to_supersede.label}.")
    elif not outcome.refused:
        outcome.notes += [f"It supersedes {old.label}." for old in batch.superseded if not old.copy_of]
    return outcome


def repeated(batch: Batch, ending: str, counts: e.Counts, commit: int) -> Outcome:
    """The result of an attempt at a batch that was applied or purged before."""
    if ending == "purged":
        outcome = counted(batch, "rejected", (batch.counts or e.Counts()).withholding(), commit)
    else:
        outcome = counted(batch, ending, counts, commit)
    if batch.purged:
        said = outcome.reasons if outcome.refused else outcome.notes
        said.append("This batch was purged, so its bytes were not retained again.")
    return outcome


def unreleased(context: Context, batch: Batch) -> Outcome:
    """The answer to a release of a batch that is not held."""
    outcome, state = standing(context, batch), "purged" if batch.purged else batch.status
    if state == "rejected" and batch.decision:
        outcome = decided(context, batch.decision, outcome.commit)
    if outcome.refused:
        outcome.reasons.insert(0, f"Batch {batch.id} is {state}, and only a held batch can be released.")
    return outcome
