"""The ledger as frames: batches, attempts, checks, measurements, publications and versions."""

from collections.abc import Iterable

import msgspec
import polars as pl

from lab.pipeline.context import Context
from lab.pipeline.display import COUNT, DAY, FLAG, TEXT, TIME, table
from lab.store import entries as e
from lab.store.findings import Check
from lab.store.state import State

COUNTS = dict.fromkeys(e.Counts().shown(), COUNT)


def batches(state: State, name: str) -> pl.DataFrame:
    feed, rows = state.feed(name), []
    admissions = {admission.batch: admission for admission in feed.admissions}
    for batch in feed.batches:
        admission, control, counts = admissions.get(batch.id), batch.control, batch.counts
        rows.append(
            msgspec.structs.asdict(batch.received)
            | (counts.shown() if counts else {})
            | {
                "status": batch.status,
                "attempts": len(batch.attempts),
                "effective": admission.effective if admission else control.business_date,
                "received_at": batch.received_at,
                "applied_at": feed.admitted_at[admission.number] if admission else None,
                "sequence": control.sequence,
                "supplier_id": control.supplier_id,
                "purged": bool(batch.purged),
                "copy_of": batch.copy_of.id if batch.copy_of else None,
                "supersedes": next((old.id for old in (*batch.superseded, batch.to_supersede) if old), None),
                "superseded_by": batch.superseded_by.id if batch.superseded_by else None,
            }
        )
    times = {"effective": DAY, "received_at": TIME, "applied_at": TIME}
    source = {"sequence": COUNT, "supplier_id": TEXT, "artifact": TEXT, "size_bytes": COUNT, "purged": FLAG}
    others = dict.fromkeys(("copy_of", "supersedes", "superseded_by"), TEXT)
    return table(rows, batch=TEXT, status=TEXT, file=TEXT, attempts=COUNT, **COUNTS, **times, **source, **others)


def attempts(state: State, name: str) -> pl.DataFrame:
    """An attempt with no outcome is still running, or was killed."""
    mine = {batch.id for batch in state.feed(name).batches}
    rows = [msgspec.structs.asdict(a.started) | vars(a) for a in state.attempts.values() if a.started.batch in mine]
    return table(
        rows, attempt=TEXT, batch=TEXT, version=TEXT, operation=TEXT, outcome=TEXT, started_at=TIME, ended_at=TIME
    )


def decisions(state: State, name: str) -> pl.DataFrame:
    """Everything that was decided about one batch, oldest first."""
    batch, rows = state.batch(name), []
    for commit, entry in batch.history:
        row = msgspec.structs.asdict(entry) | {"commit": commit.number, "at": commit.at}
        if isinstance(entry, e.Decided):
            failed = (check.rule for check in batch.checks_behind(entry) if check.action in ("hold", "reject"))
            reading = batch.reading(entry.reading)
            rows.append(row | {"failed": ", ".join(failed) or None, "contract": reading.contract if reading else None})
        else:
            rows.append(row | {"status": "withdrawn" if isinstance(entry, e.Withdrawn) else "purged"})
    texts = dict.fromkeys(("status", "failed", "actor", "reason", "attempt", "contract"), TEXT)
    return table(rows, commit=COUNT, at=TIME, **texts)


def of_checks(found: Iterable[Check]) -> pl.DataFrame:
    rows = [msgspec.structs.asdict(check) for check in found]
    return table(rows, rule=TEXT, action=TEXT, found=TEXT, expected=TEXT, message=TEXT)


def measurements(state: State, name: str) -> pl.DataFrame:
    """A row for each column of each judged batch. Shares are of its valid records; `total` is exact, as text."""
    rows = []
    for batch in state.feed(name).batches:
        if batch.judged is None:
            continue
        measured = batch.judged.measurements
        valid = measured.records - measured.invalid
        about = msgspec.structs.asdict(measured) | {"batch": batch.id, "file": batch.received.file}
        about |= {"status": batch.status, "received_at": batch.received_at}
        for column, counted in measured.columns.items():
            shares = {"null_share": counted.nulls, "zero_share": counted.zeros}
            rows.append(
                about | {"column": column} | {k: n / valid for k, n in shares.items() if valid and n is not None}
            )
        if not measured.columns:
            rows.append(about)
    whole = {"status": TEXT, "received_at": TIME, "records": COUNT, "invalid": COUNT, "total": TEXT}
    return table(rows, batch=TEXT, file=TEXT, **whole, column=TEXT, null_share=pl.Float64(), zero_share=pl.Float64())


def publications(state: State, name: str) -> pl.DataFrame:
    feed, rows = state.feed(name), []
    for admission in feed.admissions:
        if admission.publication:
            batch, filled = state.batches[admission.batch], feed.version().filled.get(admission.number)
            row = msgspec.structs.asdict(admission) | {
                "file": batch.received.file,
                "received_at": batch.received_at,
                "published_at": feed.admitted_at[admission.number],
                "withdrawn": admission.number not in feed.active,
            }
            if filled:
                kept = sum(part.counts.accepted for part in filled.carried)
                row |= {"records": filled.own.counts.accepted + kept, "kept": kept, "complete": not filled.incomplete}
            rows.append(row)
    times = {"effective": DAY, "received_at": TIME, "published_at": TIME}
    sizes_and_flags = {"records": COUNT, "kept": COUNT, "complete": FLAG, "withdrawn": FLAG}
    return table(rows, publication=COUNT, batch=TEXT, file=TEXT, **times, **sizes_and_flags)


def versions(context: Context, state: State, name: str) -> pl.DataFrame:
    feed, rows = state.feed(name), []
    for version in feed.versions.values():
        transform = context.contract(version.declared.contract).transform
        standing = (filled for number, filled in version.filled.items() if number in feed.active)
        rows.append(
            {
                "output_version": version.name,
                "current": version.name == feed.current,
                "complete": not feed.missing(version),
                "receipts": sum(filled.own.counts.accepted for filled in standing),
                "transformation": version.declared.fingerprint,
                "source": transform.source if transform else None,
            }
        )
    return table(
        rows, output_version=TEXT, current=FLAG, complete=FLAG, receipts=COUNT, transformation=TEXT, source=TEXT
    )
