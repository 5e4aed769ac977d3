"""From a total to the records, bytes, rules and attempts behind it."""

from dataclasses import dataclass, field
from decimal import Decimal

import polars as pl

from lab.errors import Damaged, NotFound, Refused
from lab.feeds.raw import raw_records
from lab.feeds.reading import Reader
from lab.pipeline import versions
from lab.pipeline.context import Context
from lab.pipeline.display import Shown
from lab.pipeline.results.selection import Where, equal, matching
from lab.pipeline.results.view import LINEAGE, View
from lab.store.entries import Part


@dataclass(repr=False)
class Explanation(Shown):
    total: Decimal | None
    count: int
    output_version: str
    transformation: str  # the version's fingerprint; `Store.versions` has its source
    publication: int | None
    commit: int
    artifacts: list[str]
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


def reread(context: Context, reading: str, numbers: pl.Series) -> pl.DataFrame:
    """Typed records parsed again from the artifact, trusting no segment."""
    source = context.state.readings[reading]
    contract = context.contract(source.contract)
    path = context.files.path(context.state.batches[source.batch].received.artifact)
    wanted = pl.col("_record").is_in(numbers.implode())
    chunks = (chunk.records.filter(wanted).drop("_rest", strict=False) for chunk in Reader(path, contract))
    return pl.concat([versions.no_records(contract), *chunks])


def summed(partials: list[pl.DataFrame]) -> tuple[Decimal | None, int]:
    frame = pl.concat(partial.select("total", "records") for partial in partials)
    return frame.select(pl.when(pl.col("total").count() > 0).then(pl.col("total").sum()), pl.col("records").sum()).row(
        0
    )


def tally(outputs: pl.DataFrame, view: View) -> pl.DataFrame:
    totals = versions.totals_of(outputs, view.contract)
    return pl.DataFrame({"total": [None], "records": [outputs.height]}) if totals is None else totals


def explain(view: View, where: Where, *, summary: bool = False, raw: bool = False, prove: bool = False) -> Explanation:
    context, contract, shape = view.context, view.contract, view.shape()
    wanted = matching(where, shape.schema, contract)
    stored = bool(contract.totals) and set(where) <= set(versions.groups(contract))
    period = str(where.get("period") or "") if stored and "period" in versions.groups(contract) else ""

    shares: list[tuple[Part, pl.DataFrame, pl.DataFrame | None]] = []
    for part in view.parts:
        if period and not (part.periods and part.periods[0] <= period <= part.periods[1]):
            continue
        share = rows = None
        if stored:
            found = [f.filter(equal(where, f.schema, contract.timezone)) for f in view.partial_totals(part)]
            if not (found and found[0].height):
                continue
            share = found[0]
        if part.batch not in context.state.purged and (prove or not (stored and summary)):
            rows = pl.concat([shape, *(f.filter(wanted).select(shape.columns).collect() for f in view.outputs(part))])
            if share is None and rows.height:
                share = tally(rows, view)
        if share is not None:
            shares.append((part, share, rows))

    caveats = view.caveats + ([] if stored else view.purge_notice())
    if not shares:
        asked = " ".join(f"{name}={value}" for name, value in where.items())
        lack = f"matches {asked}" if where else "can be explained"
        raise NotFound(" ".join([f"nothing in {view.version.name} of {view.feed} {lack}.", *caveats]))
    total, count = summed([share for _, share, _ in shares])
    sources = [context.state.batches[part.batch] for part, _, _ in shares]
    answer = Explanation(
        total=total,
        count=count,
        output_version=view.version.name,
        transformation=view.version.declared.fingerprint,
        publication=view.publication,
        commit=view.commit,
        artifacts=list(dict.fromkeys(batch.received.artifact for batch in sources)),
        caveats=caveats,
    )
    for (_, share, _), batch in zip(shares, sources, strict=True):
        if batch.purged:
            answer.purged.append(
                f"{share['records'].sum():,} records from {batch.received.file} (batch {batch.id}) were purged by "
                f"{batch.purged.actor}: {batch.purged.reason}"
            )
    retained = [(part, rows) for part, _, rows in shares if rows is not None]
    if not summary:
        answer.records = listed(view, retained, raw=raw)
    if prove:
        if answer.purged:
            raise Refused(f"this value cannot be recomputed: {'; '.join(answer.purged)}")
        if (again := recomputed(view, retained, wanted)) != (total, count):
            raise Damaged(
                f"the stored value is {total} of {count} records, and its records give {again[0]} of {again[1]}"
            )
        answer.proved = True
    return answer


def listed(view: View, retained: list[tuple[Part, pl.DataFrame]], *, raw: bool) -> pl.DataFrame:
    """Lineage columns, then `values`, the output row."""
    values = pl.struct(pl.exclude("_record", "_line"))
    frames = [LINEAGE.to_frame().with_columns(view.shape().select(values=values))]
    for part, rows in retained:
        frame = rows.select(**view.lineage(part), values=values)
        frames.append(with_raw(view.context, frame, part.reading) if raw else frame)
    return pl.concat(frames, how="diagonal")


def recomputed(view: View, retained: list[tuple[Part, pl.DataFrame]], wanted: pl.Expr) -> tuple[Decimal | None, int]:
    """The value from nothing but the named records' bytes and the version's retained rules."""
    interpreter = versions.Interpreter(view.contract)
    records = (reread(view.context, part.reading, rows["_record"]) for part, rows in retained)
    return summed([tally(interpreter.run(frame)[0].filter(wanted), view) for frame in records])
