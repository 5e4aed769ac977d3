"""From a total to the records, bytes, rules and attempts behind it."""

from dataclasses import dataclass, field
from decimal import Decimal

import polars as pl

from lab import zones
from lab.errors import Damaged, NotFound, Refused
from lab.feeds.raw import raw_records
from lab.feeds.reading import Reader
from lab.pipeline import versions
from lab.pipeline.context import Context
from lab.pipeline.display import Shown
from lab.pipeline.results.selection import Where, matching
from lab.pipeline.results.view import LINEAGE, ORIGIN, View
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


def reread(context: Context, reading: str, numbers: pl.Series) -> pl.DataFrame:
    """Typed records parsed again from the artifact, trusting no segment."""
    source = context.state.readings[reading]
    contract = context.contract(source.contract)
    path = context.files.path(context.state.batches[source.batch].received.artifact)
    wanted = pl.col("_record").is_in(numbers.implode())
    chunks = (chunk.records.filter(wanted).drop("_rest", strict=False) for chunk in Reader(path, contract))
    return pl.concat([versions.no_records(contract), *chunks])


def summed(partials: list[pl.DataFrame]) -> tuple[Decimal | None, int]:
    frame, total = pl.concat(partial.select("total", "records") for partial in partials), pl.col("total")
    return frame.select(pl.when(total.count() > 0).then(total.sum()), pl.col("records").sum()).row(0)


def explain(view: View, where: Where, *, summary: bool = False, raw: bool = False, prove: bool = False) -> Explanation:
    """A value that is made of whole totals is taken from the stored ones, which outlive a purge."""
    view.no_rows(where)
    batches, stored = view.context.state.batches, view.totalled_by(where)
    shares = list(view.shares(where)) if stored else []
    found: list[tuple[Part, pl.DataFrame]] = []
    if not stored:
        found = [(part, rows) for part in view.retained if (rows := view.rows(part, where)).height]
        shares = [(part, view.tally(rows)) for part, rows in found]
    elif prove or not summary:
        found = [(part, view.rows(part, where)) for part, _ in shares if not batches[part.batch].purged]

    caveats = view.caveats + ([] if stored else view.purge_notice())
    if not shares:
        asked = " ".join(f"{name}={value}" for name, value in where.items())
        lack = f"matches {asked}" if where else "can be explained"
        raise NotFound(" ".join([f"nothing in {view.version.name} of {view.feed} {lack}.", *caveats]))
    total, count = summed([share for _, share in shares])
    answer = Explanation(
        total=total,
        count=count,
        output_version=view.version.name,
        transformation=view.version.declared.fingerprint,
        publication=view.publication,
        commit=view.commit,
        artifacts=list(dict.fromkeys(batches[part.batch].received.artifact for part, _ in shares)),
        corrections=view.only({part.batch for part, _ in shares}).corrections(),
        caveats=caveats,
    )
    for part, share in shares:
        if purge := batches[part.batch].purged:
            subject = f"{share['records'].sum():,} records from {batches[part.batch].label}"
            answer.purged.append(f"{subject} were purged by {purge.actor}: {purge.reason}")
    if not summary:
        answer.records = listed(view, found, raw=raw)
    if prove:
        if answer.purged:
            raise Refused(f"this value cannot be recomputed: {'; '.join(answer.purged)}")
        if (again := recomputed(view, found, where)) != (total, count):
            message = f"the stored value is {total} of {count} records, and its records give {again[0]} of {again[1]}"
            if older := {part.zone_rules for part, _ in found if part.zone_rules} - {zones.VERSION}:
                message += f"; it went by the zone rules of tzdata {min(older)}, and {zones.VERSION} is installed"
            raise Damaged(message)
        answer.proved = True
    return answer


def listed(view: View, retained: list[tuple[Part, pl.DataFrame]], *, raw: bool) -> pl.DataFrame:
    """Lineage columns, then `values`, the output row."""
    values = pl.struct(pl.exclude(*ORIGIN))
    frames = [LINEAGE.to_frame().with_columns(view.shape().select(values=values))]
    for part, rows in retained:
        frame = rows.select(**view.lineage(part), values=values)
        frames.append(with_raw(view.context, frame, part.reading) if raw else frame)
    return pl.concat(frames, how="diagonal")


def recomputed(view: View, retained: list[tuple[Part, pl.DataFrame]], where: Where) -> tuple[Decimal | None, int]:
    """The value from nothing but the named records' bytes and the version's retained rules."""
    interpreter, shares = versions.Interpreter(view.contract), []
    for part, rows in retained:
        outputs = interpreter.run(reread(view.context, part.reading, rows["_record"]))[0]
        shares.append(view.tally(outputs.filter(matching(where, view.shape().schema, view.contract, part))))
    return summed(shares)
