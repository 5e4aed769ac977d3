"""Checks on a batch that depend on what the feed already holds."""

from collections.abc import Iterator, Sequence
from datetime import date, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import polars as pl

from lab.feeds.contract import Contract
from lab.pipeline import conditions
from lab.pipeline.context import Context
from lab.pipeline.settle import Settled, Settler
from lab.store.entries import Admitted, AnyEntry, Counts, Filled, Reading
from lab.store.findings import Action, Check, Control, verdict
from lab.store.state import Batch, Feed, State


def allowance(contract: Contract, records: int) -> int:
    """How many invalid and conflicting records may be set aside."""
    policy = contract.policy
    if isinstance(policy.max_invalid, str):
        return int(Decimal(policy.max_invalid.rstrip("% ")) * records / 100)
    if contract.mode == "replace" and policy.on_failure != "reject" and not policy.max_invalid:
        return records
    return policy.max_invalid


def tolerance(contract: Contract, counts: Counts) -> Check:
    bad, allowed = counts.invalid + counts.conflicts, allowance(contract, counts.records)
    kinds = ((counts.invalid, "invalid"), (counts.conflicts, "conflicting"))
    summary = f"{' and '.join(f'{n:,} {kind}' for n, kind in kinds if n)} of {counts.records:,} records"
    if bad <= allowed:
        return verdict("max_invalid", bad == 0, f"{summary} set aside.", bad, f"at most {allowed}", "note")
    message = f"{summary}, and max_invalid allows {allowed:,}."
    return verdict("max_invalid", False, message, bad, f"at most {allowed}", contract.policy.on_breach)


def overlap(counts: Counts) -> Check:
    message = (
        f"{counts.duplicates:,} of {counts.records:,} records equal applied ones, and with no key they may be repeats "
        "or new. Choose with `lab release --overlap duplicate|new`, or set overlap under [policy]."
    )
    return verdict("overlap", counts.duplicates == 0, message, counts.duplicates, 0)


def retired(batch: Batch) -> Iterator[Check]:
    if batch.retired:
        yield Check("retired", "hold", "This batch was withdrawn or discarded before; only a release applies it again.")


def heirs(state: State, entries: Sequence[AnyEntry], version: str) -> Iterator[Check]:
    """The batches that a correction's withdrawal hands records to, so that those records still count."""
    for filled in (entry for entry in entries if isinstance(entry, Filled) and entry.version == version):
        heir, had = filled.parts[0], state.feeds[filled.feed].versions[version].filled[filled.admission].parts[0]
        if (gained := heir.counts.accepted - had.counts.accepted) > 0:
            message = (
                f"{state.batches[heir.batch].received.file} also delivered {gained:,} of the superseded records, and "
                f"keeps them in force. If it is wrong too, run `lab withdraw {heir.batch}`."
            )
            yield Check("superseded", "note", message, str(gained))


def effective_date(context: Context, batch: Batch, reading: Reading, contract: Contract) -> date | None:
    """The day that a delivery speaks for: its records' latest if the calendar names a column, else as stated."""
    column = contract.calendar.effective if contract.calendar else None
    if column and reading.segments:
        latest = conditions.columns_of(context, reading, [column])[column].max()
        if isinstance(latest, datetime):
            return latest.astimezone(ZoneInfo(contract.timezone)).date()
        if isinstance(latest, date):
            return latest
    return batch.received.control.business_date if batch.received.control else None


def order(state: State, feed: Feed, admission: Admitted, contract: Contract, *, corrects: bool) -> Iterator[Check]:
    """Sequence gaps, reused numbers and identifiers, and a batch that comes after a later one."""
    control = state.batches[admission.batch].received.control or Control()
    late = contract.policy.late or ("hold" if contract.mode == "replace" else "apply")
    when_late: Action = "note" if late == "apply" else late
    if admission.effective and (dates := [a.effective for a in feed.active.values() if a.effective]):
        message = f"This batch is effective {admission.effective}, and one for {max(dates)} is applied (late = {late})."
        in_order = admission.effective >= max(dates)
        yield verdict("late", in_order, message, admission.effective, f"{max(dates)} or later", when_late)
    if control.sequence is None and control.supplier_id is None:
        return
    stated = {a.number: state.batches[a.batch].received.control or Control() for a in feed.admissions}
    standing = {a.batch: stated[n] for n, a in feed.active.items() if a.batch != admission.batch}
    for name, value in (("sequence", control.sequence), ("supplier_id", control.supplier_id)):
        if value is not None:
            user = next((batch for batch, other in standing.items() if getattr(other, name) == value), None)
            message = f"Batch {user} has the same {name} and other content. If this corrects it, use --supersedes."
            yield verdict(f"{name}_reused", user is None, message, value, "unused")
    numbers = [other.sequence for other in stated.values() if other.sequence is not None]
    if control.sequence is not None and numbers:
        number, last = control.sequence, max(numbers)
        message = f"This is sequence {number} and the last applied is {last}, so there is a gap."
        yield verdict("sequence", number <= last + 1, message, number, last + 1)
        newest = max((other.sequence or 0 for other in standing.values()), default=0)
        if number < newest and not (corrects and contract.mode == "events"):
            message = f"This is sequence {number}, and {newest} is already applied (late = {late})."
            yield verdict("late_sequence", False, message, number, f"above {newest}", when_late)


def replacement(settler: Settler, admission: Admitted, settled: Settled) -> Iterator[Check]:
    """A replacement must not quietly go back in time, or lose much of what is published."""
    feed, state, key = settler.feed, settler.context.state, settler.contract.key
    if same := [a.publication for a in feed.admissions if a.publication and content(settler, a, settled.reading)]:
        message = f"These records are those of publication {same[-1]}, not the latest. A release publishes them again."
        yield Check("earlier_publication", "hold", message, str(same[-1]))
    if (published := feed.published()) is None:
        return
    filled = settler.version.filled.get(published.number)
    if key and filled and not any(part.batch in state.purged for part in filled.parts):
        before = pl.concat(held.select(key) for _, held in settler.previous(admission.number))
        after = [settler.receipts(settled.reading, settled.skipped), *(kept for _, kept in settled.carried)]
        had, dropped = before.height, before.join(pl.concat(after), on=key, how="anti").height
    else:
        rows = state.readings[published.reading].measurements.records
        had = sum(part.counts.accepted for part in filled.parts) if filled else rows
        dropped = max(0, had - settled.counts.accepted)
    message = f"This would drop {dropped:,} of {had:,} published {'keys' if key else 'rows'}, which is over a tenth."
    yield verdict("shrinkage", dropped * 10 <= had, message, dropped, f"at most {had // 10}")


def content(settler: Settler, admission: Admitted, reading: Reading) -> bool:
    """Whether an admission has exactly a reading's records."""
    filled = settler.version.filled.get(admission.number)
    theirs = settler.context.state.readings[filled.parts[0].reading if filled else admission.reading]
    same_failures = theirs.measurements.invalid == reading.measurements.invalid
    if admission.keep:  # which records failed decides which values are kept
        same_failures = theirs.invalid == reading.invalid
    return reading.content is not None and theirs.content == reading.content and same_failures
