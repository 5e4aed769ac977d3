"""Checks on a batch that depend on what the feed already holds."""

from collections.abc import Iterable, Iterator
from datetime import date
from decimal import Decimal
from itertools import takewhile

import polars as pl

from lab import zones
from lab.errors import ContractError, LabError
from lab.feeds.contract import Contract
from lab.feeds.reading import PROBLEMS
from lab.feeds.rules import is_delete
from lab.feeds.values.times import ORDERS
from lab.pipeline.context import Context
from lab.pipeline.results.view import View
from lab.pipeline.settling import skips
from lab.pipeline.settling.identity import columns_of
from lab.store.entries import Admitted, Counts, Reading
from lab.store.findings import Action, Check, Measurements, verdict
from lab.store.state import Batch, Feed, State
from lab.wording import counted


def allowance(contract: Contract, records: int) -> int:
    """How many invalid and conflicting records may be set aside."""
    policy = contract.policy
    if isinstance(policy.max_invalid, str):
        return int(Decimal(policy.max_invalid.rstrip("% ")) * records / 100)
    if policy.on_failure != "reject" and not policy.max_invalid:
        return records
    return policy.max_invalid


def tolerance(contract: Contract, counts: Counts) -> Check:
    bad, allowed = counts.set_aside, allowance(contract, counts.records)
    kinds = ((counts.invalid, "invalid"), (counts.conflicts, "conflicting"))
    summary = f"{' and '.join(f'{n:,} {kind}' for n, kind in kinds if n)} of {counted(counts.records, 'record')}"
    if bad <= allowed:
        return verdict("max_invalid", bad == 0, f"{summary} set aside.", bad, f"at most {allowed}", "note")
    message = f"{summary}, and max_invalid allows {allowed:,}."
    return verdict("max_invalid", False, message, bad, f"at most {allowed}", contract.policy.on_breach)


def referenced_feeds(contract: Contract) -> list[str]:
    return [column.references.feed for column in contract.columns.values() if column.references]


def deleting(contract: Contract) -> list[str]:
    """The column that marks a delete, if there is one."""
    return [contract.changes.delete.column] if contract.changes.delete else []


def unreferenced(context: Context, reading: Reading, contract: Contract) -> pl.DataFrame:
    """Problems of the records whose reference fails in the state as last read."""
    found = [PROBLEMS.to_frame()]
    for name, column in contract.columns.items():
        if not (reference := column.references) or not reading.segments:
            continue
        ours = columns_of(context, reading, [name, *deleting(contract)]).filter(~is_delete(contract)).drop_nulls(name)
        try:
            view = View.of(context, context.state, reference.feed)
            theirs = view.records(reference.where)[reference.column].cast(ours.schema[name])
        except (LabError, pl.exceptions.PolarsError) as error:
            if isinstance(error, LabError) and error.facts.get("file"):
                raise
            raise ContractError(f"{name} refers to {reference.feed}.{reference.column}, but {error}") from error
        wanted = " and ".join(f"{key} {value}" for key, value in reference.where.items())
        where = f"is not a current {reference.column} of {reference.feed}" + (f" with {wanted}." if wanted else ".")
        if view.purged:
            where += f" Records of {reference.feed} were purged, and cannot be referred to."
        message = pl.format("{} {} {}", pl.lit(name), skips.shown(name), pl.lit(where))
        failed = ours.filter(~pl.col(name).is_in(theirs.drop_nulls().implode()))
        found.append(skips.problems(failed, name, "references", message))
    return pl.concat(found)


def overlap(counts: Counts) -> Check:
    message = (
        f"{counts.duplicates:,} of {counted(counts.records, 'record')} equal applied ones, and with no key they may be "
        "repeats or new. If this file corrects an earlier one, ingest it with --supersedes BATCH. If not, choose with "
        "`lab release --overlap duplicate|new`, or set overlap under [policy]."
    )
    return verdict("overlap", counts.duplicates == 0, message, counts.duplicates, 0)


def days_in(context: Context, reading: Reading, contract: Contract) -> list[date]:
    """The distinct days in the column that the calendar names."""
    column = contract.calendar.effective if contract.calendar else None
    if column is None or column not in context.contract(reading.contract).columns:
        return []
    values = columns_of(context, reading, [column])[column].drop_nulls()
    if values.dtype == pl.Datetime:
        values = zones.to_local(values, contract.timezone).dt.date()
    return values.unique().to_list() if values.dtype == pl.Date else []


def latest_day(context: Context, reading: Reading, contract: Contract) -> date | None:
    return max(days_in(context, reading, contract), default=None)


