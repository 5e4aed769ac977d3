"""The ledger as frames: batches, attempts, checks, measurements, publications and versions."""

from collections.abc import Iterable
from typing import Any

import msgspec
import polars as pl

from lab.pipeline.context import Context
from lab.pipeline.verdicts import checks_of, condition
from lab.store import entries as e
from lab.store.findings import Check, Control
from lab.store.state import State

TEXT, COUNT, TIME, DAY, FLAG = pl.String(), pl.Int64(), pl.Datetime("us", "UTC"), pl.Date(), pl.Boolean()
COUNTS = dict.fromkeys(("records", *e.Counts.__struct_fields__), COUNT)


def table(rows: list[dict[str, Any]], **schema: pl.DataType) -> pl.DataFrame:
    return pl.DataFrame([[row.get(name) for name in schema] for row in rows], schema=schema, orient="row")


def batches(state: State, name: str) -> pl.DataFrame:
    feed, rows = state.feed(name), []
    admissions = {admission.batch: admission for admission in feed.admissions}
    for batch in feed.batches:
        status, counts = condition(state, batch)
        admission, control = admissions.get(batch.id), batch.received.control or Control()
        rows.append(
            msgspec.structs.asdict(batch.received)
            | ({"records": counts.records, **msgspec.structs.asdict(counts)} if counts else {})
            | {
                "status": status,
                "attempts": len(batch.attempts),
                "effective": admission.effective if admission else control.business_date,
                "received_at": batch.received_at,
                "applied_at": feed.admitted_at[admission.number] if admission else None,
                "sequence": control.sequence,
                "supplier_id": control.supplier_id,
                "purged": bool(batch.purged),
            }
        )
    times = {"effective": DAY, "received_at": TIME, "applied_at": TIME}
    source = {"sequence": COUNT, "supplier_id": TEXT, "artifact": TEXT, "size_bytes": COUNT, "purged": FLAG}
    return table(rows, batch=TEXT, status=TEXT, file=TEXT, attempts=COUNT, **COUNTS, **times, **source)


def attempts(state: State, name: str) -> pl.DataFrame:
    """An attempt with no outcome is still running, or was killed."""
    mine = {batch.id for batch in state.feed(name).batches}
    rows = [msgspec.structs.asdict(a.started) | vars(a) for a in state.attempts.values() if a.started.batch in mine]
    return table(
        rows, attempt=TEXT, batch=TEXT, version=TEXT, operation=TEXT, outcome=TEXT, started_at=TIME, ended_at=TIME
    )


def decisions(state: State, name: str) -> pl.DataFrame:
    """Everything that was decided about one batch, oldest first."""
    state.batch(name)
    rows = []
    for commit, entry in state.log(e.FeedEntry):
        row = msgspec.structs.asdict(entry) | {"commit": commit.number, "at": commit.at}
        if isinstance(entry, e.Decided) and entry.batch == name:
            failed = (check.rule for check in checks_of(state, entry) if check.action in ("hold", "reject"))
            contract = state.readings[entry.reading].contract if entry.reading else None
            rows.append(row | {"failed": ", ".join(failed) or None, "contract": contract})
        elif isinstance(entry, e.Withdrawn) and entry.batch == name:
            rows.append(row | {"status": "withdrawn"})
        elif isinstance(entry, e.Purged) and name in entry.batches:
            rows.append(row | {"status": "purged"})
    texts = dict.fromkeys(("status", "failed", "actor", "reason", "attempt", "contract"), TEXT)
    return table(rows, commit=COUNT, at=TIME, **texts)


def checks(state: State, name: str) -> pl.DataFrame:
    """The rules behind a batch's latest decision, each with what was found and what was expected."""
    return of_checks(checks_of(state, state.batch(name).decision))


def of_checks(found: Iterable[Check]) -> pl.DataFrame:
    rows = [msgspec.structs.asdict(check) for check in found]
    return table(rows, rule=TEXT, action=TEXT, found=TEXT, expected=TEXT, message=TEXT)


def measurements(state: State, name: str) -> pl.DataFrame:
    """A row for each column of each judged batch. Shares are of its valid records; `total` is exact, as text."""
    rows = []
    for batch in state.feed(name).batches:
        if not (batch.decision and batch.decision.reading):
            continue
        measured = state.readings[batch.decision.reading].measurements
        valid = measured.records - measured.invalid
        about = msgspec.structs.asdict(measured) | {"batch": batch.id, "file": batch.received.file}
        about |= {"status": condition(state, batch)[0], "received_at": batch.received_at}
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
                sizes = [part.counts.accepted for part in filled.parts]
                row |= {"records": sum(sizes), "kept": sum(sizes[1:]), "complete": not filled.incomplete}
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
                "receipts": sum(filled.parts[0].counts.accepted for filled in standing),
                "transformation": version.declared.fingerprint,
                "source": transform.source if transform else None,
            }
        )
    return table(
        rows, output_version=TEXT, current=FLAG, complete=FLAG, receipts=COUNT, transformation=TEXT, source=TEXT
    )
