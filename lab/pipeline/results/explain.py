"""From a total to the records, bytes, rules and attempts behind it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal

import polars as pl

from lab import zones
from lab.errors import Damaged, NotFound, Refused
from lab.expressions import sum_present
from lab.feeds.raw import raw_records
from lab.feeds.reading import Reader
from lab.pipeline.context import Context
from lab.pipeline.display import Shown
from lab.pipeline.intake.validate import declared
from lab.pipeline.results.selection import Where, among, matching
from lab.pipeline.results.view import ORIGIN, View
from lab.pipeline.settling import versions
from lab.store.entries import Part
from lab.wording import counted


@dataclass(repr=False)
class Explanation(Shown):
    total: Decimal | None
    count: int
    output_version: str
    transformation: str  # the version's fingerprint; `Store.versions` has its source
    publication: int | None
    commit: int
    artifacts: list[str]
    corrections: list[str] = field(default_factory=list)  # the files that these artifacts were sent to mend
    purged: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    proved: bool | None = None
    records: pl.DataFrame | None = None


def with_raw(context: Context, records: pl.DataFrame, reading: str) -> pl.DataFrame:
    """Add `raw`, the supplied bytes, to rows of one reading that have a `line`."""
    source = context.state.readings[reading]
    path = context.files.path(context.state.batches[source.batch].received.artifact)
    found = raw_records(path, context.contract(source.contract), records["line"].unique().sort().to_list())
    return records.with_columns(raw=pl.Series([found[line] for line in records["line"]], dtype=pl.Binary))


def summed(totals: pl.DataFrame) -> tuple[Decimal | None, int]:
    return totals.select(sum_present(pl.col("total")), pl.col("records").sum()).row(0)


def explain(view: View, where: Where, *, summary: bool = False, raw: bool = False, prove: bool = False) -> Explanation:
    """A value that is made of whole totals is taken from the stored ones, which outlive a purge."""
    view.no_rows(where)
    batches, stored = view.context.state.batches, view.totalled_by(where)
    if stored:
        shares = view.shares(where)
        contributed = dict(shares.group_by("_batch").agg(pl.col("records").sum()).rows())
        rows = view.traced(where, view.only(contributed).retained) if prove or not summary else view.no_rows()
    else:
        rows = view.traced(where)
        shares, contributed = view.tally(rows), dict(rows["_batch"].value_counts().rows())
    parts = [part for part in view.parts if part.batch in contributed]

    caveats = view.caveats + ([] if stored else view.purge_notice())
    if not parts:
        asked = " ".join(f"{name}={value}" for name, value in where.items())
        lack = f"matches {asked}" if where else "can be explained"
        raise NotFound(" ".join([f"nothing in {view.version.name} of {view.feed} {lack}.", *caveats]))
    total, count = summed(shares)
    answer = Explanation(
        total=total,
        count=count,
        output_version=view.version.name,
        transformation=view.version.declared.fingerprint,
        publication=view.publication,
        commit=view.commit,
        artifacts=list(dict.fromkeys(batches[part.batch].received.artifact for part in parts)),
        corrections=view.only(contributed).corrections(),
        caveats=caveats,
    )
    for part in parts:
        if purge := batches[part.batch].purged:
            source = batches[part.batch].label
            subject = counted(contributed[part.batch], f"record from {source} was", f"records from {source} were")
            answer.purged.append(f"{subject} purged by {purge.actor}: {purge.reason}")
    if not summary:
        records = rows.select(**view.lineage(parts), values=pl.struct(pl.exclude(*ORIGIN)))
        if raw and records.height:
            each = by_part(parts, records, "batch")
            records = pl.concat(with_raw(view.context, own, part.reading) for part, own in each)
        answer.records = records
    if prove:
        if answer.purged:
            raise Refused(f"this value cannot be recomputed: {'; '.join(answer.purged)}")
        if (again := recomputed(view, rows, where)) != (total, count):
            message = f"the stored value is {total} of {counted(count, 'record')}"
            message += f", and its records give {again[0]} of {again[1]}"
            if older := {part.zone_rules for part in parts if part.zone_rules} - {zones.VERSION}:
                message += f"; it went by the zone rules of tzdata {min(older)}, and {zones.VERSION} is installed"
            raise Damaged(message)
        answer.proved = True
    return answer


def by_part(parts: list[Part], rows: pl.DataFrame, column: str = "_batch") -> list[tuple[Part, pl.DataFrame]]:
    each = rows.partition_by(column, as_dict=True)
    return [(part, each[part.batch,]) for part in parts if (part.batch,) in each]


def from_bytes(view: View, origin: pl.DataFrame) -> Iterator[tuple[Part, pl.DataFrame]]:
    """The outputs of the records that `origin` names by `_batch` and `_record`, a part at a time.

    They come from nothing but the artifacts' bytes and the version's retained rules.
    """
    context, interpreter = view.context, versions.Interpreter(view.contract)
    for part, wanted in by_part(view.parts, origin):
        contract = context.contract(context.state.readings[part.reading].contract)
        chunks = Reader(context.files.path(context.state.batches[part.batch].received.artifact), contract)
        records = (declared(chunk.records).filter(among(wanted["_record"])) for chunk in chunks)
        yield part, interpreter.run(pl.concat([versions.no_records(contract), *records]))[0]


def recomputed(view: View, rows: pl.DataFrame, where: Where) -> tuple[Decimal | None, int]:
    shares = [view.tally(view.shape())]
    for part, outputs in from_bytes(view, rows):
        shares.append(view.tally(outputs.filter(matching(where, view.shape().schema, view.contract, part))))
    return summed(pl.concat(shares))