def order(state: State, feed: Feed, admission: Admitted, contract: Contract) -> Iterator[Check]:
    """Sequence gaps, reused numbers and identifiers, and a batch that comes after a later one."""
    control = state.batches[admission.batch].control
    # Where the order of batches decides what stands, a late one would bring old values back.
    stated_late = control.business_date == admission.effective or control.sequence is not None
    last_stands = contract.mode == "replace" or (
        contract.mode == "changes" and not contract.changes.order and stated_late
    )
    late = contract.policy.late or ("hold" if last_stands else "apply")
    when_late: Action = "note" if late == "apply" else late
    dates = [a.effective for a in feed.active.values() if a.effective and a.place < admission.place]
    if admission.effective and dates and not contract.window:
        message = f"This batch is effective {admission.effective}, and one for {max(dates)} is applied (late = {late})."
        in_order = admission.effective >= max(dates)
        yield verdict("late", in_order, message, admission.effective, f"{max(dates)} or later", when_late)
    if control.sequence is None and control.supplier_id is None:
        return
    stated = {a.number: state.batches[a.batch].control for a in feed.admissions}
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
        if number < newest and not (admission.corrects and contract.mode != "replace"):
            message = f"This is sequence {number}, and {newest} is already applied (late = {late})."
            yield verdict("late_sequence", False, message, number, f"above {newest}", when_late)


def overtaken(batch: Batch, admission: Admitted, replaced: Iterable[Admitted], contract: Contract) -> Iterator[Check]:
    """A batch that has waited for a worker would replace one that came after it, and nothing states their order."""
    if admission.corrects or contract.changes.order or batch.control.sequence is not None:
        return
    tied = {other.batch for other in replaced if other.effective == admission.effective}
    since = takewhile(lambda other: other is not batch, reversed(batch.feed.batches))
    if newer := next((other for other in since if other.id in tied), None):
        late = contract.policy.late or "hold"
        message = f"This batch was received before {newer.label}, and would replace its records (late = {late})."
        yield Check("overtaken", "note" if late == "apply" else late, message, newer.id)


def drift(state: State, feed: Feed, reading: Reading, contract: Contract) -> Iterator[Check]:
    """A file should be written as the feed's last ones were, where its contract leaves that open."""
    if currency := reading.measurements.currency:
        signs = ((batch, last.currency) for batch, last in _earlier(state, feed) if last.currency)
        batch, before = next(signs, ("", currency))
        message = (
            f"the currency sign or code in {contract.summed()} is not that of batch {batch}, and totals would add "
            "the two. Deliver each currency to a feed of its own; if it is only written another way, release this batch"
        )
        if before != currency:
            yield Check("currency", "hold", message, "another currency", f"that of batch {batch}")
    if opening := reading.measurements.opening:
        openings = {last.opening for _, last in _earlier(state, feed)}
        if openings and opening not in openings:
            message = (
                "the running balance starts from nothing again, so the oldest amount may be what earlier batches add "
                "up to. If it is an opening balance, name its row in skip_rows under [file], and mend earlier batches "
                "with `lab replay --reread`; if it is a payment, release this batch; if every file counts from zero, "
                "take `balance` out of the contract"
            )
            yield Check("opening", "hold", message, "a new start", "a balance carried on")
    for name, column in reading.measurements.columns.items():
        if column.absent and name not in contract.policy.may_lack:
            batch, last = next(_earlier(state, feed), ("", Measurements()))
            if name in last.columns and not last.columns[name].absent:
                message = (
                    f"the file has no column for {name}, which batch {batch} had. If it was renamed, add the new name "
                    "to its `header`; if it comes and goes, list it in may_lack under [policy]"
                )
                yield Check("absent", "hold", message, f"no {name}", name)
        if column.inferred:
            inferences = ((batch, m.columns[name].inferred) for batch, m in _earlier(state, feed) if name in m.columns)
            batch, before = next(((batch, each) for batch, each in inferences if each), ("", column.inferred))
            if before != column.inferred:
                setting = "date_order" if column.inferred in ORDERS else "decimal"
                message = (
                    f'{name} calls for {setting} = "{column.inferred}", and in batch {batch} it called for "{before}". '
                    f"If the supplier has changed, release this batch; if not, set {setting} under [file]"
                )
                yield Check(setting, "hold", message, column.inferred, before)


def _earlier(state: State, feed: Feed) -> Iterator[tuple[str, Measurements]]:
    """The batches in force, the latest first, as the current version read them."""
    for admission in reversed(feed.active.values()):
        reading = state.readings[(feed.version().part(admission) or admission).reading]
        yield admission.batch, reading.measurements
